"""Every public name of a release is still there, and takes the same calls.

`python -m tests.released.test_names FILE`, run on a release's source, writes the list. Never write one again.
"""

import dataclasses
import importlib
import inspect
import json
import sys
from pathlib import Path

import pytest

LISTS = sorted((Path(__file__).parent / "names").glob("*.json"))
MODULES = ["structlit", *(f"structlit.{name}" for name in ("callbacks", "data", "errors", "loggers", "strategies"))]


def parameters(function):
    """Each as its name, its kind and its default. None for what cannot be called."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return None
    listed = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in listed]


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("structlit")]
    names = {name for base in ours for name in (*vars(base), *vars(base).get("__annotations__", ()))}
    names = {name for name in names if not name.startswith("_")} | {"__init__"}
    found = {name: parameters(getattr(kind, name, None)) for name in names}
    if not (dataclasses.is_dataclass(kind) or any("__init__" in vars(base) for base in ours)) or "Trainer" in str(kind):
        del found["__init__"]
    return found


def public_names():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            found[path] = parameters(value)
            if inspect.isclass(value):
                found |= {f"{path}.{member}": taken for member, taken in members(value).items()}
    return found


def takes_the_same_calls(old, new):
    by_place = [[each for each in listed if each[1].startswith("POSITIONAL")] for listed in (old, new)]
    added = [each for each in new if each not in old]
    optional = all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    return all(each in new for each in old) and by_place[0] == by_place[1][: len(by_place[0])] and optional


@pytest.mark.parametrize("file", LISTS, ids=lambda file: file.stem)
def test_a_releases_names_and_arguments_are_all_there(file):
    released, present = json.loads(file.read_text()), public_names()
    assert len(released) > 500 and released.keys() - present.keys() == set()
    assert [name for name, old in released.items() if old and not takes_the_same_calls(old, present[name])] == []


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(taken)}" for name, taken in sorted(public_names().items())]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
