"""Nested batches: finding their tensors, and changing those while every container keeps its type."""

import copy
import dataclasses
import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence


class Movable(Protocol):
    """A tensor, or another object that can move itself to a device."""

    def to(self, device: torch.device | str, /) -> object: ...


def map_tensors(value: Any, change: Callable[[Movable], object]) -> object:
    """Apply `change` to each tensor, and to each other object that has a `to` method. `value` is left as it was."""
    if isinstance(value, torch.Tensor):
        return change(value)
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([map_tensors(item, change) for item in value])
    if kind is dict:
        return {key: map_tensors(item, change) for key, item in value.items()}
    if value is None or isinstance(value, str | bytes | int | float | type):
        return value
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        return _map_fields(value, change)
    if callable(getattr(value, "to", None)):
        return change(value)
    if isinstance(value, tuple):
        items = [map_tensors(item, change) for item in value]
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    if isinstance(value, MutableMapping | list | deque):
        result = copy.copy(value)
        if not isinstance(value, dict | list | deque):
            _unshare(result)
        for key in list(value) if isinstance(value, Mapping) else range(len(value)):
            result[key] = map_tensors(value[key], change)
        return result
    if isinstance(value, Mapping):
        return kind({key: map_tensors(item, change) for key, item in value.items()})
    return value


def _map_fields(value: Any, change: Callable[[Movable], object]) -> object:
    result = copy.copy(value)
    names = vars(value) if isinstance(value, SimpleNamespace) else [f.name for f in dataclasses.fields(value)]
    for name in names:
        if hasattr(value, name):
            object.__setattr__(result, name, map_tensors(getattr(value, name), change))
    if isinstance(value, dict):
        for key, item in dict.items(value):
            type(value).__setitem__(result, key, getattr(result, key) if key in names else map_tensors(item, change))
    return result


def _unshare(mapping: object) -> None:
    """A shallow copy of a mapping class still writes into the original's inner dict."""
    for name, inner in list(getattr(mapping, "__dict__", {}).items()):
        if isinstance(inner, dict):
            vars(mapping)[name] = copy.copy(inner)


def leaves(value: object) -> Iterator[object]:
    """The arrays, plain values and lists of plain values in a batch, in order."""
    if isinstance(value, PackedSequence):
        yield value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name, None))
    elif isinstance(value, Mapping | SimpleNamespace):
        for item in (value if isinstance(value, Mapping) else vars(value)).values():
            yield from leaves(item)
    elif isinstance(value, list | tuple) and not all(isinstance(item, str | int | float) for item in value):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def sample_count(batch: object) -> int:
    """The length of the first thing in the batch that has one, or else 1."""
    first = batch[0] if (type(batch) is list or type(batch) is tuple) and batch else batch
    if type(first) is torch.Tensor and first.ndim:
        return first.shape[0]
    for leaf in leaves(batch):
        if isinstance(leaf, PackedSequence):
            return int(leaf.batch_sizes[0])
        if isinstance(leaf, list | tuple) or (isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim):
            return len(leaf)
    return 1


def fingerprint(batch: object) -> str | None:
    """A digest that is equal for equal batches in any process; None if the batch holds nothing comparable."""
    digest, seen = hashlib.sha256(), False
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            data = leaf.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            digest.update(data.view(torch.uint8).numpy().tobytes() if data.numel() else b"")
        elif isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float | list | tuple):
            digest.update(repr(leaf).encode())
        else:
            continue
        seen = True
    return digest.hexdigest() if seen else None
