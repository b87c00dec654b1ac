"""Tensors that are split over ranks: each is stored as ranges of rows, which any other split can be cut from."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from structlit.checkpoint.plain import Path
from structlit.errors import CheckpointError

Piece = dict[str, Any]
"""`path` in the checkpoint, the whole tensor's `shape`, the first row's index as `start`, and the rows as `data`."""
Template = Callable[[Path, tuple[int, ...]], Any]
"""For a tensor in a checkpoint: a distributed tensor that it is to be split like, or None to get it whole."""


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


def as_piece(path: Path, tensor: Any, own: bool) -> Piece | None:
    """None for a tensor that all ranks share. `data` is None where another rank writes the same rows."""
    if not is_distributed(tensor):
        return {"path": path, "shape": tuple(tensor.shape), "start": 0, "data": tensor} if own else None
    if tensor.ndim == 0:
        return {"path": path, "shape": (), "start": 0, "data": tensor.full_tensor()}
    mesh = tensor.device_mesh
    repeat = any(p.is_replicate() and mesh.get_local_rank(axis) for axis, p in enumerate(tensor.placements))
    data = None if repeat else tensor.to_local()
    return {"path": path, "shape": tuple(tensor.shape), "start": rows_of(tensor)[0], "data": data}


class Assembly:
    """Collects, from pieces in any order, the rows that this rank wants."""

    def __init__(self, template: Template | None) -> None:
        self._template = template
        self._parts: dict[Path, tuple[torch.Tensor, Any]] = {}

    def add(self, piece: Piece) -> None:
        path, shape, start, data = piece["path"], piece["shape"], piece["start"], piece["data"]
        like = self._template(path, shape) if self._template and shape else None
        if like is None and tuple(data.shape) == shape:
            self._parts[path] = data, None
            return
        first, end = (0, shape[0]) if like is None else rows_of(like)
        if path not in self._parts:
            self._parts[path] = data.new_zeros((end - first, *shape[1:])), like
        low, high = max(first, start), min(end, start + len(data))
        if low < high:
            self._parts[path][0][low - first : high - first] = data[low - start : high - start]

    def split_whole(self, tree: Any, path: Path = ()) -> None:
        """Take in those whole tensors of a plain tree that this rank wants only rows of."""
        if self._template is None:
            return
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if isinstance(value, dict | list):
                self.split_whole(value, (*path, key))
            elif isinstance(value, torch.Tensor) and self._template((*path, key), tuple(value.shape)) is not None:
                self.add({"path": (*path, key), "shape": tuple(value.shape), "start": 0, "data": value})
                tree[key] = None

    def put_into(self, tree: dict[str, Any]) -> None:
        for path, (data, like) in self._parts.items():
            node: Any = tree
            for key in path[:-1]:
                node = node.setdefault(key, {}) if isinstance(node, dict) else node[key]
            if like is not None:
                from torch.distributed.tensor import DTensor

                data = DTensor.from_local(
                    data.to(like.device), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
                )
            node[path[-1]] = data
