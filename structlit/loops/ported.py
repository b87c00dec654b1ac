"""What only ported modules and checkpoints need. A run without them never comes here from its loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from structlit.errors import ConfigurationError, warn
from structlit.optim.handle import OptimizerHandle
from structlit.optim.managed import ManagedOptimizer
from structlit.run.hooks import call, defines
from structlit.run.run import Run


def add_optimizer_hooks(run: Run) -> None:
    """Put `on_before_zero_grad` and `optimizer_step` into each unit. As in Lightning, manual mode calls neither."""
    for unit in run.units.values() if run.manual is None else ():
        if run.hooks.on_before_zero_grad:
            vars(unit)["zero_grad"] = _announced(run, unit)
        if defines(run.module, "optimizer_step"):
            vars(unit)["step"] = _CustomStep(run, unit)


def _announced(run: Run, unit: ManagedOptimizer) -> Callable[[], None]:
    def zero_grad() -> None:
        call(run.hooks.on_before_zero_grad, unit.optimizer)
        ManagedOptimizer.zero_grad(unit)

    return zero_grad


class _CustomStep:
    """The gradients exist before the hook is called, so its closure has nothing left to do."""

    def __init__(self, run: Run, unit: ManagedOptimizer) -> None:
        self._run, self._unit = run, unit
        self._handle: Any = OptimizerHandle(self, unit)

    def __call__(self) -> None:
        run, unit, window = self._run, self._unit, self._run.window
        assert window is not None
        self._closed = self._stepped = False
        self._had_gradients = bool(unit.gradients())
        run.module.optimizer_step(
            run.current_epoch, window.index + len(window.present) - 1, self._handle, self._closure
        )
        if not self._stepped:
            unit.skip() if run.numerics.scaler is None else unit.end_scaled_step()

    def _closure(self) -> None:
        if self._closed or (self._had_gradients and not self._unit.gradients()):
            raise ConfigurationError(
                "optimizer_step wants the gradients computed again, but its closure cannot repeat the step. Set "
                "self.automatic_optimization = False, and call self.optimizers().step(closure) in training_step."
            )
        self._closed = True

    def step(self, unit: ManagedOptimizer, closure: Callable[[], Any] | None, options: dict[str, Any]) -> Any:
        if closure is not None:
            closure()
        self._stepped = True
        return ManagedOptimizer.step(unit, **options)

    def toggled(self, optimizer: Any) -> AbstractContextManager[None]:
        raise ConfigurationError("toggle_model is for manual optimization. Set self.automatic_optimization = False.")


def finish_adopted_epoch(run: Run, validate: Callable[[], object]) -> None:
    """Lightning writes an epoch's checkpoint before plateau schedulers step, and stores no metric to step them on."""
    progress, every = run.progress, run.settings.check_val_every_n_epoch or 1
    run.epoch_end_owed, epochs = False, progress.epoch
    if run.val_feeds and epochs % every == 0:
        progress.epoch, progress.epoch_steps, progress.validated_step = epochs - 1, 1, -1
        validate()
        progress.epoch, progress.epoch_steps = epochs, 0
    for schedule in run.schedules if run.manual is None else ():
        if schedule.reduce_on_plateau and schedule.interval == "epoch" and epochs % schedule.frequency == 0:
            if (value := run.board.values.get(str(schedule.monitor))) is not None:
                run.module.lr_scheduler_step(schedule.scheduler, value)
            elif run.is_global_zero:
                kind = type(schedule.scheduler).__name__
                warn(f"Lightning's checkpoint has no {schedule.monitor}, so {kind} misses that epoch's check.")
