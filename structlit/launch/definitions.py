"""Classes and functions that a worker cannot import, and so is sent by value."""

import io
import multiprocessing.context
import pickle
import sys
import types
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import IO, Any

import cloudpickle

_numbers: dict[int, int] = {}
_adopted: dict[int, Any] = {}


class Sender(cloudpickle.Pickler):
    """Also sends by value what comes from a module that was loaded from a path, as pytest can load a test file."""

    def __init__(self, file: IO[bytes], protocol: int | None = None) -> None:
        super().__init__(file, protocol)
        self.by_value: list[Any] = []
        self._registered: list[types.ModuleType] = []
        self._checked = cloudpickle.list_registry_pickle_by_value() | {"__main__"}

    def dump(self, value: Any) -> None:
        try:
            super().dump(value)
        finally:
            while self._registered:
                cloudpickle.unregister_pickle_by_value(self._registered.pop())

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type | types.FunctionType | types.ModuleType):
            return NotImplemented
        name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType and name in sys.modules:
            # Such as torch.backends.mkldnn, which cloudpickle does not take for a module.
            return import_module, (name,)
        if name not in self._checked:
            self._checked.add(name)
            if (module := sys.modules.get(name)) and module.__name__ == name and not _is_importable(module):
                cloudpickle.register_pickle_by_value(module)
                self._registered.append(module)
        reduced = super().reducer_override(value)
        # The builtin types that have no name of their own are reduced too.
        if reduced is not NotImplemented and name != "builtins":
            self.by_value.append(value)
        return reduced


def _is_importable(module: types.ModuleType) -> bool:
    """Whether a fresh interpreter with this one's sys.path would find that very file under the module's name."""
    file = vars(module).get("__file__") or ""
    # Installed packages play tricks with their own modules' names, which their import repeats.
    if not file.endswith(".py") or "-packages" in file or file.startswith(_standard_library()):
        return True
    spec: ModuleSpec | None = None
    parts = module.__name__.split(".")
    for depth in range(1, len(parts) + 1):
        if spec is not None and spec.submodule_search_locations is None:
            return False
        name, path = ".".join(parts[:depth]), list(spec.submodule_search_locations or ()) if spec else None
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        if (spec := next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)) is None:
            return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == Path(file).resolve()


@cache
def _standard_library() -> str:
    return str(Path(pickle.__file__).parent)


def adopt(definitions: dict[int, Any]) -> None:
    """Let these pass between this process and its loader workers, which pickle a class or function by its name."""
    for number, definition in definitions.items():
        _adopted[number], _numbers[id(definition)] = definition, number
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            vars(sys.modules["__main__"]).setdefault(definition.__qualname__, definition)
    ForkingPickler.reducer_override = _reduce_for_subprocess  # type: ignore[method-assign]


def _reduce_for_subprocess(pickler: pickle.Pickler, value: Any) -> Any:
    if (number := _numbers.get(id(value))) is None:
        return NotImplemented
    if multiprocessing.context.get_spawning_popen() is None:
        return _look_up, (number,)
    # A spawned process starts with nothing. It also needs what the definition uses, such as the class of a batch.
    scout = Sender(io.BytesIO())
    scout.dump(value)
    used = {_numbers[id(each)]: each for each in scout.by_value if id(each) in _numbers}
    Sender(file := io.BytesIO()).dump(used | {number: value})
    return _unpack, (file.getvalue(), number)


def _look_up(number: int) -> Any:
    return _adopted[number]


def _unpack(definitions: bytes, number: int) -> Any:
    if number not in _adopted:
        adopt(pickle.loads(definitions))
    return _adopted[number]
