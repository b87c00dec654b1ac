"""What a logger is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from structlit.storage import Location


@dataclass(frozen=True)
class LoggerContext:
    """What a logger is told when a call begins."""

    folder: Location
    run_id: str
    patience: float | None
    state: dict[str, Any] | None
    """The logger's `state_dict` in the checkpoint that this run resumes from. Empty on a fresh start of `fit`;
    None for `validate` and `test`, which add to what is there."""
    step: int


class Logger:
    """Receives a run's synced metrics, on rank 0 only."""

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """`metrics` includes "epoch". `step` is the number of optimizer steps taken."""

    def log_hyperparams(self, params: Mapping[str, Any]) -> None:
        pass

    def finalize(self, status: str) -> None:
        """The call is over, with "success", "interrupted" or "failed"."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def _open(self, context: LoggerContext) -> None:
        pass

    def _flush(self) -> None:
        """Make durable what has been logged. The checkpoint thread calls it before each commit."""
