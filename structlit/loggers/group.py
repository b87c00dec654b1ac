"""All the loggers of a call, as one."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from structlit.errors import ConfigurationError, suggest
from structlit.loggers.base import Logger, LoggerContext
from structlit.loggers.jsonl import JSONLinesLogger

_BY_NAME: dict[str, type[Logger]] = {"jsonl": JSONLinesLogger}


def make_loggers(choice: Any) -> list[Logger]:
    """The loggers that `Engine(logger=...)` asks for. Unless it is False, they include `metrics.jsonl`, last."""
    if choice is False:
        return []
    loggers = []
    for item in choice if isinstance(choice, list | tuple) else [] if choice in (None, True) else [choice]:
        if isinstance(item, str):
            if item not in _BY_NAME:
                raise ConfigurationError(f"logger={item!r} is not known. {suggest(item, _BY_NAME)}")
            item = _BY_NAME[item]()
        if not isinstance(item, Logger):
            raise ConfigurationError(f"logger={item!r}, but it must be a name, a structlit Logger, a list, or False.")
        loggers.append(item)
    return loggers if any(isinstance(each, JSONLinesLogger) for each in loggers) else [*loggers, JSONLinesLogger()]


class LoggerGroup:
    """On every rank but 0, it does nothing."""

    def __init__(self, loggers: list[Logger], rank: int) -> None:
        self.loggers = loggers
        names = [type(logger).__name__ for logger in loggers]
        keys = [f"{name}#{names[:index].count(name)}" for index, name in enumerate(names)]
        self._mine = dict(zip(keys, loggers, strict=True)) if rank == 0 else {}
        self._opened: list[Logger] = []

    def open(self, context: LoggerContext) -> None:
        """`context.state` is this group's `state_dict`."""
        for key, logger in self._mine.items():
            logger._open(context if context.state is None else replace(context, state=context.state.get(key, {})))
            self._opened.append(logger)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        for logger in self._opened:
            logger.log_metrics(metrics, step)

    def log_hyperparams(self, params: Mapping[str, Any]) -> None:
        for logger in self._opened:
            logger.log_hyperparams(params)

    def flush(self) -> None:
        for logger in self._opened:
            logger._flush()

    def state_dict(self) -> dict[str, Any]:
        return {key: logger.state_dict() for key, logger in self._mine.items()}

    def finalize(self, status: str) -> None:
        opened, self._opened = self._opened, []
        with ExitStack() as stack:
            for logger in reversed(opened):
                stack.callback(logger.finalize, status)
