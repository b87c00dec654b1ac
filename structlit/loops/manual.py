"""Manual optimization: `training_step` calls `manual_backward` and the optimizers itself."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW

from structlit.devices import device_for
from structlit.distributed.dtensor import local, split_like
from structlit.errors import ConfigurationError, warn
from structlit.loops.output import one_number
from structlit.loops.step import Gradients, record
from structlit.optim.configure import needs_closure
from structlit.optim.handle import OptimizerHandle
from structlit.optim.managed import ManagedOptimizer, multiply_gradients
from structlit.run.hooks import call
from structlit.run.recovery import BROKEN
from structlit.run.run import Run
from structlit.strategies.compiling import keep_gradients
from structlit.utils.checks import check_choice


def take_batch(run: Run, gradients: Gradients, batch: Any, index: int, samples: int, last: bool) -> Any:
    manual, world = run.manual, run.world
    manual.samples = samples
    if world.size > 1:
        manual.share = samples * world.size / (world.sum([samples], "batch sizes")[0] or 1)
    try:
        with run.numerics.context(cache=False):
            output = run.strategy._run_step(run.training_step, batch, index)
    except BaseException:
        manual.untoggle()
        raise
    record(run, None, samples, samples)
    return output if isinstance(output, torch.Tensor | Mapping) else None


class Manual:
    """What the module's manual-mode methods do.

    Under fp16, gradients carry the loss scale only inside `backward` and `step`. The step may then read, clip, keep
    and share them among optimizers in any order, whenever the scale changes.
    """

    def __init__(self, run: Run) -> None:
        settings = run.settings
        for name, default, fix in (
            ("accumulate_grad_batches", 1, "step the optimizer every so many batches yourself"),
            ("gradient_clip_val", None, "call self.clip_gradients"),
            ("on_non_finite", "raise", "check the loss yourself"),
        ):
            if (getattr(settings, name) or default) != default:
                raise ConfigurationError(f"{name} has no effect in manual optimization. Leave it out and {fix}.")
        for optimizer in run.optimizers:
            if run.numerics.scaler is not None and needs_closure(optimizer):
                raise ConfigurationError(
                    f'{type(optimizer).__name__} calls its closure many times, so precision="16-mixed" cannot '
                    'skip an overflow. Use "bf16-mixed" or "32-true".'
                )
        self._run = run
        self.handles = [OptimizerHandle(self, unit) for unit in run.units.values()]
        self.samples = 0
        self.share = 1.0
        """This rank's batch against the ranks' average, so that a ragged last batch is weighted rightly."""
        self._frozen: list[torch.Tensor] = []
        self._waiting: set[str] = set()
        """The optimizers that have not stepped since the last backward pass, and so may be accumulating."""
        self._has_averaged = False

    def backward(
        self,
        loss: torch.Tensor,
        gradient: torch.Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """Takes the arguments of `Tensor.backward`."""
        run, scaler = self._run, self._run.numerics.scaler
        loss = _one_number(loss if gradient is None else (loss * gradient.detach()).sum())
        if self.samples:
            run.train_meters.add_loss(loss, self.samples, run.progress.step + 1)
        if self.share != 1:
            loss = loss * self.share
        if scaler is not None:
            loss = scaler.scale(loss)
        given = {"retain_graph": retain_graph, "create_graph": create_graph or None, "inputs": inputs}
        call(run.hooks.on_before_backward, loss)
        run.recovery.state, self._waiting, self._has_averaged = BROKEN, set(run.units), True
        with run.numerics.outside(), self._scaled():
            run.strategy.backward(loss, None, True, **{key: value for key, value in given.items() if value is not None})
        if device_for(run.world.device).replays_graphs(run.settings.compile):
            keep_gradients(self._parameters().values())
        call(run.hooks.on_after_backward)

    @contextmanager
    def _scaled(self) -> Iterator[None]:
        if self._run.numerics.scaler is None:
            yield
            return
        # The scale is a power of two, so nothing is rounded.
        scale, parameters = self._scale(), self._parameters().values()
        multiply_gradients(parameters, scale)
        try:
            yield
        finally:
            multiply_gradients(parameters, scale.reciprocal())

    def _scale(self) -> torch.Tensor:
        """On the device, where the host need not wait for it."""
        scaler: Any = self._run.numerics.scaler
        scale: torch.Tensor = scaler.scale(torch.ones((), dtype=torch.float32, device=self._run.world.device))
        return scale

    def _parameters(self) -> dict[str, torch.Tensor]:
        """The module's parameters and any others that are being optimized, each once."""
        found: dict[torch.Tensor, str] = {parameter: name for name, parameter in self._run.module.named_parameters()}
        for unit in self._run.units.values():
            for index, parameter in enumerate(unit.parameters()):
                found.setdefault(parameter, f"{unit.name}#{index}")
        return {name: parameter for parameter, name in found.items()}

    def step(self, unit: ManagedOptimizer, closure: Callable[[], Any] | None, options: dict[str, Any]) -> Any:
        run, scaler, loss = self._run, self._run.numerics.scaler, None
        if closure is not None and not callable(closure):
            raise ConfigurationError(
                f"step got a {type(closure).__name__} as its closure. Pass a function, or nothing."
            )
        # The scaler and the fused kernels must see the gradients before the optimizer does.
        if closure is not None and (scaler is not None or type(unit.optimizer) in (Adam, AdamW, SGD)):
            with torch.enable_grad():
                loss, closure = closure(), None
        run.recovery.state = BROKEN
        if closure is not None:
            options = options | {"closure": partial(self._run_closure, unit, closure)}
        else:
            self._before_update(unit)
        if scaler is not None and unit.gradients():
            unit.multiply_gradients(self._scale())
            unit.unscale()
        with run.numerics.outside():
            idle = scaler is not None and not unit.gradients()
            result = None if idle else run.strategy.step(unit.optimizer, partial(unit.step, **options))
        unit.skip()
        self._waiting.discard(unit.name)
        return result if loss is None else loss

    def _before_update(self, unit: ManagedOptimizer) -> None:
        run = self._run
        if run.world.size > 1 and not self._has_averaged and unit.gradients():
            self._has_averaged = True
            warn(
                "An optimizer steps on gradients that manual_backward did not make, so they are not averaged and the "
                "ranks drift apart. Call self.manual_backward(loss) instead of loss.backward()."
            )
        call(run.hooks.on_before_optimizer_step, unit.optimizer)

    def _run_closure(self, unit: ManagedOptimizer, closure: Callable[[], Any]) -> Any:
        run = self._run
        with run.numerics.context(cache=False):
            loss = closure()
        self._before_update(unit)
        if loss is None or run.world.size == 1:
            return loss
        # A line search steers by this value, so ranks that saw their own would take different steps.
        mine = torch.as_tensor(loss).detach()
        return mine.new_tensor(run.world.sum([float(mine) * self.share], "closure's loss")[0] / run.world.size)

    def clip(self, optimizer: Any, limit: float | None, algorithm: str | None) -> None:
        unit = self._unit_of(optimizer)
        check_choice("gradient_clip_algorithm", algorithm or "norm", ("norm", "value"))
        if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
            raise ConfigurationError(f"gradient_clip_val={limit!r}, but it must be a number, 0 or more.")
        if not limit:
            return
        if algorithm == "value" and self._run.numerics.scaler is not None:
            # Clamping would hide an overflow from the scaler, but it lets NaN through.
            for gradient in unit.gradients():
                local(gradient).nan_to_num_(torch.nan, torch.nan, torch.nan)
        # These gradients carry no scale, so they go through a ManagedOptimizer that has no scaler.
        ManagedOptimizer(unit.name, unit.optimizer, None, False).clip(limit, algorithm)

    def toggle(self, optimizer: Any) -> None:
        self.untoggle()
        own = set(self._unit_of(optimizer).parameters())
        others = (parameter for unit in self._run.units.values() for parameter in unit.parameters())
        self._frozen = [parameter for parameter in others if parameter.requires_grad and parameter not in own]
        for parameter in self._frozen:
            parameter.requires_grad = False

    def untoggle(self) -> None:
        while self._frozen:
            self._frozen.pop().requires_grad = True

    @contextmanager
    def toggled(self, optimizer: Any) -> Iterator[None]:
        self.toggle(optimizer)
        try:
            yield
        finally:
            self.untoggle()

    def _unit_of(self, optimizer: Any) -> ManagedOptimizer:
        for handle in self.handles:
            if optimizer is handle or optimizer is handle.optimizer:
                return handle._unit
        raise ConfigurationError(f"{type(optimizer).__name__} is not one of self.optimizers().")

    def state_dict(self) -> dict[str, Any]:
        """What a step leaves for the next: gradients that no update has used yet, and a toggle."""
        waiting = {parameter for name in self._waiting for parameter in self._run.units[name].parameters()}
        parameters, frozen = self._parameters(), set(self._frozen)
        return {
            "gradients": {n: p.grad.detach() for n, p in parameters.items() if p in waiting and p.grad is not None},
            "waiting": sorted(self._waiting),
            "frozen": [name for name, parameter in parameters.items() if parameter in frozen],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state:
            return
        parameters = self._parameters()
        for name, parameter in parameters.items():
            gradient = state["gradients"].get(name)
            parameter.grad = None if gradient is None else _like(parameter, gradient)
        self._waiting, self._has_averaged = set(state["waiting"]), bool(state["gradients"])
        self._frozen = [parameters[name] for name in state["frozen"]]


def _like(parameter: Any, gradient: torch.Tensor) -> torch.Tensor:
    """A checkpoint's gradient, placed and sharded as its parameter is."""
    return split_like(gradient, parameter).to(parameter.device, parameter.dtype, copy=True)


def _one_number(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor):
        raise ConfigurationError(f"manual_backward got a {type(loss).__name__}. Pass the loss tensor.")
    return one_number(loss)
