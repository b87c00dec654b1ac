"""Tensors that are split over the ranks by rows. A plain tensor passes through unchanged."""

import sys
from typing import TYPE_CHECKING, TypeGuard

import torch

from structlit.errors import CheckpointError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a distributed tensor, or a plain tensor itself."""
    if not is_distributed(tensor):
        return tensor
    try:
        # Private, but every step asks it of every gradient, and the public way takes many times as long.
        return tensor._local_tensor
    except AttributeError:
        with torch.no_grad():
            return tensor.to_local()


def is_distributed(value: object) -> TypeGuard["DTensor"]:
    # Importing the library is slow, and until someone has, there is no such tensor.
    library = sys.modules.get("torch.distributed.tensor")
    return library is not None and isinstance(value, library.DTensor)


def rows_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The range of a distributed tensor's rows that this rank holds."""
    assert is_distributed(tensor)
    split = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if not split:
        return 0, len(tensor)
    if len(split) > 1 or not tensor.placements[split[0]].is_shard(0):
        raise CheckpointError(f"A tensor is placed as {tensor.placements}, but checkpoints store only splits by row.")
    mesh = tensor.device_mesh
    each = -(-len(tensor) // mesh.size(split[0]))
    start = min(each * mesh.get_local_rank(split[0]), len(tensor))
    return start, min(start + each, len(tensor))


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All rows of a tensor that may be distributed. Every rank must call it."""
    if not is_distributed(tensor):
        return tensor
    detached = tensor.detach()
    assert is_distributed(detached)
    gathered = detached.full_tensor()
    return gathered.wait() if hasattr(gathered, "wait") else gathered


def split_like(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """This rank's rows of a whole tensor, if `like` is distributed."""
    if not is_distributed(like) or is_distributed(tensor):
        return tensor
    return from_rows(tensor[slice(*rows_of(like))].clone(), like)


def from_rows(rows: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The tensor that is distributed as `like` is, and of which this rank holds `rows`."""
    assert is_distributed(like)
    return like.from_local(
        rows.to(like.device), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
