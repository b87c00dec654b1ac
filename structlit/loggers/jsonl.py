"""`metrics.jsonl`."""

import json
from collections.abc import Mapping
from typing import Any

from structlit.checkpoint.manifest import json_number
from structlit.loggers.base import Logger, LoggerContext
from structlit.storage import Appender

METRICS = "metrics.jsonl"


class JSONLinesLogger(Logger):
    """Writes one JSON object a line to `metrics.jsonl` in the run folder.

    A resumed run cuts the file back to its length at the checkpoint, so no step is missing or doubled.
    """

    _file: Appender | None = None

    def _open(self, context: LoggerContext) -> None:
        keep = None if context.state is None else context.state.get("size", 0)
        self._file = Appender(context.folder / METRICS, context.patience, keep)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        if self._file is not None:
            row = {"step": step} | {name: json_number(value) for name, value in metrics.items()}
            self._file.append(json.dumps(row) + "\n")

    def state_dict(self) -> dict[str, Any]:
        return {"size": self._file.size} if self._file else {}

    def _flush(self) -> None:
        if file := self._file:
            file.flush()

    def finalize(self, status: str) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close(wait=status != "failed")
