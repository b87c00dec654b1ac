"""The signals that ask a run to save and stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

STOP_SIGNALS = tuple(int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name))


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handle these signals for a while. Outside the main thread, to which Python delivers them, it does nothing."""
    in_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if in_main}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


class StopSignals:
    """Notes the first signal for the loop to act on. A second Ctrl-C exits at once."""

    supervised = False
    """Set in a worker. A signal to the whole job reaches it twice, so only its supervisor can count Ctrl-Cs."""

    def __init__(self) -> None:
        self.received = 0

    def handled(self) -> AbstractContextManager[None]:
        self._pid = os.getpid()
        return handling(STOP_SIGNALS, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A process that the user's code forked has inherited this handler, and has no loop to stop.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
            return
        if number == signal.SIGINT and self.received and not self.supervised:
            raise SystemExit(128 + number)
        self.received = self.received or number
