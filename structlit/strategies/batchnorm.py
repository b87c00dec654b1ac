"""BatchNorm over the batches of all ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from structlit.distributed import World
from structlit.errors import ConfigurationError

_PLAIN = (_BatchNorm.forward, nn.SyncBatchNorm.forward)


class SyncedBatchNorm:
    """Syncs a module's BatchNorm layers for the length of a call, without replacing them.

    torch's SyncBatchNorm has no CPU kernel, and cannot leave out the batch of a rank that runs on a stand-in.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self.standing_in = False

    @contextmanager
    def applied(self, module: nn.Module) -> Iterator[None]:
        layers = [part for part in module.modules() if isinstance(part, _BatchNorm)]
        for layer in layers:
            if type(layer).forward not in _PLAIN:
                raise ConfigurationError(
                    f"sync_batchnorm=True, but {type(layer).__name__} has a forward of its own, which syncing would "
                    "skip. Build it from a plain BatchNorm layer, or leave sync_batchnorm off."
                )
        for layer in layers:
            vars(layer)["forward"] = _Forward(self, layer)
        try:
            yield
        finally:
            for layer in layers:
                vars(layer).pop("forward", None)

    def normalise(self, layer: Any, x: torch.Tensor) -> torch.Tensor:
        axes, shape = [0, *range(2, x.ndim)], [1, -1, *[1] * (x.ndim - 2)]
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        share = 0.0 if self.standing_in else 1.0
        count = wide.new_full((1,), share * x.numel() / x.shape[1])
        sums = self._world.sum_tensor(torch.cat([wide.sum(axes) * share, count]), "BatchNorm sync")
        total = sums[-1].detach().clamp(min=1)
        mean = sums[:-1] / total
        # Two passes, because the mean of squares loses the variance when the mean is large.
        centred = wide - mean.view(shape)
        variance = self._world.sum_tensor(centred.square().sum(axes) * share, "BatchNorm sync") / total
        if layer.track_running_stats:
            with torch.no_grad():
                layer.num_batches_tracked += 1
                momentum = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
                layer.running_mean += momentum * (mean - layer.running_mean)
                layer.running_var += momentum * (variance * total / (total - 1).clamp(min=1) - layer.running_var)
        y = centred * torch.rsqrt(variance + layer.eps).view(shape)
        if layer.weight is not None:
            y = y * layer.weight.view(shape)
        return (y if layer.bias is None else y + layer.bias.view(shape)).to(x.dtype)


class _Forward:
    def __init__(self, owner: SyncedBatchNorm | None, layer: Any) -> None:
        self._owner, self._layer = owner, layer

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self._owner is not None and self._layer.training:
            return self._owner.normalise(self._layer, x)
        return type(self._layer).forward(self._layer, x)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the module, such as a moving average, gets ordinary layers.
        return _Forward, (None, self._layer)
