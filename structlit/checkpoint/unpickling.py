"""Reading a `torch.save` file that names classes and functions, without importing or calling any of them.

torch's restricted unpickler does the reading. Each name that it would refuse gets a stand-in, which only records
its arguments. The few kinds of value that are plain data are then rebuilt from those records.
"""

import argparse
import datetime
import io
import pathlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from structlit.checkpoint.encoding import NotPlain

# The unpickler fills only real dicts, so these come back as such.
_DICTS = ("AttributeDict", "defaultdict", "EasyDict")


class _Record:
    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: object) -> Any:
        if cls.name.rpartition(".")[2] in _DICTS:
            return OrderedDict()
        record = super().__new__(cls)
        record.args = args
        return record

    def __setstate__(self, state: object) -> None:
        self.state = state


def load(data: bytes) -> object:
    """The file's content, with records in it. Pass each part to `rebuild`."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
    with torch.serialization.safe_globals([(type("Record", (_Record,), {"name": name}), name) for name in names]):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def rebuild(value: object) -> Any:
    """`value` with its records turned into data. If one is not data, it raises NotPlain with the class's name."""
    if isinstance(value, _Record):
        kind = value.name.partition(".")[0], value.name.rpartition(".")[2]
        if kind not in _BUILDERS:
            raise NotPlain(value.name)
        return _BUILDERS[kind](value)
    if isinstance(value, type):
        raise NotPlain(value.name if issubclass(value, _Record) else value.__name__)
    if isinstance(value, dict):
        rebuilt = type(value)({rebuild(key): rebuild(item) for key, item in value.items()})
        if hasattr(value, "_metadata"):
            rebuilt._metadata = rebuild(value._metadata)  # type: ignore[attr-defined]
        return rebuilt
    if type(value) is list or type(value) is tuple or type(value) is set:
        return type(value)(map(rebuild, value))
    return value


def _array(dtype: _Record, data: object) -> NDArray[np.generic]:
    kind = np.dtype(dtype.args[0])
    if kind.kind not in "biufcSU":
        raise NotPlain(f"numpy.{kind.name}")
    return np.frombuffer(rebuild(data), kind.newbyteorder(dtype.state[1]))


def _ndarray(record: _Record) -> NDArray[np.generic]:
    _, shape, dtype, fortran, data = record.state
    return _array(dtype, data).reshape(shape, order="F" if fortran else "C").copy()


_BUILDERS: dict[tuple[str, str], Callable[[_Record], object]] = {
    ("argparse", "Namespace"): lambda record: argparse.Namespace(**rebuild(record.state or {})),
    ("types", "SimpleNamespace"): lambda record: argparse.Namespace(**rebuild(record.state or {})),
    ("pathlib", "PosixPath"): lambda record: pathlib.Path(*record.args),
    ("pathlib", "WindowsPath"): lambda record: pathlib.Path(*record.args),
    ("datetime", "timedelta"): lambda record: datetime.timedelta(*record.args),
    ("builtins", "range"): lambda record: range(*record.args),
    ("builtins", "frozenset"): lambda record: frozenset(rebuild(record.args[0])),
    ("builtins", "bytes"): lambda record: b"",  # Only the empty one is written as a call.
    ("numpy", "scalar"): lambda record: _array(*record.args)[0],
    ("numpy", "_reconstruct"): _ndarray,
}
