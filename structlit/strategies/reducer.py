"""torch's DistributedDataParallel, around parameters alone."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from structlit.errors import ConfigurationError

if TYPE_CHECKING:
    from structlit.strategies.ddp import DDPStrategy


CARGO = 16
"""How many numbers can travel with the gradients."""


class _Holder(nn.Module):
    def __init__(self, parameters: list[torch.Tensor]) -> None:
        super().__init__()
        self._parameters.update({str(index): parameter for index, parameter in enumerate(parameters)})  # type: ignore[misc]

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        return loss


class Reducer:
    """A DDP wrapper around parameters alone, which a finished loss is passed through.

    DDP needs only to see the loss before the backward pass. So the user's module is never wrapped, and a step
    that yields several losses can use the reducer of whichever optimizer it names.
    """

    def __init__(self, strategy: "DDPStrategy", candidates: list[torch.Tensor], uses: list[int] | None) -> None:
        """For a static graph, `uses` says how many gradients each candidate gets in one backward pass."""
        self.candidates = candidates
        self._trainable = [parameter.requires_grad for parameter in candidates]
        counted = [(p, n) for p, n in zip(candidates, uses or [1] * len(candidates), strict=True) if p.requires_grad]
        parameters = [parameter for parameter, count in counted if count]
        self._repeats = [parameter for parameter, count in counted for _ in range(count - 1)]
        self._guards = [p.register_post_accumulate_grad_hook(_refuse_late_use) for p, count in counted if not count]
        if not parameters:
            raise ConfigurationError("Every parameter is frozen, so there is nothing to train. Unfreeze some.")
        self.parameters = parameters
        self._finds_unused = bool(strategy.find_unused_parameters)
        # DDP notices a backward pass only through a gradient. A rank that merely joins in gives one to this
        # parameter, because one for a real parameter would mark it as used.
        self._anchor = [nn.Parameter(parameters[0].new_zeros(1))] if self._finds_unused else []
        if strategy._carries_sums():
            dtype = torch.promote_types(parameters[0].dtype, torch.float32)
            self._anchor = [nn.Parameter(torch.zeros(CARGO, dtype=dtype, device="cpu"))]
        holder = _Holder([*parameters, *self._anchor])
        # DDP looks for sparse gradients by looking for these layers.
        for index, part in enumerate(strategy._module.modules()):
            if getattr(part, "sparse", False) and any(part.weight is p for p in parameters):
                holder._parameters = {k: p for k, p in holder._parameters.items() if p is not part.weight}
                holder.add_module(f"sparse{index}", part)
        self._sparse: list[Any] = [part.weight for part in holder.children()]
        known = inspect.signature(DistributedDataParallel.__init__).parameters
        # The strategy syncs weights and buffers itself. What these options are called depends on torch's version.
        no_syncs: dict[str, Any] = {"init_sync": False} if "init_sync" in known else {}
        no_syncs["forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"] = False
        with ExitStack() as stack:
            # Without init_sync, DDP copies the weights over themselves, which must not spoil the loss's graph.
            for parameter in () if "init_sync" in known else parameters:
                stack.enter_context(torch.autograd._unsafe_preserve_version_counter(parameter))
            self._ddp = DistributedDataParallel(
                holder,
                find_unused_parameters=self._finds_unused,
                bucket_cap_mb=strategy.bucket_cap_mb,
                static_graph=strategy.static_graph,
                **no_syncs,
            )
        if strategy.gradient_compression is not None:
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            compress = getattr(default_hooks, f"{strategy.gradient_compression}_compress_hook")
            # DDP knows the bf16 hook by its name and refuses it on most backends, although they have the format.
            self._ddp.register_comm_hook(None, lambda group, bucket: compress(group, bucket))
        if not self._finds_unused:
            self._settle_buckets(passes=2 if strategy.static_graph else 1)

    def outdated(self) -> bool:
        """Whether parameters have been frozen or unfrozen in a way that this wrapper cannot follow."""
        now = [parameter.requires_grad for parameter in self.candidates]
        if now == self._trainable:
            return False
        return not self._finds_unused or any(new and not old for new, old in zip(now, self._trainable, strict=True))

    def _settle_buckets(self, passes: int) -> None:
        """DDP lays out its buckets anew after the first backward passes, and the layout decides the order of the sums.

        With those spent on nothing, a resumed run's first step rounds as the uninterrupted run's did.
        """
        gradients = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        with torch.enable_grad():
            for _ in range(passes):
                self.backward(None, None, sync=True)
        self._ddp.reducer._rebuild_buckets()
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient

    def backward(
        self,
        loss: torch.Tensor | None,
        inputs: list[torch.Tensor] | None,
        sync: bool,
        cargo: Sequence[float] = (),
        **options: Any,
    ) -> None:
        """`cargo` is averaged along with the gradients, as the anchor's."""
        if loss is None:
            loss = self._nothing()
        if sync or self._finds_unused:
            self._ddp.require_backward_grad_sync = sync
            loss = self._ddp(loss)
        assert loss is not None
        inputs = inputs and [*inputs, *self._anchor]
        if not (sync and self._anchor and not self._finds_unused):
            return loss.backward(inputs=inputs, **options)
        (anchor,) = self._anchor
        anchor.grad = None
        load = anchor.new_tensor([*cargo, *[0.0] * (CARGO - len(cargo))])
        return torch.autograd.backward([loss, anchor], [None, load], inputs=inputs, **options)

    def unload(self, count: int, ranks: int) -> list[float]:
        """The sums of the last cargo. Averaging has rounded them, so counts are made whole again."""
        assert self._anchor[0].grad is not None
        sums = [mean * ranks for mean in self._anchor[0].grad.tolist()[:count]]
        return [round(each) if abs(each - round(each)) <= 1e-6 * each else each for each in sums]

    def _nothing(self) -> torch.Tensor:
        """The loss of a rank that only joins in."""
        dense = [p for p in self.parameters if not any(p is weight for weight in self._sparse)]
        tensors: list[torch.Tensor] = [*(self._anchor if self._finds_unused else dense)]
        nowhere = torch.zeros(0, dtype=torch.long, device=self.parameters[0].device)
        loss = _zero_loss(tensors + [nn.functional.embedding(nowhere, w, sparse=True) for w in self._sparse])
        for parameter in self._repeats:
            # As in the step, only a backward pass of its own gives a parameter a second gradient.
            loss = checkpoint(lambda so_far, p=parameter: so_far + _zero_loss([p]), loss, use_reentrant=True)
        return loss

    def finished(self) -> bool:
        try:
            self._ddp.reducer._check_reducer_finalized()
        except RuntimeError:
            return False
        return True

    def close(self) -> None:
        self._ddp._remove_autograd_hooks()
        for guard in self._guards:
            guard.remove()


def _refuse_late_use(parameter: torch.Tensor) -> None:
    raise ConfigurationError(
        f"static_graph=True, but the loss now uses a parameter of shape {tuple(parameter.shape)} that the first step "
        "did not. Use find_unused_parameters=True instead."
    )


def _zero_loss(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A loss that gives each tensor a gradient of zeros, in reverse order, whatever values it holds."""
    return torch.stack([tensor.flatten()[:0].sum().float() for tensor in tensors]).sum()
