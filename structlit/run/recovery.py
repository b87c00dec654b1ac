"""Getting back to the last completed step after an exception, so that a one-process run can save it."""

import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from structlit.devices import device_for
from structlit.run.hooks import defines
from structlit.task.snapshot import ModuleSnapshot

if TYPE_CHECKING:
    from structlit.run.run import Run

BROKEN, MARKED, CURRENT = range(3)
"""The last whole state: is lost, is the one at `mark`, or is the one in hand."""


class _Generator:
    """A generator whose state is slow to read. It is read at each mark only once it has been seen to move."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], None], key: Callable[[Any], Any]) -> None:
        self._get, self._put, self._key = get, put, key
        self._state: Any = None
        self._moves = False

    def mark(self, look: bool) -> None:
        if self._moves:
            self._state = self._get()
        elif look:
            before, self._state = self._state, self._get()
            self._moves = before is not None and self._key(before) != self._key(self._state)

    def rewind(self) -> bool:
        whole = self._moves or self._key(self._get()) == self._key(self._state)
        if whole:
            self._put(self._state)
        return whole


class Recovery:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self.state = BROKEN
        self.armed = False
        self.last_hook_is_harmless = False

    def arm(self) -> None:
        """Call it at the start of each epoch, when hooks may have changed the module."""
        run = self._run
        self.armed = run.world.size == 1 and bool(run.checkpoints.policies)
        if not self.armed:
            return
        self._traces, self._marks = ModuleSnapshot(run.module, copy_large=False), 0
        self._generators = [
            _Generator(np.random.get_state, np.random.set_state, lambda s: (s[1].tobytes(), *s[2:])),
            _Generator(random.getstate, random.setstate, lambda s: s),
        ]
        # State that only the user's code knows may have moved during the failed step, and cannot be moved back.
        stateful = [c for c in run.callbacks if defines(c, "state_dict") or defines(c, "on_save_checkpoint")]
        early = ["on_train_batch_start", "on_before_backward", "on_after_backward", "on_before_optimizer_step"]
        early += ["on_train_batch_end"] * (run.settings.accumulate_grad_batches > 1)
        self._can_rewind = not (
            any(defines(callback, hook) for callback in stateful for hook in early)
            or defines(run.module, "on_save_checkpoint")
            or defines(run.module, "get_extra_state")
        )
        ending = [callback for callback in run.callbacks if defines(callback, "on_train_batch_end")]
        self.last_hook_is_harmless = not defines(run.module, "on_train_batch_end") and not (
            ending and ending[-1] in stateful
        )

    def mark(self, *, before_step: bool) -> None:
        """Remember the present state, which must be whole."""
        if not self.armed or (before_step and not self._can_rewind):
            self.state = BROKEN
            return
        run, device = self._run, self._run.world.device
        self._marks += 1
        look = self._marks & (self._marks - 1) == 0 or self._marks % 256 == 0 or not before_step
        for generator in self._generators:
            generator.mark(look)
        self._torch = torch.default_generator.get_state()
        self._device = device_for(device).rng_state()
        self._traces.note()
        self._position, self._samples = run.feed.mark(), run.train_meters.samples
        self.state = MARKED

    def recover(self) -> bool:
        """Put the run into its last whole state. Returns False if there is none."""
        run, device = self._run, self._run.world.device
        if self.state != MARKED:
            return self.armed and self.state == CURRENT
        if not all([self._traces.undo(), *(generator.rewind() for generator in self._generators)]):
            return False
        torch.default_generator.set_state(self._torch)
        if self._device is not None:
            device_for(device).set_rng_state(self._device)
        run.feed.rewind(self._position)
        run.train_meters.forget(run.progress.step + 1)
        run.train_meters.samples = self._samples
        return True
