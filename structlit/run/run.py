"""Run: what the loops work on, and what user code knows as the trainer."""

import math
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from structlit.callbacks import Callback, ModelCheckpoint
from structlit.data.feed import Feed, Window
from structlit.data.module import DataModule
from structlit.distributed import World
from structlit.errors import ConfigurationError
from structlit.loggers.base import Logger
from structlit.loggers.group import LoggerGroup
from structlit.metrics.meters import Meters
from structlit.metrics.synced import SyncedMetrics
from structlit.optim.configure import Schedule
from structlit.optim.managed import ManagedOptimizer
from structlit.optim.precision import Precision
from structlit.progress import Progress, Timings
from structlit.run.checkpoints import Checkpoints
from structlit.run.display import Display
from structlit.run.folder import RunFolder
from structlit.run.gather import all_gather
from structlit.run.hooks import Hooks
from structlit.run.named import save_as
from structlit.run.recovery import Recovery
from structlit.run.roster import primary_policy
from structlit.run.view import TrainerView
from structlit.run.votes import Votes
from structlit.settings import Settings
from structlit.strategies import Strategy
from structlit.strategies.batchnorm import SyncedBatchNorm
from structlit.task import TaskModule


class Run(TrainerView):
    # The loops set these as the call gets under way.
    seed: int
    draws: int | None = None
    """In `test` and `predict`, the seed of this call's own random numbers."""
    feed: Feed
    prepare_batch: Callable[[Any, int], Any] | None
    """Moves and casts a batch; None when there is nothing to do."""
    evaluate_extra: Callable[[str], bool] | None = None
    """Runs the Evaluators that are due at "start", "step", "epoch" or "end". False if a signal cut one short."""
    training_step: Callable[[Any, int], Any]
    take_batch: Callable[..., Any]
    """Runs `training_step` on one micro-batch, in the way that the module optimizes."""

    def __init__(
        self,
        stage: str,
        settings: Settings,
        world: World,
        strategy: Strategy,
        module: TaskModule,
        datamodule: DataModule | None,
        callbacks: list[Callback],
        loggers: list[Logger],
    ) -> None:
        self.stage, self.settings, self.world, self.strategy = stage, settings, world, strategy
        self.module, self.datamodule, self.callbacks = module, datamodule, callbacks
        self.started = time.perf_counter()
        self.numerics = Precision(str(settings.precision), world.device)
        self.batchnorm: SyncedBatchNorm | None = None
        """Set if any layer is synced, which is known once `configure_model` has run."""
        self.hooks = Hooks(self, module, callbacks)
        self.logs = LoggerGroup(loggers, world.rank)
        self.folder: RunFolder | None = None
        self.progress, self.timings = Progress(), Timings()
        self.board = SyncedMetrics()
        self.train_meters = self.meters = Meters(training=True)
        self.row: dict[str, float] = {}
        """Synced values that the loggers have not been given yet."""

        self.units: dict[str, ManagedOptimizer] = {}
        self.schedules: list[Schedule] = []
        self.as_configured: dict[str, Any] = {}
        """What the user's code set up before training changed it, to tell edits from progress on a resume."""
        self.manual: Any = None
        self.loaders: dict[str, Any] = {}
        """The user's own, under "train", "val", "test" and "predict"."""
        self.val_feeds: list[tuple[str, Feed]] = []
        self.window: Window | None = None
        """The step or evaluation round in progress."""
        self.training_rng: dict[str, Any] | None = None
        """During an evaluation, the generators' state that training will go on from."""
        self.training_modes: dict[torch.nn.Module, bool] | None = None
        """During an evaluation, the mode that each submodule will go back to."""
        self.first_switches: dict[str, dict[str, bool]] = {}
        self.loop_started: float | None = None

        self.dataset_name: str | None = None
        self.should_stop = False
        self.sanity_checking = False
        self.closing = False
        """Whether this is the extra validation after a stop, which a longer run would not have had."""
        self.epoch_end_owed = False
        """Whether the checkpoint is one that Lightning wrote part of the way through an epoch's end."""
        self.failure: BaseException | None = None
        self.votes = Votes(self)
        self.checkpoints = Checkpoints(self)
        self.recovery = Recovery(self)
        self.display = Display(self)

    @property
    def global_step(self) -> int:
        return self.progress.step

    @property
    def current_epoch(self) -> int:
        return self.progress.epoch

    @property
    def last_epoch(self) -> int:
        """The epoch that the newest step belongs to."""
        return max(self.progress.epoch - (self.progress.epoch_steps == 0), 0)

    @property
    def max_epochs(self) -> int:
        """-1 when only steps or time limit the run."""
        settings = self.settings
        unbounded = settings.max_epochs is None and settings.max_steps == -1 and settings.max_time is None
        return 1 if unbounded else -1 if settings.max_epochs is None else settings.max_epochs

    @property
    def max_steps(self) -> int:
        return -1 if self.settings.max_steps is None else self.settings.max_steps

    @property
    def stop_reason(self) -> str | None:
        """Why training is over, or None while it goes on. All ranks have the same answer."""
        if self.votes.signal:
            return "signal"
        if 0 <= self.max_steps <= self.progress.step:
            return "max_steps"
        return "max_epochs" if 0 <= self.max_epochs <= self.progress.epoch else self.votes.reason

    @property
    def steps_per_epoch(self) -> int | None:
        rounds = self.feed.length
        return None if rounds is None else -(-rounds // self.settings.accumulate_grad_batches)

    @property
    def planned_steps(self) -> float:
        """The steps of the whole run; infinite when that is not known."""
        by_steps = math.inf if self.max_steps == -1 else self.max_steps
        if self.max_epochs == -1 or self.steps_per_epoch is None:
            return by_steps
        return min(by_steps, self.max_epochs * self.steps_per_epoch)

    @property
    def estimated_stepping_batches(self) -> Any:
        """The number of optimizer steps in the whole run, to size a scheduler by."""
        if not hasattr(self, "feed"):
            raise ConfigurationError("estimated_stepping_batches is known only in fit, from configure_optimizers on.")
        if self.planned_steps == math.inf and self.max_epochs != -1:
            raise ConfigurationError(
                "estimated_stepping_batches is unknown, because the training loader has no length. Set max_steps."
            )
        return self.planned_steps

    @property
    def train_seconds(self) -> float:
        """Time in the loop, over this call and those that it resumes."""
        return self.progress.seconds + (0.0 if self.loop_started is None else time.perf_counter() - self.loop_started)

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        return self.board.tensors()

    @property
    def global_rank(self) -> int:
        return self.world.rank

    @property
    def local_rank(self) -> int:
        return self.world.local_rank

    @property
    def world_size(self) -> int:
        return self.world.size

    @property
    def is_global_zero(self) -> bool:
        return self.world.rank == 0

    @property
    def optimizers(self) -> list[Optimizer]:
        return [unit.optimizer for unit in self.units.values()]

    @property
    def checkpoint_callback(self) -> ModelCheckpoint | None:
        return primary_policy(self.callbacks)

    @property
    def loggers(self) -> list[Logger]:
        return self.logs.loggers

    @property
    def logger(self) -> Logger | None:
        return self.loggers[0] if self.loggers else None

    def all_metrics_seen(self, at_end: bool = False) -> bool:
        """Whether everything that logs has had its turn, so that a name not seen by now is a mistake."""
        validated = self.progress.validated_step >= 0 or not self.val_feeds
        waiting = any(callback._logs_later for callback in self.callbacks)
        return (self.progress.epoch > 0 and validated and not waiting) or (at_end and self.progress.epoch_steps == 0)

    def save_checkpoint(self, filepath: str | os.PathLike[str], weights_only: bool = False) -> None:
        """Write a checkpoint folder now. Every rank must call it."""
        save_as(self, filepath, weights_only)

    def all_gather(self, data: Any, sync_grads: bool) -> Any:
        return all_gather(self, data, sync_grads)
