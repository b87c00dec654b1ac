"""Switching an optimizer to its fused kernel, where the user left the choice open and it is safe."""

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from structlit.devices import device_for
from structlit.optim.torch_private import mark_skips_on_device


def fuse(optimizer: Optimizer) -> bool:
    """Returns whether it did. Subclasses are left alone: their `step` may not know the kernel."""
    if type(optimizer) not in (Adam, AdamW, SGD) or optimizer.state:
        return False
    for group in optimizer.param_groups:
        chosen = group.get("fused") is not None or group.get("foreach") is not None
        special = group.get("differentiable") or group.get("capturable") or group.get("dampening")
        tensors = any(isinstance(value, torch.Tensor) for value in (group["lr"], *group.get("betas", ())))
        if chosen or special or tensors or not all(_suits_kernel(optimizer, p) for p in group["params"]):
            return False
    set_fused(optimizer, True)
    return True


def set_fused(optimizer: Optimizer, fused: bool) -> None:
    # The defaults too, for groups that are added later.
    for group in (optimizer.defaults, *optimizer.param_groups):
        group["fused"] = fused or None
    mark_skips_on_device(optimizer, fused)


def _suits_kernel(optimizer: Optimizer, parameter: torch.Tensor) -> bool:
    # torch has no fused SGD for sharded weights. Any other subclass, a lazy one too, is unknown ground.
    if type(parameter).__name__ not in ("Parameter", "Tensor", *["DTensor"] * (type(optimizer) is not SGD)):
        return False
    dense = parameter.layout == torch.strided and (
        parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    )
    return dense and device_for(parameter.device).fuses(parameter.dtype)


def start_momentum(optimizer: Optimizer) -> None:
    """Fused SGD needs all momentum buffers or none, and leaves them uninitialised when the scaler skips step one.

    Without dampening, zeros give the same first step as no buffer.
    """
    for group in optimizer.param_groups:
        if group["momentum"]:
            for parameter in group["params"]:
                if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
