"""Running `on_train_batch_end`, with the step's metrics synced for it only if it reads them."""

import math
import threading

from structlit.distributed.world import PendingReduction
from structlit.errors import warn
from structlit.loops.call import Call

_PATIENCE = 10.0
"""Seconds for which a rank that reads alone waits for the others, which may be waiting for it elsewhere."""


class BatchEndHooks:
    """A sync makes the host wait for the device and the ranks for each other, so it happens on demand.

    The first read asks for one. The other ranks hear of that when they next meet, which they do after their hooks and
    before any collective that those ask the Engine for. From then on each step is synced before the hooks.
    """

    def __init__(self, call: Call) -> None:
        self._call, self._thread = call, threading.get_ident()
        self._stale = self._was_read = False
        self._request: PendingReduction | None = None
        """This rank's request for a sync, until the others have answered it."""

    @property
    def includes_vote(self) -> bool:
        return self._call.world.size > 1 and bool(self._call.hooks.on_train_batch_end)

    def run(self, output: object, batch: object, index: int, *, ends_step: bool, synced: bool) -> None:
        call, metrics, world = self._call, self._call.metrics, self._call.world
        meets, self._stale = ends_step and world.size > 1, ends_step and not synced
        # A hook that reads at every step is found out in the run's first, without having to ask the others.
        if self._stale and (metrics.read_by_hooks or (meets and metrics.read_by_hooks is None)):
            self._sync()
        *others, final = call.hooks.on_train_batch_end
        outside = world.before_user_collective
        metrics.before_read, world.before_user_collective = self._read, self._meet if meets else outside
        try:
            for hook in others:
                hook(output, batch, index)
            if ends_step and call.recovery.last_hook_is_harmless:
                call.recovery.step_completed()
            final(output, batch, index)
        finally:
            metrics.before_read, world.before_user_collective = None, outside
        if meets:
            call.stop.count(self._meet())

    def _read(self) -> None:
        self._was_read, alone = True, self._call.world.size == 1
        if alone:
            self._call.metrics.read_by_hooks = True
        if not self._stale or self._request is not None or threading.get_ident() != self._thread:
            return
        if alone:
            return self._sync()
        self._request = self._start_meeting(asking=True)
        patience = min(_PATIENCE, (self._call.settings.timeout or math.inf) / 2)
        if self._request.arrives_within(patience):
            self._end_meeting()
        else:
            warn(
                "callback_metrics holds an earlier step's values this once, because the other ranks did not join a "
                f"sync within {patience:g} s. Read it on every rank, before any collective of your own."
            )

    def _meet(self) -> list[float]:
        """Sync if any rank asks for that, until none does. Returns the last meeting's votes on stopping."""
        while (ballot := self._end_meeting()) is None:
            pass
        return ballot

    def _start_meeting(self, asking: bool) -> PendingReduction:
        return self._call.world.start_sum([asking, self._was_read, *self._call.stop.ballot()], "stop vote")

    def _end_meeting(self) -> list[float] | None:
        meeting, self._request = self._request or self._start_meeting(asking=False), None
        asked, read, *ballot = meeting()
        self._call.metrics.read_by_hooks = bool(read or self._call.metrics.read_by_hooks)
        if asked:
            self._sync()
        return None if asked else ballot

    def _sync(self) -> None:
        self._stale = False
        self._call.metrics.sync_step(commit=False)
