"""Data parallelism: every rank holds the whole module, and gradients are averaged."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from structlit.errors import ConfigurationError
from structlit.settings import check_choice
from structlit.strategies.base import Strategy, trainable, zero_loss


@dataclass(kw_only=True, eq=False)
class DDPStrategy(Strategy):
    """Averages gradients with torch's DistributedDataParallel, while the backward pass runs."""

    find_unused_parameters: bool | None = None
    """Allow steps that leave parameters out. By default, on only for manual optimization or several data sets."""
    bucket_cap_mb: float | None = None
    static_graph: bool = False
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
        self._reducers: dict[Optimizer | None, _Reducer] = {}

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
            found += [parameter for group in each.param_groups for parameter in group["params"]]
        return list({id(parameter): parameter for parameter in found}.values())

    def _reducer(self, optimizer: Optimizer | None) -> "_Reducer":
        if optimizer in self._reducers and self._reducers[optimizer].outdated():
            self._reducers.pop(optimizer).close()
        if optimizer not in self._reducers:
            with self._world.collective("DDP set-up"):
                self._reducers[optimizer] = _Reducer(self, self._candidates(optimizer))
        return self._reducers[optimizer]

    def backward(self, loss: torch.Tensor | None, optimizer: Optimizer | None, sync: bool) -> None:
        if self._world.size == 1:
            return super().backward(loss, optimizer, sync)
        # torch's static graph cannot start without a sync, and averaging an average changes nothing.
        sync = sync or self.static_graph
        reducer = self._reducer(optimizer)
        if loss is None and not sync:
            return None
        inputs = None if optimizer is None else trainable(optimizer)
        if not sync:
            return reducer.backward(loss, inputs, sync=False)
        pulse = self._world.pulse
        pulse.collectives += 1
        pulse.last_collective, pulse.waiting = "gradient sync", True
        reducer.backward(loss, inputs, sync=True)
        pulse.waiting = False
        if not self.find_unused_parameters and not self.static_graph and not reducer.finished():
            raise ConfigurationError(self._name_unused(reducer))
        return None

    def _name_unused(self, reducer: "_Reducer") -> str:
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


class _Holder(nn.Module):
    def __init__(self, parameters: list[torch.Tensor]) -> None:
        super().__init__()
        self._parameters.update({str(index): parameter for index, parameter in enumerate(parameters)})  # type: ignore[misc]

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        return loss


class _Reducer:
    """A DDP wrapper around parameters alone, which a finished loss is passed through.

    DDP needs only to see the loss before the backward pass. So the user's module is never wrapped, and a step
    that yields several losses can use the reducer of whichever optimizer it names.
    """

    def __init__(self, strategy: DDPStrategy, candidates: list[torch.Tensor]) -> None:
        self.candidates = candidates
        self._trainable = [parameter.requires_grad for parameter in candidates]
        parameters = [parameter for parameter in candidates if parameter.requires_grad]
        if not parameters:
            raise ConfigurationError("Every parameter is frozen, so there is nothing to train. Unfreeze some.")
        self.parameters = parameters
        self._finds_unused = bool(strategy.find_unused_parameters)
        # DDP notices a backward pass only through a gradient. A rank that merely joins in gives one to this
        # parameter, because one for a real parameter would mark it as used.
        self._anchor = [nn.Parameter(parameters[0].new_zeros(1))] if self._finds_unused else []
        holder = _Holder([*parameters, *self._anchor])
        # DDP looks for sparse gradients by looking for these layers.
        for index, part in enumerate(strategy._module.modules()):
            if getattr(part, "sparse", False) and any(part.weight is p for p in parameters):
                holder._parameters = {k: p for k, p in holder._parameters.items() if p is not part.weight}
                holder.add_module(f"sparse{index}", part)
        self._sparse: list[Any] = [part.weight for part in holder.children()]
        known = inspect.signature(DistributedDataParallel.__init__).parameters
        no_buffers: dict[str, Any] = {
            "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False
        }
        self._ddp = DistributedDataParallel(
            holder,
            init_sync=False,
            find_unused_parameters=self._finds_unused,
            bucket_cap_mb=strategy.bucket_cap_mb,
            static_graph=strategy.static_graph,
            **no_buffers,
        )
        if strategy.gradient_compression is not None:
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            self._ddp.register_comm_hook(None, getattr(default_hooks, f"{strategy.gradient_compression}_compress_hook"))
        if not self._finds_unused and not strategy.static_graph:
            self._settle_buckets()

    def outdated(self) -> bool:
        """Whether parameters have been frozen or unfrozen in a way that this wrapper cannot follow."""
        now = [parameter.requires_grad for parameter in self.candidates]
        if now == self._trainable:
            return False
        return not self._finds_unused or any(new and not old for new, old in zip(now, self._trainable, strict=True))

    def _settle_buckets(self) -> None:
        """DDP lays out its buckets anew after the first backward pass, and the layout decides the order of the sums.

        With that pass spent on nothing, a resumed run's first step rounds as the uninterrupted run's did.
        """
        gradients = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        with torch.enable_grad():
            self.backward(None, None, sync=True)
        self._ddp.reducer._rebuild_buckets()
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient

    def backward(self, loss: torch.Tensor | None, inputs: list[torch.Tensor] | None, sync: bool) -> None:
        if loss is None:
            loss = self._nothing()
        if sync or self._finds_unused:
            self._ddp.require_backward_grad_sync = sync
            loss = self._ddp(loss)
        assert loss is not None
        loss.backward(inputs=inputs and [*inputs, *self._anchor])

    def _nothing(self) -> torch.Tensor:
        """The loss of a rank that only joins in."""
        dense = [p for p in self.parameters if not any(p is weight for weight in self._sparse)]
        tensors: list[torch.Tensor] = [*(self._anchor or dense)]
        nowhere = torch.zeros(0, dtype=torch.long, device=self.parameters[0].device)
        return zero_loss(tensors + [nn.functional.embedding(nowhere, w, sparse=True) for w in self._sparse])

    def finished(self) -> bool:
        try:
            self._ddp.reducer._check_reducer_finalized()
        except RuntimeError:
            return False
        return True

    def close(self) -> None:
        self._ddp._remove_autograd_hooks()
