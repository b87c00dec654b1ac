"""Manual optimization: `training_step` calls `manual_backward` and the optimizers itself."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from structlit.errors import ConfigurationError
from structlit.loops.step import Gradients, record
from structlit.optim.unit import Unit
from structlit.run.hooks import call
from structlit.run.recovery import BROKEN
from structlit.run.run import Run
from structlit.settings import check_choice


def take_batch(run: Run, gradients: Gradients, batch: Any, index: int, samples: int, last: bool) -> Any:
    world = run.world
    run.manual.samples = samples
    run.manual.share = 1.0 if world.size == 1 else samples * world.size / world.sum([samples], "batch sizes")[0]
    with run.precision.context(cache=False):
        output = run.strategy._run_step(run.training_step, batch, index)
    record(run, None, samples, samples)
    return output if isinstance(output, torch.Tensor | Mapping) else None


class Manual:
    """What the module's manual-mode methods do."""

    def __init__(self, run: Run) -> None:
        settings = run.settings
        for name, default, fix in (
            ("accumulate_grad_batches", 1, "step the optimizer every so many batches yourself"),
            ("gradient_clip_val", None, "call self.clip_gradients"),
            ("on_non_finite", "raise", "check the loss yourself"),
        ):
            if (getattr(settings, name) or default) != default:
                raise ConfigurationError(f"{name} has no effect in manual optimization. Leave it out and {fix}.")
        self._run = run
        self.handles = [OptimizerHandle(run, unit) for unit in run.units.values()]
        self.samples = 0
        self.share = 1.0
        """This rank's batch against the ranks' average, so that a ragged last batch is weighted rightly."""
        self._frozen: list[torch.Tensor] = []

    def backward(self, loss: torch.Tensor) -> None:
        run = self._run
        if self.samples:
            run.train_meters.add_loss(loss.reshape(()), self.samples, run.progress.step + 1)
        if self.share != 1:
            loss = loss * self.share
        if run.precision.scaler is not None:
            loss = run.precision.scaler.scale(loss)
        call(run.hooks.on_before_backward, loss)
        # The reducer must know every trainable parameter, the toggled ones too.
        with run.precision.outside(), self._all_trainable_known():
            run.strategy.backward(loss, None, True)
        call(run.hooks.on_after_backward)

    @contextmanager
    def _all_trainable_known(self) -> Iterator[None]:
        for parameter in self._frozen:
            parameter.requires_grad = True
        try:
            yield
        finally:
            for parameter in self._frozen:
                parameter.requires_grad = False

    def clip(self, optimizer: Any, limit: float | None, algorithm: str | None) -> None:
        check_choice("gradient_clip_algorithm", algorithm or "norm", ("norm", "value"))
        if limit:
            self._unit_of(optimizer).clip(limit, algorithm)

    def toggle(self, optimizer: Any) -> None:
        self.untoggle()
        own = set(map(id, self._unit_of(optimizer).parameters()))
        others = (parameter for unit in self._run.units.values() for parameter in unit.parameters())
        self._frozen = [parameter for parameter in others if parameter.requires_grad and id(parameter) not in own]
        for parameter in self._frozen:
            parameter.requires_grad = False

    def untoggle(self) -> None:
        while self._frozen:
            self._frozen.pop().requires_grad = True

    def _unit_of(self, optimizer: Any) -> Unit:
        for handle in self.handles:
            if optimizer is handle or optimizer is handle.optimizer:
                return handle._unit
        raise ConfigurationError(f"{type(optimizer).__name__} is not one of self.optimizers().")


class OptimizerHandle:
    """An optimizer whose `step` goes through the fp16 scaler, the hooks and the strategy."""

    def __init__(self, run: Run, unit: Unit) -> None:
        self._run, self._unit, self.optimizer = run, unit, unit.optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        run, unit = self._run, self._unit
        if closure is not None and run.precision.scaler is not None:
            closure()  # The scaler must see the gradients before the optimizer does.
        elif closure is not None:
            options["closure"] = closure
        unit.unscale()
        call(run.hooks.on_before_optimizer_step, unit.optimizer)
        run.recovery.state = BROKEN
        if "closure" in options:
            return run.strategy.step(unit.optimizer, partial(unit.step, **options))
        with run.precision.outside():
            return run.strategy.step(unit.optimizer, partial(unit.step, **options))
