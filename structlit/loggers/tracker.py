"""Loggers that write through another library, which must neither stall nor end the run."""

import time
from abc import ABC, abstractmethod
from typing import Any

from structlit.errors import warn
from structlit.loggers.base import Nothing
from structlit.loggers.builtin import BuiltIn, LoggerContext
from structlit.loggers.courier import Courier

Row = tuple[dict[str, float], int, float]
"""Metrics, their step, and the time at which they were logged."""
_CONNECTING_WAIT = 60.0
_RECONNECT_EVERY = 60.0


class Connection(ABC):
    """One call's use of a tracker. It is built, and its methods run, on the courier's thread."""

    experiment: Any

    def resume(self, step: int) -> None:  # noqa: B027
        """Training goes on from this step, so that anything later is from an attempt that was lost."""

    @abstractmethod
    def write_rows(self, rows: list[Row]) -> None: ...
    @abstractmethod
    def write_hparams(self, params: dict[str, Any]) -> None: ...
    @abstractmethod
    def write_image(self, name: str, picture: Any, step: int) -> None: ...
    @abstractmethod
    def close(self, status: str) -> None: ...


class _Link:
    """A connection and its courier. Each call has its own, because a stuck thread may outlive the call."""

    def __init__(self, tracker: "Tracker", context: LoggerContext) -> None:
        self._tracker, self._context = tracker, context
        self.courier = Courier(type(tracker).__name__)
        self.connection: Connection | None = None
        self._retry_at, self._error = 0.0, Exception()
        self._hparams: dict[str, Any] = {}

    def connected(self) -> Connection:
        if self.connection is None:
            if time.monotonic() < self._retry_at:
                raise self._error.with_traceback(None)
            try:
                self.connection = self._tracker._connect(self._context)
            except Exception as error:
                self._retry_at, self._error = time.monotonic() + _RECONNECT_EVERY, error
                raise
            if self._hparams:
                self.connection.write_hparams(self._hparams)
        return self.connection

    def write_rows(self, rows: list[Row]) -> None:
        self.connected().write_rows(rows)

    def write_hparams(self, params: dict[str, Any]) -> None:
        # Kept for a connection that comes later, since they are not sent again.
        self._hparams = params
        if self.connection is not None:
            self.connection.write_hparams(params)

    def close(self, status: str) -> None:
        if self.connection is not None:
            self.connection.close(status)


class Tracker(BuiltIn, ABC):
    _link: _Link | None = None
    _LIVE = (*BuiltIn._LIVE, "_link")

    @abstractmethod
    def _connect(self, context: LoggerContext) -> Connection: ...

    @property
    def experiment(self) -> Any:
        connection = self._linked().connection if self._writing("experiment") else None
        return Nothing() if connection is None else connection.experiment

    def _linked(self) -> _Link:
        if self._link is None:
            from structlit.devices import rng

            assert self._context is not None
            link = self._link = _Link(self, self._context)
            # Waited for, so that hooks find `experiment` ready, and that the library's draws can be undone.
            with rng.forked():
                link.courier.post(link.connected)
                if not link.courier.wait(_CONNECTING_WAIT):
                    warn(
                        f"{type(self).__name__} has not connected after {_CONNECTING_WAIT:g} s. The run goes on, and "
                        "what is logged will be sent once it has. Until then, its `experiment` does nothing."
                    )
        return self._link

    def _begin(self, context: LoggerContext, state: dict[str, Any] | None) -> None:
        link, step = self._linked(), context.step()
        if state is not None:
            link.courier.send(lambda: link.connected().resume(step), size=0)

    def _write_metrics(self, metrics: dict[str, float], step: int) -> None:
        link = self._linked()
        link.courier.send_row(link.write_rows, (metrics, step, time.time()))

    def _write_hparams(self, params: dict[str, Any]) -> None:
        link = self._linked()
        link.courier.send(link.write_hparams, params)

    def _write_image(self, name: str, picture: Any, step: int) -> None:
        link = self._linked()
        link.courier.send(lambda: link.connected().write_image(name, picture, step), size=picture.nbytes)

    def _end(self, status: str) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.courier.post(link.close, status)
            link.courier.close(status)
