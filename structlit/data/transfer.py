"""Copying a batch: to the device, or out of memory that its source may use again."""

from functools import cache, partial
from typing import Any

import numpy as np
import torch

from structlit.tree import map_tensors

_in_flight: dict[torch.cuda.Stream, torch.cuda.Event] = {}
"""The end of each stream's newest copy from memory that came already pinned."""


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


def wait_for_copies() -> None:
    """Call it before a source makes its next batch, which it may write over the last one."""
    while _in_flight:
        _in_flight.popitem()[1].synchronize()


def copied(batch: Any) -> Any:
    """The batch with tensors, arrays and containers of its own."""
    kind = type(batch)
    if kind is int or kind is float or kind is str:
        return batch
    if kind is list or kind is tuple:
        return kind(map(copied, batch))
    if kind is dict:
        return {key: copied(item) for key, item in batch.items()}
    if isinstance(batch, np.ndarray):
        return batch.copy()
    return map_tensors(batch, lambda item: item.clone() if isinstance(item, torch.Tensor) else item)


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
    if pinned is item:
        _in_flight[copies] = copies.record_event()
    moved.record_stream(compute)
    return moved
