"""Decisions that one rank may come to and all must act on at the same step."""

import math
import time
from typing import TYPE_CHECKING

from structlit.launch.signals import STOP_SIGNALS, StopSignals
from structlit.utils.checks import seconds

if TYPE_CHECKING:
    from structlit.run.run import Run


class Votes:
    """A ballot is summed over the ranks. On an ordinary step it travels with the loss weights, during backward."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.signals = StopSignals()
        self.deadline = math.inf
        self.reason: str | None = None
        """Why the ranks have agreed to stop, once they have."""
        self.signal = 0
        self.checkpoint_wanted = False

    def start_clock(self) -> None:
        self.deadline = time.perf_counter() + seconds("max_time", self._run.settings.max_time) - self._run.train_seconds

    def ballot(self) -> list[float]:
        run, now, received = self._run, time.perf_counter(), self.signals.received
        wanted = now >= run.checkpoints.next_time and run.world.rank == 0
        return [bool(run.should_stop), now >= self.deadline, wanted, *[received == number for number in STOP_SIGNALS]]

    def count(self, totals: list[float]) -> None:
        if not any(totals):
            return
        should_stop, time_is_up, wanted, *signals = totals
        self.checkpoint_wanted = self.checkpoint_wanted or bool(wanted)
        if any(signals):
            self.reason = "signal"
            self.signal = self.signal or next(n for n, votes in zip(STOP_SIGNALS, signals, strict=True) if votes)
        elif self.reason is None and (should_stop or time_is_up):
            self.reason = "should_stop" if should_stop else "max_time"
            self._run.should_stop = True

    def hold(self) -> None:
        """Vote now. Every rank must call it."""
        run = self._run
        quiet = not (run.should_stop or self.signals.received)
        if run.world.size == 1 and quiet and time.perf_counter() < min(self.deadline, run.checkpoints.next_time):
            return
        self.count(run.world.sum(self.ballot(), "stop vote"))
