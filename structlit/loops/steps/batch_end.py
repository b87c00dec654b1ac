"""Running `on_train_batch_end`, with the step's metrics synced for it only if it reads them."""

import threading

from structlit.loops.call import Call


class BatchEndHooks:
    """A sync makes the host wait for the device and the ranks for each other, so it happens on demand.

    The first read asks for one. The other ranks hear of that in the vote that they hold after their hooks, or in a
    collective that their hooks ask the Engine for, and join in. From then on each step is synced before the hooks.
    """

    def __init__(self, call: Call) -> None:
        self._call, self._thread = call, threading.get_ident()
        self._stale = self._was_read = False
        # A hook that reads at every step is found out in the first, without having to ask the others.
        self._probing = call.world.size > 1

    @property
    def includes_vote(self) -> bool:
        return self._call.world.size > 1 and bool(self._call.hooks.on_train_batch_end)

    def run(self, output: object, batch: object, index: int, *, ends_step: bool, synced: bool) -> None:
        call, metrics, world = self._call, self._call.metrics, self._call.world
        self._stale = ends_step and not synced
        if self._stale and (metrics.read_by_hooks or self._probing):
            self._sync()
        *others, final = call.hooks.on_train_batch_end
        idle, metrics.before_read, world.before_user_collective = world.before_user_collective, self._read, self._ask
        try:
            for hook in others:
                hook(output, batch, index)
            if ends_step and call.recovery.last_hook_is_harmless:
                call.recovery.step_completed()
            final(output, batch, index)
        finally:
            metrics.before_read, world.before_user_collective = None, idle
        if world.size == 1:
            metrics.read_by_hooks |= self._was_read
        elif ends_step:
            self._probing = False
            while self._meet(asking=False):
                pass

    def _read(self) -> None:
        if threading.get_ident() == self._thread:
            self._was_read = True
            self._ask()

    def _ask(self) -> None:
        if self._stale:
            self._meet(asking=True)

    def _meet(self, asking: bool) -> bool:
        """Sync if any rank asks for it, and return whether one has. Otherwise all are done, and this is their vote."""
        call = self._call
        asked, read, *ballot = call.world.sum([asking, self._was_read, *call.stop.ballot()], "stop vote")
        call.metrics.read_by_hooks |= bool(read)
        if asked:
            self._sync()
        else:
            call.stop.count(ballot)
        return bool(asked)

    def _sync(self) -> None:
        self._stale = False
        self._call.metrics.sync_step(commit=False)
