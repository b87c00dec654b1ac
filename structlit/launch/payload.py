"""Sending a job to the workers, and bringing what it changed back into the caller's own objects."""

import io
import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from typing import IO, Any

import cloudpickle
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from structlit.errors import ConfigurationError, warn

_KEEP_IDENTITY = (type, types.FunctionType, nn.Module, nn.Parameter, Dataset, DataLoader)
_known: list[Any] = []


def _dump(value: Any, file: IO[bytes], pickler: type) -> None:
    # Through torch.save, which writes a storage once however many views of it there are.
    library = types.SimpleNamespace(Pickler=pickler, __name__="cloudpickle")
    torch.save(value, file, pickle_module=library, pickle_protocol=pickle.HIGHEST_PROTOCOL)


def _load(file: IO[bytes] | str) -> Any:
    # Only ever a file that this job's own processes wrote, in a private folder.
    return torch.load(file, map_location="cpu", weights_only=False)


def send(job: Any, parts: Mapping[str, Any], own: list[Any], path: str) -> list[Any]:
    """Write the job. Returns the objects that a reply may refer to, which include those in `own`.

    `parts` names the things in the job, for the message when one cannot be sent.
    """
    shared = list(own)
    listed = set(map(id, own))

    class Recorder(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, _KEEP_IDENTITY) and id(value) not in listed:
                listed.add(id(value))
                shared.append(value)
            return super().reducer_override(value)

    try:
        with open(path, "wb") as file:
            # The list fills while the job is pickled, and follows it as mere references.
            _dump((job, shared), file, Recorder)
    except Exception as error:
        for name, part in parts.items():
            if culprit := _unsendable(part, name, set()):
                raise ConfigurationError(
                    f"{culprit[0]} ({type(culprit[1]).__name__}) cannot be sent to the worker processes: {error}. "
                    "Create it in setup(), which runs in each worker."
                ) from error
        raise
    return shared


def _pickles(value: Any, pickler: type = cloudpickle.Pickler) -> bool:
    class Light(pickler):
        def reducer_override(self, value: Any) -> Any:
            return (tuple, ()) if isinstance(value, torch.Tensor) else super().reducer_override(value)

    try:
        Light(io.BytesIO()).dump(value)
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


def receive(path: str) -> tuple[Any, list[Any]]:
    job, shared = _load(path)
    for item in shared:
        # A loader's subprocess pickles a batch by the name of its class, so the name must lead somewhere.
        if isinstance(item, type | types.FunctionType) and item.__module__ == "__main__":
            vars(sys.modules["__main__"]).setdefault(item.__qualname__, item)
    return job, shared


def _known_object(index: int) -> Any:
    return _known[index]


def _referring_to(shared: list[Any]) -> type:
    """A pickler that sends the caller's objects back as references.

    By value, a class would come back as a copy that overwrites the methods of the caller's.
    """
    index = {id(item): position for position, item in enumerate(shared)}

    class Referrer(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if id(value) in index:
                return _known_object, (index[id(value)],)
            return super().reducer_override(value)

    return Referrer


def reply(value: Any, shared: list[Any], path: str, changed: list[Any] | None = None) -> None:
    """Write `value`. With `changed`, write the attributes of those objects, and of all modules, too."""
    pickler, attributes, weights = _referring_to(shared), [], []
    if changed is not None:
        for owner in [*changed, *(item for item in shared if isinstance(item, nn.Module))]:
            state = {name: item for name, item in vars(owner).items() if not _is_torch_hook(owner, name)}
            if not _pickles(state, pickler):
                lost = [name for name, item in state.items() if not _pickles(item, pickler)]
                warn(f"{type(owner).__name__}.{lost[0]} cannot be sent back from the workers, so it is unchanged.")
                state = {name: item for name, item in state.items() if name not in lost}
            attributes.append((owner, state))
        weights = [(item, item.detach(), item.requires_grad) for item in shared if _is_weight(item)]
    with open(path, "wb") as file:
        _dump((value, attributes, weights), file, pickler)


def _is_weight(item: Any) -> bool:
    return isinstance(item, nn.Parameter) and not item.is_meta and not nn.parameter.is_lazy(item)


def _is_torch_hook(owner: Any, name: str) -> bool:
    return isinstance(owner, nn.Module) and name.startswith("_") and ("_hook" in name or name == "_compiled_call_impl")


def take_reply(path: str, shared: list[Any]) -> Any:
    """Read a reply, and put the attributes and weights in it into the caller's objects."""
    global _known
    _known = shared
    try:
        value, attributes, weights = _load(path)
    finally:
        _known = []
    for parameter, data, requires_grad in weights:
        if (parameter.shape, parameter.dtype) == (data.shape, data.dtype):
            parameter.detach().copy_(data)
        else:
            parameter.data = data.to(parameter.device)
        parameter.requires_grad_(requires_grad)
    for owner, state in attributes:
        for name, item in state.items():
            current = vars(owner).get(name)
            # In place, for a list that the caller handed in and reads afterwards.
            if type(current) is type(item) is list:
                current[:] = item
            elif type(current) is type(item) is dict:
                current.clear()
                current.update(item)
            else:
                vars(owner)[name] = item
    return value


def can_send(error: BaseException, shared: list[Any]) -> bool:
    return _pickles(error, _referring_to(shared))
