"""Getting a run ready to train: its data, its optimizers, and the checkpoint that it resumes from."""

import inspect
from typing import Any

from structlit.checkpoint.folder import Listing
from structlit.checkpoint.lightning import LIGHTNING
from structlit.checkpoint.plain import OF_RANKS, OWN
from structlit.checkpoint.read import Checkpoint
from structlit.data.open import open_evaluation_feeds, open_training_feed
from structlit.errors import ConfigurationError, warn
from structlit.loops import manual, ported, several, step
from structlit.loops.loaders import feed_context, loader_of
from structlit.loops.records import open_loggers
from structlit.loops.session import Start
from structlit.optim.configure import check_automatic, needs_closure, read_optimizers
from structlit.optim.managed import ManagedOptimizer
from structlit.run import changes, resume, state
from structlit.run.hooks import taking
from structlit.run.run import Run
from structlit.run.spelling import require_step


def open_data(run: Run, train: Any, val: Any) -> None:
    settings = run.settings
    train = loader_of(run, train, "train")
    if train is None:
        raise ConfigurationError("fit has no training data. Pass a loader or a DataModule, or define train_dataloader.")
    run.feed = open_training_feed(train, feed_context(run, "train"), settings.accumulate_grad_batches)
    interval = settings.val_check_interval
    if isinstance(interval, float) and interval < 1 and run.feed.length is None:
        raise ConfigurationError(
            f"val_check_interval={interval} is a fraction, but the training loader has no length. Give a step count."
        )
    has_step = hasattr(run.module, "validation_step")
    if settings.limit_val_batches == 0 or (val is None and not has_step):
        return
    require_step(run.module, "validation_step", "but fit was given validation data")
    if (val := loader_of(run, val, "val")) is not None:
        run.val_feeds = open_evaluation_feeds(val, feed_context(run, "val"))


def build_optimizers(run: Run) -> None:
    module, settings = run.module, run.settings
    optimizers, run.schedules = read_optimizers(module.configure_optimizers())
    run.units = {
        name: ManagedOptimizer(name, each, run.numerics.scaler, settings.fuse_optimizer)
        for name, each in optimizers.items()
    }
    run.training_step = taking(module.training_step, 2)
    yields = inspect.isgeneratorfunction(inspect.unwrap(module.training_step))
    if not module.automatic_optimization:
        if yields:
            raise ConfigurationError("training_step yields, but automatic_optimization is False. Use one or the other.")
        run.manual, run.take_batch = manual.Manual(run), manual.take_batch
    else:
        _check_automatic(run, yields)
        run.take_batch = several.take_batch if yields else step.take_batch
    ported.add_optimizer_hooks(run)
    run.strategy._setup_training(run.optimizers, may_leave_unused=run.manual is not None or run.feed.mixes)
    run.as_configured, run.first_switches = changes.as_configured(run), state.switches(run)
    if not module.training and run.world.rank == 0:
        warn("The module is in eval mode, and fit keeps each submodule's mode. Call module.train() to train as usual.")


def _check_automatic(run: Run, yields: bool) -> None:
    if len(run.units) > 1 and not yields:
        raise ConfigurationError(
            f"configure_optimizers returned {len(run.units)} optimizers, but training_step returns one loss. Write "
            f"`yield {next(iter(run.units))!r}, loss` for each, or set self.automatic_optimization = False."
        )
    if yields and run.strategy.lockstep:
        raise ConfigurationError(
            f'{type(run.strategy).__name__} cannot update between the yields of a step. Use strategy="ddp" or "zero".'
        )
    for optimizer in run.optimizers:
        if needs_closure(optimizer):
            raise ConfigurationError(
                f"{type(optimizer).__name__} needs a closure. Set self.automatic_optimization = False and call "
                "self.optimizers().step(closure) in training_step."
            )
    check_automatic(run.schedules, run.max_epochs, run.planned_steps)


class Resumption:
    """Loads the checkpoint, and loads it again after the start hooks.

    Those hooks must run, for the attributes that they set. But the uninterrupted run did not run them at this
    point, so whatever they do to saved state, such as zeroing a counter or drawing a number, has to be undone.
    """

    def __init__(self, run: Run, start: Start) -> None:
        self._run, self._start = run, start
        self.resumed = bool(start.candidates.options)
        # Lightning's files are fitted to the loaders and optimizers, and so must wait for those.
        early = self.resumed and start.candidates.options[0][1].strategy != LIGHTNING
        self._checkpoint: Checkpoint | None = resume.load(run, start.candidates) if early else None
        if self._checkpoint is not None:
            state.restore_datamodule(run, self._checkpoint.state())

    def restore(self) -> None:
        """Call it once the loaders and optimizers exist."""
        run, start = self._run, self._start
        self._checkpoint = self._checkpoint or resume.load(run, start.candidates)
        self._configured = run.as_configured
        saved = self._restore(first=True)
        same_run = self._checkpoint is not None and run.folder and self._checkpoint.manifest.run_id == run.folder.run_id
        if saved is not None:
            run.feed.load_state_dict([rank["data"] for rank in saved[OF_RANKS]])
            state.warn_of_lost_callbacks(run, saved)
            run.display.note(
                f"Resuming from {self._checkpoint and self._checkpoint.folder} at step {run.progress.step}."
            )
        if run.folder is not None:
            run.checkpoints.begin(start.survey.checkpoints if start.survey else Listing(), saved)
        run.checkpoints.rehearse()
        open_loggers(run, saved[OWN]["loggers"] if saved and same_run else {})
        owners = [owner for owner in (run.datamodule, run.module) if owner is not None and owner._log_hparams]
        run.logs.log_hyperparams({name: value for owner in owners for name, value in owner.hparams.items()})

    def _restore(self, first: bool) -> dict[str, Any] | None:
        if self._checkpoint is None:
            return None
        saved = self._checkpoint.state()
        with self._run.world.long_task():
            changes.settle_changes(self._run, saved, self._configured, report=first)
            state.restore(self._run, saved, self._checkpoint.folder)
        return saved

    def settle(self) -> None:
        """Call it once the start hooks have run."""
        hooks = self._run.hooks
        if hooks.on_fit_start or hooks.on_train_start or hooks.on_train_epoch_start:
            self._restore(first=False)
        self._checkpoint = None
