"""A thread between the training loop and a tracker that may be slow, or fail."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from structlit.errors import warn
from structlit.storage import redact

T = TypeVar("T")
_MAX_QUEUED_BYTES = 256 * 2**20
"""Of what waits for the tracker. Beyond that, new entries are dropped."""
_ROW_BYTES = 2048
_MAX_BATCH_ROWS = 100
_WARN_EVERY = 600.0
_CLOSING_WAIT = {"success": 60.0, "interrupted": 10.0, "failed": 2.0}


@dataclass
class _Job:
    function: Callable[..., object]
    args: tuple[Any, ...]
    size: int
    entries: int = 1


class BackgroundSender:
    """Runs jobs in order. What goes wrong becomes a warning, raised on the thread that sends the next job."""

    def __init__(self, name: str, threaded: bool = True) -> None:
        self._name, self._threaded = name, threaded
        self._jobs: deque[_Job] = deque()
        """The first is the one in progress."""
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._bytes = self._lost = 0
        self._problem: str | None = None
        self._quiet_until = 0.0
        self._first_failure: str | None = None
        """Its traceback, or "" once a warning has shown that."""

    def send(self, function: Callable[..., object], *args: object, size: int = _ROW_BYTES) -> None:
        self.post(function, *args, size=size)
        self._warn_if_due()

    def post(self, function: Callable[..., object], *args: object, size: int = 0) -> None:
        """As `send`, from any thread: it raises no warning."""
        job = _Job(function, args, size)
        if not self._threaded:
            self._run_job(job)
            return
        with self._changed:
            if self._closed or not self._reserve(size):
                return
            self._jobs.append(job)
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name=f"structlit-{self._name}", daemon=True)
                self._thread.start()

    def send_row(self, function: Callable[[list[T]], object], row: T) -> None:
        """Call `function` with a list of rows: those that pile up behind a slow tracker travel together."""
        with self._changed:
            last = self._jobs[-1] if len(self._jobs) > 1 else None
            if last is None or last.function != function or last.entries >= _MAX_BATCH_ROWS:
                self.post(function, [row], size=_ROW_BYTES)
            elif self._reserve(_ROW_BYTES):
                last.args[0].append(row)
                last.size, last.entries = last.size + _ROW_BYTES, last.entries + 1
        self._warn_if_due()

    def _reserve(self, size: int) -> bool:
        if size and self._bytes and self._bytes + size > _MAX_QUEUED_BYTES:
            self._lost += 1
            self._problem = "is too slow to keep up, so new entries are being dropped"
            return False
        self._bytes += size
        return True

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if not self._jobs:
                    return
                job = self._jobs[0]
            self._run_job(job)
            with self._changed:
                if self._jobs:
                    self._bytes -= self._jobs.popleft().size
                self._changed.notify_all()

    def _run_job(self, job: _Job) -> None:
        try:
            job.function(*job.args)
        except Exception as error:
            self._lost += job.entries if job.size else 0
            if self._first_failure is None:
                self._first_failure = redact("".join(traceback.format_exception(error))).rstrip()
            self._problem = redact(f"failed with {type(error).__name__}: {error}").rstrip(". ")

    def _warn_if_due(self) -> None:
        if self._problem is not None and time.monotonic() >= self._quiet_until:
            problem, self._problem, self._quiet_until = self._problem, None, time.monotonic() + _WARN_EVERY
            self._warn(f"{problem}. The run goes on.")

    def _warn(self, text: str) -> None:
        if first := self._first_failure:
            text, self._first_failure = f"{text} Its first failure:\n{first}", ""
        warn(f"{self._name} {text}")

    def wait(self, seconds: float) -> bool:
        """Whether all jobs were done in that time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._jobs, seconds)

    def close(self, status: str) -> None:
        """Wait for the rest, less long if the process may be about to be killed, and say what was lost."""
        seconds = _CLOSING_WAIT[status]
        if not self.wait(seconds):
            self._problem = f"was still busy {seconds:g} s after the end of the call"
        with self._changed:
            lost = self._lost + sum(job.entries for job in self._jobs if job.size)
            self._jobs.clear()
            self._closed = True
            self._changed.notify_all()
        if lost or self._problem:
            missing = f" {lost} of its entries may be missing." if lost else ""
            self._warn(f"{self._problem or 'failed earlier'}.{missing}")
