"""The Engine: settings in, a Run assembled, a loop called."""

import copy
import os
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import torch

from structlit.callbacks import EMA, Callback, Evaluator, ModelCheckpoint
from structlit.callbacks.base import as_callbacks
from structlit.data import DataModule, MultiDataModule
from structlit.distributed import World
from structlit.errors import ConfigurationError, warn
from structlit.launch.job import Job
from structlit.launch.placement import job_size, launched_as, local_processes, own_node_rank, own_nodes
from structlit.launch.start import launch
from structlit.loggers.base import Logger
from structlit.loggers.group import make_loggers
from structlit.loops.evaluate import evaluate_alone
from structlit.loops.extra import Extras
from structlit.loops.fit import fit
from structlit.loops.predict import predict
from structlit.metrics.board import Board
from structlit.progress import FitResult, Progress
from structlit.run.folder import new_run_dir
from structlit.run.hooks import check_hook_names, configured_callbacks, defines, require_step
from structlit.run.named import copy_out
from structlit.run.renamed import ENGINE_ATTRIBUTES, check_arguments, explain_lacking
from structlit.run.reporter import noting_failure
from structlit.run.resume import CkptPath
from structlit.run.run import Run
from structlit.settings import Settings
from structlit.strategies import Strategy
from structlit.strategies.registry import make_strategy
from structlit.task import TaskModule

_STEP_OF = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}


@dataclass(kw_only=True, eq=False)
class Engine(Settings):
    """Trains and evaluates a TaskModule. Every argument is checked here; docs/engine.md describes them."""

    strategy: str | Strategy = "auto"
    callbacks: Callback | Sequence[Callback] | None = None
    logger: bool | str | Logger | Sequence[str | Logger] | None = True

    def __new__(cls, *args: Any, **arguments: Any) -> "Engine":
        known = [each.name for each in fields(cls)]
        check_arguments(arguments if cls.__init__ is Engine.__init__ else (), known)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._strategy = make_strategy(self.strategy, job_size(self))
        self._callbacks = self.callbacks = self._with_checkpointing(self.callbacks)
        self._loggers = make_loggers(False if self.fast_dev_run else self.logger)
        if self._loggers:
            self.logger = self._loggers[0]  # Ported code reads it there.
        self._run_dir_is_ours = self.run_dir is None
        self._progress, self._board = Progress(), Board()
        self._fitted: tuple[TaskModule, DataModule | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Or each later call would send the last module to the workers too.
        return vars(self) | {"_fitted": None}

    def _with_checkpointing(self, given: Any) -> list[Callback]:
        callbacks = as_callbacks(given)
        _check_callbacks(callbacks)
        if self.fast_dev_run:
            return [callback for callback in callbacks if not isinstance(callback, ModelCheckpoint)]
        if any(isinstance(callback, ModelCheckpoint) for callback in callbacks):
            if not self.enable_checkpointing:
                raise ConfigurationError("enable_checkpointing=False, but callbacks holds a ModelCheckpoint. Drop one.")
        elif self.enable_checkpointing:
            watcher: Any = next((c for c in callbacks if c._monitors and getattr(c, "monitor", None)), None)
            default = ModelCheckpoint(monitor=watcher.monitor, mode=watcher.mode) if watcher else ModelCheckpoint()
            default._guesses = (watcher.monitor,) if watcher else ("val_loss", "val/loss")
            callbacks.append(default)
        return callbacks

    def fit(
        self,
        model: TaskModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: DataModule | None = None,
        *,
        ckpt_path: CkptPath = None,
    ) -> FitResult:
        """Train, leaving the weights in `model`.

        `ckpt_path` is "auto" (the newest good checkpoint in `run_dir`, else a fresh start), "last", "best" or a URL.
        """
        if self._run_dir_is_ours and not self.fast_dev_run:
            if ckpt_path == "auto" and self.run_dir is None:
                warn('ckpt_path="auto" finds nothing to resume without a run_dir, as each run gets a new one. Set it.')
            if ckpt_path not in ("auto", "last", "best") or self.run_dir is None:
                self.run_dir = new_run_dir()
        result: FitResult = self._call("fit", fit, model, [train_dataloaders, val_dataloaders], datamodule, ckpt_path)
        return result

    def validate(
        self,
        model: TaskModule | None = None,
        dataloaders: Any = None,
        *,
        ckpt_path: CkptPath = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
    ) -> dict[str, float]:
        """Run `validation_step` over every sample once, with the checkpoint's weights or else the module's.

        Without `model`, it takes the last `fit`'s module and data module, and by default the best checkpoint.
        """
        loop = partial(evaluate_alone, verbose=verbose)
        return dict(self._evaluate("validate", loop, model, dataloaders, datamodule, ckpt_path))

    def test(
        self,
        model: TaskModule | None = None,
        dataloaders: Any = None,
        *,
        ckpt_path: CkptPath = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
    ) -> dict[str, float]:
        """As `validate`, with `test_step`."""
        loop = partial(evaluate_alone, verbose=verbose)
        return dict(self._evaluate("test", loop, model, dataloaders, datamodule, ckpt_path))

    def predict(
        self,
        model: TaskModule | None = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        return_predictions: bool | None = None,
        *,
        ckpt_path: CkptPath = None,
    ) -> Any:
        """The outputs of `predict_step`, on the CPU: a list that, joined, holds every sample once and in order.

        Several loaders give a list of such lists, and a MultiDataModule a dict of them by name. With
        `return_predictions=False` nothing is kept. The other arguments are as in `validate`.
        """
        loop = partial(predict, keep=return_predictions is None or bool(return_predictions))
        return self._evaluate("predict", loop, model, dataloaders, datamodule, ckpt_path)

    def save_checkpoint(self, filepath: str | os.PathLike[str], weights_only: bool = False) -> None:
        """Copy the checkpoint that the last call ended with, or loaded, to a folder of its own."""
        if self.is_global_zero:
            copy_out(self, self._callbacks, self.global_step, filepath, weights_only)

    def _evaluate(
        self, stage: str, loop: Callable[..., Any], module: Any, loaders: Any, datamodule: Any, ckpt_path: CkptPath
    ) -> Any:
        if module is None:
            if self._fitted is None:
                raise ConfigurationError(f"{stage} got no module, and this Engine has not fitted one. Pass it first.")
            module = self._fitted[0]
            datamodule = self._fitted[1] if loaders is None and datamodule is None else datamodule
            if ckpt_path is None and (policy := self.checkpoint_callback):
                ckpt_path = "best" if policy.best_model_score is not None else "last"
        return self._call(stage, loop, module, [loaders], datamodule, ckpt_path)

    def _call(
        self,
        stage: str,
        loop: Callable[..., Any],
        module: Any,
        loaders: list[Any],
        datamodule: Any,
        ckpt_path: CkptPath,
    ) -> Any:
        if isinstance(loaders[0], DataModule) and datamodule is None:
            datamodule, loaders[0] = loaders[0], None
        _check_call(stage, module, loaders, datamodule)
        if defines(module, "configure_callbacks"):
            merged = configured_callbacks(module, self._callbacks, stage == "fit")
            self._callbacks = self.callbacks = self._with_checkpointing(merged)
        call = _Call(self, stage, loop, module, loaders, datamodule, ckpt_path)
        reports = stage == "fit" and self.is_global_zero and not self.fast_dev_run
        with noting_failure(self) if reports else nullcontext():
            outcome: _Outcome = launch(call, self._strategy._needs_process_group)
        self._progress, self._board, self.run_dir = outcome.progress, outcome.board, outcome.run_dir
        if stage == "fit":
            self._fitted = module, datamodule
        if outcome.data_state:
            datamodule.load_state_dict(outcome.data_state)
        if outcome.signal:
            raise SystemExit(128 + outcome.signal)
        return outcome.result

    @property
    def global_step(self) -> int:
        return self._progress.step

    @property
    def current_epoch(self) -> int:
        return self._progress.epoch

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        return self._board.tensors()

    @property
    def checkpoint_callback(self) -> ModelCheckpoint | None:
        policies = [callback for callback in self._callbacks if isinstance(callback, ModelCheckpoint)]
        return next((policy for policy in policies if policy.monitor), policies[0] if policies else None)

    @property
    def loggers(self) -> list[Logger]:
        return list(self._loggers)

    @property
    def world_size(self) -> int:
        return job_size(self)

    @property
    def global_rank(self) -> int:
        """This script's rank under a launcher, or else the first rank of the workers that it starts."""
        placement = launched_as(self)
        return placement.rank if placement else own_node_rank(own_nodes(self)) * local_processes(self)

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0


def _with_inner(callbacks: list[Callback]) -> list[Callback]:
    return callbacks + [inner for each in callbacks if isinstance(each, Evaluator) for inner in each.callbacks]


def _check_callbacks(callbacks: list[Callback]) -> None:
    for callback in _with_inner(callbacks):
        check_hook_names(callback)
    if sum(isinstance(callback, EMA) for callback in callbacks) > 1:
        raise ConfigurationError(
            "callbacks holds more than one EMA, but evaluation can use only one average. Keep one."
        )
    prefixes = [callback.prefix for callback in callbacks if isinstance(callback, Evaluator)]
    if shared := [prefix for prefix in prefixes if prefixes.count(prefix) > 1]:
        raise ConfigurationError(f"Two Evaluators have the prefix {shared[0]!r}. Give each its own.")


explain_lacking(Engine, "Engine", ENGINE_ATTRIBUTES)


def _check_call(stage: str, module: Any, loaders: list[Any], datamodule: Any) -> None:
    if not isinstance(module, TaskModule):
        raise ConfigurationError(
            f"{stage} needs an instance of a TaskModule subclass, but got {type(module).__name__}."
        )
    if datamodule is not None:
        if not isinstance(datamodule, DataModule):
            raise ConfigurationError(f"datamodule is a {type(datamodule).__name__}. Subclass structlit.DataModule.")
        if any(loader is not None for loader in loaders):
            raise ConfigurationError(f"{stage} got both a DataModule and a loader. Pass one or the other.")
        parts = datamodule.datamodules.values() if isinstance(datamodule, MultiDataModule) else ()
        for part in (datamodule, *parts):
            check_hook_names(part)
    require_step(module, _STEP_OF[stage], f"which {stage} needs")
    check_hook_names(module)
    if stage == "fit" and not defines(module, "configure_optimizers"):
        raise ConfigurationError(
            f"{type(module).__name__} has no configure_optimizers, which fit needs. Define it to return an optimizer."
        )
    if stage == "predict" and not (defines(module, "predict_step") or defines(module, "forward")):
        raise ConfigurationError(
            f"{type(module).__name__} has neither predict_step nor forward. Define predict_step(self, batch)."
        )


@dataclass
class _Outcome:
    result: Any
    progress: Progress
    board: Board
    run_dir: Any
    signal: int
    data_state: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Call(Job):
    settings: Engine
    stage: str
    loop: Callable[..., Any]
    module: TaskModule
    loaders: list[Any]
    datamodule: DataModule | None
    ckpt_path: CkptPath

    def execute(self, world: World, hand_back: bool = False) -> _Outcome:
        engine, settings = self.settings, copy.copy(self.settings)
        # Each rank of a launched job has made a name of its own from the clock.
        run_dir = world.broadcast(engine.run_dir, "name of the run folder")
        settings.run_dir = None if engine.fast_dev_run else run_dir
        strategy = copy.copy(engine._strategy)
        run = Run(
            self.stage, settings, world, strategy, self.module, self.datamodule, engine._callbacks, engine._loggers
        )
        if self.stage == "fit" and (run.max_epochs, settings.max_epochs) == (1, None):
            run.display.note("Training for one epoch. Set max_epochs, max_steps or max_time for more.")
        extras = Extras(run)
        run.evaluate_extra = extras if extras.evaluators and self.stage == "fit" else None
        with closing(extras):
            result = self.loop(run, *self.loaders, self.ckpt_path)
        outcome = _Outcome(result, run.progress, run.board, run_dir, run.votes.signal)
        if hand_back:
            for callback in run.callbacks:
                callback._release()
            strategy._release()
            outcome.data_state = {} if self.datamodule is None else self.datamodule.state_dict()
        return outcome

    def parts(self) -> dict[str, Any]:
        engine = self.settings
        loaders = (
            {"loader": self.loaders[0]}
            if len(self.loaders) == 1
            else {"train": self.loaders[0], "val": self.loaders[1]}
        )
        others = {"callbacks": engine._callbacks, "logger": engine._loggers, "strategy": engine._strategy}
        return {"module": self.module, "datamodule": self.datamodule, **loaders, **others}

    def shared(self) -> list[Any]:
        return [*self.changed(), self.settings, *self.settings._loggers, *filter(None, [self.datamodule])]

    def changed(self) -> list[Any]:
        return _with_inner(self.settings._callbacks)
