"""One call of the Engine: the checks on its arguments, and the form in which each rank runs it."""

import copy
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from structlit.data import DataModule, MultiDataModule
from structlit.distributed import World
from structlit.errors import ConfigurationError
from structlit.launch.job import Job
from structlit.loops.extra import Extras
from structlit.metrics.synced import SyncedMetrics
from structlit.progress import Progress
from structlit.run.hooks import defines
from structlit.run.resume import CkptPath
from structlit.run.roster import with_inner
from structlit.run.run import Run
from structlit.run.spelling import check_hook_names, require_step
from structlit.task import TaskModule

if TYPE_CHECKING:
    from structlit.engine import Engine

_STEP_OF = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}


@dataclass
class Outcome:
    result: Any
    progress: Progress
    board: SyncedMetrics
    run_dir: Any
    seed: int
    signal: int
    data_state: dict[str, Any] = field(default_factory=dict)


@dataclass
class Call(Job):
    settings: "Engine"
    stage: str
    loop: Callable[..., Any]
    module: TaskModule
    loaders: list[Any]
    datamodule: DataModule | None
    ckpt_path: CkptPath
    draws: int | None

    def execute(self, world: World, hand_back: bool = False) -> Outcome:
        engine, settings = self.settings, copy.copy(self.settings)
        # Each rank of a launched job has made a name of its own from the clock.
        run_dir, draws = world.broadcast((engine.run_dir, self.draws), "name of the run folder")
        settings.run_dir = None if engine.fast_dev_run else run_dir
        if self.stage != "fit" and engine._fitted_seed is not None:
            # A resumed run keeps its stored seed, and with it the random split that `setup` makes.
            settings.seed = engine._fitted_seed
        strategy = copy.copy(engine._strategy)
        run = Run(
            self.stage, settings, world, strategy, self.module, self.datamodule, engine._callbacks, engine._loggers
        )
        run.draws = draws
        if self.stage == "fit" and (run.max_epochs, settings.max_epochs) == (1, None):
            run.display.note("Training for one epoch. Set max_epochs, max_steps or max_time for more.")
        extras = Extras(run)
        run.evaluate_extra = extras if extras.evaluators and self.stage == "fit" else None
        with closing(extras):
            result = self.loop(run, *self.loaders, self.ckpt_path)
        outcome = Outcome(result, run.progress, run.board, run_dir, run.seed, run.votes.signal)
        if hand_back:
            for callback in run.callbacks:
                callback._release(keep=world.local_rank == 0)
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
        return with_inner(self.settings._callbacks)


def check_call(stage: str, module: Any, loaders: list[Any], datamodule: Any) -> None:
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
