"""Moving a batch to the device."""

from functools import cache, partial
from typing import Any

import torch

from structlit.tree import map_tensors


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch on `device`, with every container's type intact."""
    if device.type != "cuda":
        # A non-blocking copy to MPS can be read before it has landed.
        return map_tensors(batch, lambda item: item.to(device))
    # The host runs ahead of the GPU, so on a stream of its own this copy overlaps the previous step's kernels.
    compute, copies = torch.cuda.current_stream(device), _copy_stream(device)
    batch = map_tensors(batch, partial(_to_cuda, device, compute, copies))
    compute.wait_stream(copies)
    return batch


def cast(batch: Any, dtype: torch.dtype) -> Any:
    """The batch with its floating-point tensors as `dtype`."""
    return map_tensors(batch, lambda t: t.to(dtype) if isinstance(t, torch.Tensor) and t.is_floating_point() else t)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _to_cuda(device: torch.device, compute: torch.cuda.Stream, copies: torch.cuda.Stream, item: Any) -> Any:
    if not isinstance(item, torch.Tensor) or not item.is_cpu or item.layout != torch.strided or item.requires_grad:
        return item.to(device)
    # pin_memory cannot write into a tensor whose elements overlap, such as an expanded one.
    pinned = item if item.is_pinned() else (item.contiguous() if 0 in item.stride() else item).pin_memory()
    with torch.cuda.stream(copies):
        moved = pinned.to(device, non_blocking=True)
    moved.record_stream(compute)
    return moved
