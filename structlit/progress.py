"""Where a run stands, and what a finished one reports."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(slots=True)
class Progress:
    """Counters that say what has been done, so a resumed loop can ask the same questions as a fresh one."""

    step: int = 0
    epoch: int = 0
    epoch_steps: int = 0
    """Steps taken in the current epoch."""
    validated_step: int = -1
    scheduled_step: int = 0
    """The last step whose per-step plateau schedulers have stepped."""
    scheduled_epoch: int = -1
    """The last epoch whose per-epoch schedulers have stepped."""
    seconds: float = 0.0
    """Training time before the current call."""

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)


@dataclass(slots=True)
class Timings:
    """Seconds that this call spent on each kind of work, and the samples that this rank trained on."""

    train: float = 0.0
    """In the loop, waiting for data included. It is set when the loop ends."""
    data: float = 0.0
    evaluation: float = 0.0
    checkpoints: float = 0.0
    samples: int = 0


@dataclass(frozen=True, kw_only=True)
class FitResult:
    """How a call to `Engine.fit` ended."""

    metrics: dict[str, float]
    """The last value of everything that was logged."""
    best_metrics: dict[str, float] = field(default_factory=dict)
    """All metrics as they stood at the best checkpoint. Empty when nothing is monitored."""
    best_epoch: int | None = None
    best_step: int | None = None
    best_checkpoint: str | None = None
    last_checkpoint: str | None = None
    stop_reason: str
    """`"max_epochs"`, `"max_steps"`, `"max_time"` or `"should_stop"`."""
    epochs: int
    """Completed epochs."""
    steps: int
    train_time: float
    """Seconds of this call in the training loop, without validation and checkpoints."""
    total_time: float
    """Seconds of this call from start to end."""
    run_dir: str
    seed: int
