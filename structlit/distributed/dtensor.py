"""Tensors that are split over the ranks by rows. A plain tensor passes through unchanged."""

import sys
from typing import Any

import torch

from structlit.errors import CheckpointError


def local(tensor: Any) -> torch.Tensor:
    """This rank's shard of a distributed tensor, or a plain tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_distributed(value: object) -> bool:
    library = sys.modules.get("torch.distributed.tensor")
    return library is not None and isinstance(value, library.DTensor)


def rows_of(tensor: Any) -> tuple[int, int]:
    """The range of a distributed tensor's rows that this rank holds."""
    split = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if not split:
        return 0, len(tensor)
    if len(split) > 1 or not tensor.placements[split[0]].is_shard(0):
        raise CheckpointError(f"A tensor is placed as {tensor.placements}, but checkpoints store only splits by row.")
    mesh = tensor.device_mesh
    each = -(-len(tensor) // mesh.size(split[0]))
    start = min(each * mesh.get_local_rank(split[0]), len(tensor))
    return start, min(start + each, len(tensor))


def whole(tensor: Any) -> torch.Tensor:
    """All rows of a tensor that may be distributed. Every rank must call it."""
    if not is_distributed(tensor):
        return tensor
    gathered = tensor.detach().full_tensor()
    return gathered.wait() if hasattr(gathered, "wait") else gathered


def split_like(tensor: torch.Tensor, like: Any) -> torch.Tensor:
    """This rank's rows of a whole tensor, if `like` is distributed."""
    if not is_distributed(like) or is_distributed(tensor):
        return tensor
    return from_rows(tensor[slice(*rows_of(like))].clone(), like)


def from_rows(rows: torch.Tensor, like: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        rows.to(like.device), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
