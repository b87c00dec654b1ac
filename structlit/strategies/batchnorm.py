"""BatchNorm over the batches of all ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import ProcessGroup

from structlit.distributed import World
from structlit.errors import ConfigurationError
from structlit.utils.torch_private import is_batch_norm

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm

_PLAIN = {kind.forward for kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)}


class SyncedBatchNorm:
    """Syncs a module's BatchNorm layers for the length of a call, without replacing them.

    torch's SyncBatchNorm has no CPU kernel, waits for the device in each layer, and cannot leave out the batch of a
    rank that runs on a stand-in. So it is given this forward too.
    """

    def __init__(self, world: World, module: nn.Module, every_layer: bool) -> None:
        """Without `every_layer`, it takes only the `nn.SyncBatchNorm` layers, each over its own process group."""
        self._world, self._every_layer = world, every_layer
        norms = [part for part in module.modules() if is_batch_norm(part)]
        self.layers = [layer for layer in norms if every_layer or isinstance(layer, nn.SyncBatchNorm)]
        self.standing_in = False
        for layer in self.layers if every_layer else ():
            if type(layer).forward not in _PLAIN:
                raise ConfigurationError(
                    f"sync_batchnorm=True, but {type(layer).__name__} has a forward of its own, which syncing would "
                    "skip. Build it from a plain BatchNorm layer, or leave sync_batchnorm off."
                )

    @contextmanager
    def applied(self) -> Iterator[None]:
        for layer in self.layers:
            vars(layer)["forward"] = _Forward(self, layer)
        try:
            yield
        finally:
            for layer in self.layers:
                vars(layer).pop("forward", None)

    def forward(self, layer: "_BatchNorm", x: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        if (own := type(layer).forward) in _PLAIN:
            return self._normalise(layer, x)
        # A subclass of SyncBatchNorm syncs by itself. An empty batch joins its collectives, and adds nothing to them.
        y = own(layer, x[:0] if self.standing_in else x, *args, **kwargs)
        return x + y.sum() if self.standing_in else y

    def _normalise(self, layer: "_BatchNorm", x: torch.Tensor) -> torch.Tensor:
        group = None if self._every_layer else layer.process_group
        count = 0 if self.standing_in else x.numel() // x.shape[1]
        y, mean, variance, total = _Normalise.apply(x, layer.weight, layer.bias, layer.eps, count, self._world, group)
        if layer.track_running_stats:
            assert (
                layer.num_batches_tracked is not None
                and layer.running_mean is not None
                and layer.running_var is not None
            )
            with torch.no_grad():
                layer.num_batches_tracked += 1
                momentum = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
                layer.running_mean += momentum * (mean - layer.running_mean)
                layer.running_var += momentum * (variance * total / (total - 1).clamp(min=1) - layer.running_var)
        return y


class _Normalise(torch.autograd.Function):
    """One collective each way. Of the batch's size it keeps only the input, in that one's own number format."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        eps: float,
        count: int,
        world: World,
        group: ProcessGroup | None,
    ) -> tuple[torch.Tensor, ...]:
        """`count` is how many values of each channel this rank adds to the statistics."""
        wide, channels = torch.promote_types(x.dtype, torch.float32), x.shape[1]
        mine = x.new_zeros(2 * channels + 1, dtype=wide)
        if count:
            variance, mean = torch.var_mean(x.to(wide), _axes(x), correction=0)
            mine = torch.cat([mean, variance, mean.new_full((1,), count)])
        means, variances, counts = world.stack_tensor(mine, "BatchNorm sync", group).split(channels, dim=1)
        total = counts.sum().clamp(min=1)
        mean = (means * (counts / total)).sum(0)
        # Not from sums of squares, which lose the variance when the mean is large.
        variance = ((variances + (means - mean).square()) * (counts / total)).sum(0)
        ctx.save_for_backward(x, weight, mean, variance, total)
        ctx.eps, ctx.count, ctx.world, ctx.group = eps, count, world, group
        ctx.mark_non_differentiable(total)
        weight, bias = (None if each is None else each.to(wide) for each in (weight, bias))
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps), mean, variance, total

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """In differentiable steps, and with the statistics as outputs, so that a gradient penalty works."""
        x, weight, mean, variance, total = ctx.saved_tensors
        for_y, for_mean, for_variance, _ = gradients
        shape, (wants_x, wants_weight, wants_bias) = [-1, *[1] * (x.ndim - 2)], ctx.needs_input_grad[:3]
        for_y, centred = for_y.to(mean.dtype), x - mean.view(shape)
        inverse_std = torch.rsqrt(variance + ctx.eps)
        for_bias, for_weight = for_y.sum(_axes(x)), (for_y * centred).sum(_axes(x)) * inverse_std
        for_x = None
        if wants_x:
            scale = inverse_std if weight is None else inverse_std * weight
            mine = torch.stack([for_mean - for_bias * scale, 2 * for_variance - for_weight * scale * inverse_std])
            offset, slope = ctx.world.sum_tensor(mine, "BatchNorm sync", ctx.group) * (bool(ctx.count) / total)
            for_x = offset.view(shape).addcmul(for_y, scale.view(shape)).addcmul(centred, slope.view(shape))
        return for_x, for_weight if wants_weight else None, for_bias if wants_bias else None, None, None, None, None


def _axes(x: torch.Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


class _Forward:
    def __init__(self, owner: SyncedBatchNorm | None, layer: "_BatchNorm") -> None:
        self._owner, self._layer = owner, layer

    def __call__(self, input: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        if self._owner is not None and self._layer.training:
            return self._owner.forward(self._layer, input, *args, **kwargs)
        return type(self._layer).forward(self._layer, input, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        # A copy of the module, such as a moving average, gets ordinary layers.
        return _Forward, (None, self._layer)
