"""Turning state into what `torch.load(weights_only=True)` accepts, and back, so that loading runs no code."""

import argparse
import datetime
import enum
import pathlib
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from structlit.errors import CheckpointError
from structlit.utils.types import StateDict

Path = tuple[str | int, ...]
"""The keys and indices that lead to a value in a checkpoint."""
OWN, OF_RANKS = "structlit", "structlit_ranks"
"""The Engine's entries in a checkpoint. The other keys are Lightning's, or free for `on_save_checkpoint`."""
_TAG = "__structlit__"
_AS_IS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_SEQUENCES = (set, frozenset, tuple, list, bytes, bytearray)
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


class NotPlain(CheckpointError):
    """State holds an object that could be loaded only by running code."""


def encode(value: object, tensor: Callable[[Path, torch.Tensor], object] = lambda _, t: t, path: Path = ()) -> Any:
    """A copy of `value` made of plain containers, with each tensor replaced by what `tensor` returns for it."""
    kind = type(value)
    # torch's restricted loader refuses the way in which pickle writes empty bytes.
    if kind in _AS_IS and (kind is not bytes or value):
        return value
    if isinstance(value, torch.Tensor):
        return tensor(path, value)
    if type(value) is list or type(value) is tuple:
        # A generator's state is hundreds of ints, and the loop waits for this.
        if all(type(item) is int for item in value):
            return type(value)(value)
        return type(value)([encode(item, tensor, (*path, index)) for index, item in enumerate(value)])
    if isinstance(value, Mapping) and _is_ordinary(value):
        items = {key: encode(item, tensor, (*path, key)) for key, item in value.items()}
        if hasattr(value, "_metadata") and isinstance(value, OrderedDict):
            # A module's state_dict carries its layers' versions here.
            items = OrderedDict(items)
            items._metadata = encode(value._metadata)  # type: ignore[attr-defined]
        return items
    name, content = _take_apart(value, path)
    return {_TAG: name, "content": encode(content, tensor, (*path, "content"))}


def _is_ordinary(mapping: Mapping[object, object]) -> bool:
    """Whether a dict with the same items can stand for it."""
    special = isinstance(mapping, Counter | defaultdict)
    return not special and all(type(key) in (str, int) for key in mapping) and _TAG not in mapping


def _take_apart(value: object, path: Path) -> tuple[str, object]:
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and not value.dtype.names:
        data = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()) or bytearray(1), dtype=np.uint8))
        return "numpy", [value.dtype.str, value.shape if isinstance(value, np.ndarray) else None, data]
    if isinstance(value, enum.Enum):
        return "enum", [type(value).__module__, type(value).__qualname__, value.value]
    if isinstance(value, defaultdict):
        factory = getattr(value.default_factory, "__name__", None)
        return "defaultdict", [factory if factory in _FACTORIES else None, list(value.items())]
    if isinstance(value, Mapping):
        return "counter" if isinstance(value, Counter) else "dict", list(value.items())
    if isinstance(value, deque):
        return "deque", [list(value), value.maxlen]
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return "namespace", vars(value)
    if isinstance(value, pathlib.PurePath):
        return "path", str(value)
    if isinstance(value, datetime.timedelta):
        return "timedelta", [value.days, value.seconds, value.microseconds]
    if isinstance(value, datetime.date):
        return "datetime" if isinstance(value, datetime.datetime) else "date", value.isoformat()
    if isinstance(value, range):
        return "range", [value.start, value.stop, value.step]
    for kind in _SEQUENCES:
        if isinstance(value, kind):
            return kind.__name__, list(value)
    for scalar in (str, int, float):
        if isinstance(value, scalar):
            return "same", scalar(value)
    where = "checkpoint" + "".join(f"[{key!r}]" for key in path)
    raise NotPlain(
        f"{where} is a {type(value).__name__}, which could be loaded only by running code from the file. "
        "Store tensors, arrays, numbers, strings and containers of those, such as the object's state_dict."
    )


def decode(value: object) -> Any:
    """The inverse of `encode`. Containers are new each time; tensors are shared."""
    if type(value) is list or type(value) is tuple:
        return type(value)(map(decode, value))
    if not isinstance(value, dict):
        return value
    if _TAG in value:
        return _BUILDERS[value[_TAG]](decode(value["content"]))
    result = type(value)({key: decode(item) for key, item in value.items()})
    if hasattr(value, "_metadata"):
        result._metadata = decode(value._metadata)  # type: ignore[attr-defined]
    return result


def copy_to_host(value: Mapping[str, object], path: Path) -> StateDict:
    """A deep copy on the CPU, of what a checkpoint can hold. `path` names it in the error for anything else."""
    return decode(encode(value, lambda _, tensor: tensor.detach().to("cpu", copy=True), path))


def _array(dtype: str, shape: tuple[int, ...] | None, data: torch.Tensor) -> object:
    flat = np.frombuffer(data.numpy().tobytes(), dtype=dtype, count=1 if shape is None else int(np.prod(shape)))
    return flat[0] if shape is None else flat.reshape(shape).copy()


def _enum(module: str, name: str, value: object) -> object:
    """The member, if its class has been imported already, or else its value. Nothing is imported for it."""
    kind: object = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    return kind(value) if isinstance(kind, enum.EnumMeta) else value


_BUILDERS: dict[str, Callable[..., object]] = {
    "numpy": lambda content: _array(*content),
    "enum": lambda content: _enum(*content),
    "defaultdict": lambda content: defaultdict(_FACTORIES.get(content[0]), content[1]),
    "counter": lambda content: Counter(dict(content)),
    "dict": dict,
    "deque": lambda content: deque(*content),
    "namespace": lambda content: argparse.Namespace(**content),
    "path": pathlib.Path,
    "timedelta": lambda content: datetime.timedelta(*content),
    "range": lambda content: range(*content),
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    **{kind.__name__: kind for kind in _SEQUENCES},
    "same": lambda content: content,
}
