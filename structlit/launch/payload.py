"""Sending a job to the workers."""

import mmap
import pickle
import types
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from structlit.errors import ConfigurationError
from structlit.launch import definitions

_KEEP_IDENTITY = (type, types.FunctionType, nn.Module, nn.Parameter, Dataset, DataLoader)


def dump(value: Any, file: IO[bytes], pickler: type) -> None:
    # Through torch.save, which writes a storage once however many views of it there are.
    library = types.SimpleNamespace(Pickler=pickler, __name__="cloudpickle")
    torch.save(value, file, pickle_module=library, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    file.flush()


def load(file: Any) -> Any:
    # Only ever what this job's own processes wrote.
    return torch.load(file, map_location="cpu", weights_only=False)


def send(job: Any, parts: Mapping[str, Any], own: list[Any], file: IO[bytes]) -> list[Any]:
    """Write the job. Returns the objects that a reply may refer to, which include those in `own`.

    `parts` names the things in the job, for the message when one cannot be sent.
    """
    shared, by_value = list(own), list[Any]()
    listed = set(map(id, own))

    class Recorder(definitions.Sender):
        def reducer_override(self, value: Any) -> Any:
            self.by_value = by_value
            if isinstance(value, _KEEP_IDENTITY) and id(value) not in listed:
                listed.add(id(value))
                shared.append(value)
            return super().reducer_override(value)

    try:
        # The lists fill while the job is pickled, and follow it as mere references.
        dump((job, shared, by_value), file, Recorder)
    except Exception as error:
        for name, part in parts.items():
            if culprit := _unsendable(part, name, set()):
                raise ConfigurationError(
                    f"{culprit[0]} ({type(culprit[1]).__name__}) cannot be sent to the worker processes: {error}. "
                    "Create it in setup(), which runs in each worker."
                ) from error
        raise
    return shared


def receive(descriptor: int) -> tuple[Any, list[Any]]:
    # Mapped, because all workers share the descriptor's position.
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as view:
        job, shared, by_value = load(view)
    definitions.adopt(dict(enumerate(by_value)))
    return job, shared


def _pickles(value: Any) -> bool:
    class Light(definitions.Sender):
        def reducer_override(self, value: Any) -> Any:
            return (tuple, ()) if isinstance(value, torch.Tensor) else super().reducer_override(value)

    nowhere: Any = types.SimpleNamespace(write=lambda data: None)
    try:
        Light(nowhere).dump(value)
    except Exception:
        return False
    return True


def _unsendable(value: Any, path: str, seen: set[int]) -> tuple[str, Any] | None:
    """The innermost part of `value` that does not pickle, and its path."""
    if id(value) in seen or _pickles(value):
        return None
    seen.add(id(value))
    return next(filter(None, (_unsendable(part, path + step, seen) for step, part in _parts(value))), (path, value))


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((f" -> {name}", cell.cell_contents) for name, cell in cells)
        yield from ((f" -> {n}", value.__globals__[n]) for n in value.__code__.co_names if n in value.__globals__)
    else:
        for name, item in getattr(value, "__dict__", {}).items():
            yield from ((f".{n}", m) for n, m in item.items()) if name == "_modules" else [(f".{name}", item)]
        if not isinstance(value, type):
            yield "", type(value)
