"""Data parallelism: every rank holds the whole module, and gradients are averaged."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from structlit.checks import check_choice
from structlit.errors import ConfigurationError
from structlit.optim.unit import parameters_of
from structlit.strategies.base import Strategy, trainable
from structlit.strategies.reducer import Reducer


@dataclass(kw_only=True, eq=False)
class DDPStrategy(Strategy):
    """Averages gradients with torch's DistributedDataParallel, while the backward pass runs."""

    find_unused_parameters: bool | None = None
    """Allow steps that leave parameters out. By default, on only for manual optimization or several data sets."""
    bucket_cap_mb: float | None = None
    static_graph: bool = False
    """Promise that every step uses the same parameters. They are found once, in the first."""
    gradient_compression: str | None = None
    """`"fp16"` or `"bf16"`: the format that gradients travel in."""

    def __post_init__(self) -> None:
        if self.gradient_compression is not None:
            check_choice("gradient_compression", self.gradient_compression, ("fp16", "bf16"))
        if self.bucket_cap_mb is not None and not (type(self.bucket_cap_mb) in (int, float) and self.bucket_cap_mb > 0):
            raise ConfigurationError(f"bucket_cap_mb={self.bucket_cap_mb!r}, but it must be a positive number.")
        if self.static_graph and self.find_unused_parameters:
            raise ConfigurationError("static_graph=True finds unused parameters itself. Drop find_unused_parameters.")

    def setup(self, module: nn.Module, device: torch.device) -> None:
        super().setup(module, device)
        self._cargo: list[float] = []
        self._reducers: dict[Optimizer | None, Reducer] = {}

    def _setup_training(self, optimizers: list[Optimizer], *, may_leave_unused: bool) -> None:
        self._optimizers = optimizers
        if self.find_unused_parameters is None:
            self.find_unused_parameters = may_leave_unused and not self.static_graph

    def _start_epoch(self) -> None:
        super()._start_epoch()
        for key, reducer in list(self._reducers.items()):
            if list(map(id, reducer.candidates)) != list(map(id, self._candidates(key))):
                self._reducers.pop(key).close()

    def _candidates(self, optimizer: Optimizer | None) -> list[torch.Tensor]:
        """The parameters that a reducer answers for, frozen ones too."""
        found: list[torch.Tensor] = list(self._module.parameters()) if optimizer is None else []
        for each in self._optimizers if optimizer is None else [optimizer]:
            found += parameters_of(each)
        return list({id(parameter): parameter for parameter in found}.values())

    def backward(self, loss: torch.Tensor | None, optimizer: Optimizer | None, sync: bool, **options: Any) -> None:
        if self._world.size == 1:
            return super().backward(loss, optimizer, sync, **options)
        if optimizer in self._reducers and self._reducers[optimizer].outdated():
            self._reducers.pop(optimizer).close()
        if optimizer not in self._reducers:
            candidates, uses = self._candidates(optimizer), None
            if self.static_graph:
                local = partial(super().backward, loss, optimizer, sync=False, **options)
                uses, loss = self._count_uses(candidates, local), None
                if not any(uses):
                    return None
            with self._world.collective("DDP set-up"):
                self._reducers[optimizer] = Reducer(self, candidates, uses)
        reducer = self._reducers[optimizer]
        if options.get("inputs") is not None:
            # DDP would wait for the parameters that are in the graph but not among the inputs.
            super().backward(loss, optimizer, sync=False, **options)
            loss = None
        options.pop("inputs", None)
        if loss is None and not sync:
            return None
        inputs = None if optimizer is None else trainable(optimizer)
        if not sync:
            return reducer.backward(loss, inputs, sync=False, **options)
        pulse = self._world.pulse
        pulse.begin_collective("gradient sync")
        cargo, self._cargo, self._synced = self._cargo, [], reducer
        reducer.backward(loss, inputs, sync=True, cargo=cargo, **options)
        pulse.waiting = False
        if not self.find_unused_parameters and not reducer.finished():
            raise ConfigurationError(self._name_unused(reducer))
        return None

    def _carries_sums(self) -> bool:
        """Whether the step's small sum can ride in a gradient bucket, which spares the CPU a collective.

        On a GPU, reading it back would make the host wait.
        """
        plain = not (self.find_unused_parameters or self.static_graph or self.gradient_compression)
        return plain and self._world.device.type == "cpu" and type(self).backward is DDPStrategy.backward

    def _start_sum(self, values: list[float], what: str) -> Callable[[], list[float]]:
        if not self._carries_sums():
            return super()._start_sum(values, what)
        self._cargo = values
        return lambda: self._synced.unload(len(values), self._world.size)

    def _count_uses(self, among: list[torch.Tensor], backward: Callable[[], None]) -> list[int]:
        """Run this backward pass without DDP, and count the gradients that each parameter gets.

        DDP would take each rank's first pass for the graph, and a rank without a batch has none.
        """
        counts: Counter[int] = Counter()
        hooks = [
            p.register_post_accumulate_grad_hook(lambda p: counts.update([id(p)])) for p in among if p.requires_grad
        ]
        backward()
        for hook in hooks:
            hook.remove()
        return [int(count) for count in self._world.max([counts[id(p)] for p in among], "static graph")]

    def _name_unused(self, reducer: Reducer) -> str:
        names = [name for name, p in self._module.named_parameters() if p.requires_grad and p.grad is None]
        mine = {id(p) for p in reducer.parameters}
        names = [name for name in names if id(self._module.get_parameter(name)) in mine]
        return (
            f"The loss does not use {', '.join(names[:5]) or 'some parameters'}, so DDP cannot finish averaging. "
            f"Freeze them, or use strategy={type(self).__name__}(find_unused_parameters=True)."
        )

    def teardown(self) -> None:
        for reducer in getattr(self, "_reducers", {}).values():
            reducer.close()
        self._reducers = {}
