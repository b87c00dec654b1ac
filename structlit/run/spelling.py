"""Reporting steps that are missing, and methods that look like hooks and would never run."""

import inspect
from collections.abc import Callable
from typing import Any

from structlit.errors import ConfigurationError, nearest, warn
from structlit.run.hooks import base_of, names_in
from structlit.task import TaskModule
from structlit.utils.renamed import HOOKS

_STEPS = ("training_step", "validation_step", "test_step")


def check_hook_names(owner: object) -> None:
    base = base_of(owner)
    known = {name for name in dir(base) if not name.startswith("_")} | set(_STEPS if base is TaskModule else ())
    hooks = [n for n in known if n.startswith(("on_", "configure_")) or n.endswith(("_step", "_dataloader"))]
    classes = [kind for kind in type(owner).__mro__ if kind not in base.__mro__]
    methods = {name: item for kind in classes for name, item in vars(kind).items() if inspect.isfunction(item)}
    used = {name for own, method in methods.items() for name in names_in(method.__code__) if name != own}
    if "backward" in methods:
        # Lightning's hook takes the loss. Any other is the user's own, such as a flow's inverse.
        is_hook = base is TaskModule and "loss" in inspect.signature(methods["backward"]).parameters
        used = used - {"backward"} if is_hook else used | {"backward"}
    for name in methods.keys() - known - used:
        where = f"{type(owner).__name__}.{name}"
        if name in HOOKS:
            raise ConfigurationError(f"{where} is not a hook here, so it would never run. Use {HOOKS[name]}.")
        close = nearest(name, [*hooks, "prepare_data", "teardown"], 0.6 if name.startswith("on_") else 0.8)
        if close and not name.startswith("_") and (name.startswith("on_") or close not in methods):
            warn(f"{where} is not a hook, so it will never be called. Did you mean {close!r}?")


def require_step(module: TaskModule, name: str, why: str) -> Callable[..., Any]:
    step: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(step):
        close = nearest(name, [n for n in dir(type(module)) if not hasattr(TaskModule, n) and n not in _STEPS], 0.7)
        fix = f"Rename {close} to {name}." if close else f"Define {name}(self, batch, batch_idx)."
        raise ConfigurationError(f"{type(module).__name__} has no {name}, {why}. {fix}")
    if "dataloader_iter" in inspect.signature(step).parameters:
        raise ConfigurationError(
            f"{name} takes a dataloader_iter, but the Engine must read the data to resume it. Take (batch, batch_idx)."
        )
    return step
