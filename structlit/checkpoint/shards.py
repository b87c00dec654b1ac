"""A tensor that is split over ranks is stored as ranges of rows, which any other split can be cut from."""

from collections.abc import Callable
from typing import Any

import torch

from structlit.checkpoint.plain import Path
from structlit.distributed.dtensor import from_rows, is_distributed, rows_of, whole
from structlit.errors import CheckpointError

Piece = dict[str, Any]
"""`path` in the checkpoint, the whole tensor's `shape`, the first row's index as `start`, and the rows as `data`.

Or `path` and an `outline`: the entries that one rank alone has in a dict, with None in place of each tensor.
"""
Template = Callable[[Path, tuple[int, ...]], Any]
"""For a tensor in a checkpoint: a distributed tensor that it is to be split like, or None to get it whole."""


def outlines(tree: dict[Any, Any], is_own: Callable[[Path], bool], path: Path = ()) -> list[Piece]:
    """What surrounds the tensors that this rank alone holds, such as an optimizer's count of steps."""
    if is_own(path):
        return [{"path": path, "outline": tree}] if tree else []
    inner = [(key, value) for key, value in tree.items() if isinstance(value, dict)]
    return [piece for key, value in inner for piece in outlines(value, is_own, (*path, key))]


def as_piece(path: Path, tensor: Any, own: bool) -> Piece | None:
    """None for a tensor that all ranks share. `data` is None where another rank writes the same rows."""
    if not is_distributed(tensor):
        return {"path": path, "shape": tuple(tensor.shape), "start": 0, "data": tensor} if own else None
    if tensor.ndim == 0:
        return {"path": path, "shape": (), "start": 0, "data": whole(tensor)}
    mesh = tensor.device_mesh
    repeat = any(p.is_replicate() and mesh.get_local_rank(axis) for axis, p in enumerate(tensor.placements))
    data = None if repeat else tensor.to_local()
    return {"path": path, "shape": tuple(tensor.shape), "start": rows_of(tensor)[0], "data": data}


class Assembly:
    """Collects, from pieces in any order, the rows that this rank wants."""

    def __init__(self, template: Template | None) -> None:
        self._template = template
        self._parts: dict[Path, tuple[torch.Tensor, Any]] = {}
        self._lacking: dict[Path, int] = {}
        self._outlines: list[Piece] = []

    @property
    def complete(self) -> bool:
        """Whether every tensor seen so far has all the rows that are wanted of it."""
        return not any(self._lacking.values())

    def add(self, piece: Piece) -> None:
        if "outline" in piece:
            self._outlines.append(piece)
            return
        path, shape, start, data = piece["path"], piece["shape"], piece["start"], piece["data"]
        like = self._template(path, shape) if self._template and shape else None
        if like is None and tuple(data.shape) == shape:
            self._parts[path], self._lacking[path] = (data, None), 0
            return
        first, end = (0, shape[0]) if like is None else rows_of(like)
        if path not in self._parts:
            self._parts[path] = data.new_zeros((end - first, *shape[1:])), like
            self._lacking[path] = end - first
        low, high = max(first, start), min(end, start + len(data))
        if low < high and self._lacking[path]:
            self._lacking[path] -= high - low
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
        for path, rows in self._lacking.items():
            if rows:
                name = "".join(f"[{key!r}]" for key in path)
                raise CheckpointError(f"The checkpoint's shards lack {rows} rows of {name}. Use another checkpoint.")
        for piece in self._outlines:
            _node(tree, piece["path"]).update(piece["outline"])
        for path, (data, like) in self._parts.items():
            _put(tree, path, data if like is None else from_rows(data, like))


def _node(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree.setdefault(key, {}) if isinstance(tree, dict) else tree[key]
    return tree


def _put(tree: Any, path: Path, value: Any) -> None:
    node, key = _node(tree, path[:-1]), path[-1]
    if isinstance(node, tuple):
        _put(tree, path[:-1], (*node[:key], value, *node[key + 1 :]))
    else:
        node[key] = value
