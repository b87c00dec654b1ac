"""Finding the hooks that someone has defined, once, so that the others cost nothing."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from structlit.callbacks.base import Callback
from structlit.data.module import DataModule
from structlit.errors import ConfigurationError, nearest, warn
from structlit.task import TaskModule

Hook = tuple[Callable[..., Any], ...]
"""All who define one hook, in calling order."""

_UNSUPPORTED = {
    "training_epoch_end": "on_train_epoch_end",
    "validation_epoch_end": "on_validation_epoch_end",
    "test_epoch_end": "on_test_epoch_end",
    "training_step_end": "on_train_batch_end",
    "validation_step_end": "on_validation_batch_end",
    "test_step_end": "on_test_batch_end",
    "on_epoch_start": "on_train_epoch_start",
    "on_epoch_end": "on_train_epoch_end",
    "on_batch_start": "on_train_batch_start",
    "on_batch_end": "on_train_batch_end",
    "on_before_zero_grad": "on_train_batch_end",
    "optimizer_step": "on_before_optimizer_step",
    "optimizer_zero_grad": "on_train_batch_end",
    "configure_gradient_clipping": "on_before_optimizer_step",
    "configure_sharded_model": "configure_model",
    "configure_callbacks": "Engine(callbacks=...)",
    "on_validation_model_eval": "on_validation_start",
    "on_validation_model_train": "on_validation_end",
    "on_test_model_eval": "on_test_start",
    "on_test_model_train": "on_test_end",
    "on_predict_model_eval": "on_predict_start",
}
_STEPS = ("training_step", "validation_step", "test_step")


def defines(owner: object, name: str) -> bool:
    """Whether a module, data module or callback has a hook of its own by this name."""
    base = next(base for base in (TaskModule, DataModule, Callback) if isinstance(owner, base))
    return name in vars(owner) or getattr(type(owner), name, None) is not getattr(base, name, None)


def taking(function: Callable[..., Any], count: int, usual: int | None = None) -> Callable[..., Any]:
    """`function`, callable with `count` arguments although it may leave out the last ones.

    One that takes `*args` gets the `usual` number.
    """
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    accepted = sum(kind in (kind.POSITIONAL_ONLY, kind.POSITIONAL_OR_KEYWORD) for kind in kinds)
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        accepted = max(accepted, count if usual is None else usual)
    return function if accepted >= count else lambda *args: function(*args[:accepted])


class Hooks:
    """`hooks.on_train_start` is everyone's `on_train_start`: the callbacks' in order, then the module's."""

    def __init__(
        self, trainer: Any, module: TaskModule, callbacks: Sequence[Callback], with_module: bool = True
    ) -> None:
        self._trainer, self._module, self._callbacks, self._with_module = trainer, module, callbacks, with_module
        self.after_update = self.of(callbacks, "_after_update")

    def __getattr__(self, name: str) -> Hook:
        if name.startswith("_"):
            raise AttributeError(name)
        found = self.of([c for c in self._callbacks if not (c._monitors and name == "on_train_epoch_end")], name)
        if self._with_module and defines(self._module, name):
            found += (getattr(self._module, name),)
        setattr(self, name, found)
        return found

    def of(self, callbacks: Sequence[Callback], name: str) -> Hook:
        return tuple(partial(getattr(c, name), self._trainer, self._module) for c in callbacks if defines(c, name))


def call(hook: Hook, *args: Any) -> None:
    for function in hook:
        function(*args)


def check_hook_names(owner: object) -> None:
    """Report methods that look like hooks and would never be called."""
    base = next(base for base in (TaskModule, DataModule, Callback) if isinstance(owner, base))
    known = {name for name in dir(base) if not name.startswith("_")} | set(_STEPS if base is TaskModule else ())
    hooks = [n for n in known if n.startswith(("on_", "configure_")) or n.endswith(("_step", "_dataloader"))]
    classes = [kind for kind in type(owner).__mro__ if kind not in base.__mro__]
    methods = {name: item for kind in classes for name, item in vars(kind).items() if inspect.isfunction(item)}
    used = {name for method in methods.values() for name in method.__code__.co_names}
    for name in methods.keys() - known - used:
        where = f"{type(owner).__name__}.{name}"
        if name in _UNSUPPORTED:
            raise ConfigurationError(f"{where} is not a hook here, so it would never run. Use {_UNSUPPORTED[name]}.")
        close = nearest(name, [*hooks, "prepare_data", "teardown"], 0.6 if name.startswith("on_") else 0.8)
        if close and not name.startswith("_") and (name.startswith("on_") or close not in methods):
            warn(f"{where} is not a hook, so it will never be called. Did you mean {close!r}?")


def require_step(module: TaskModule, name: str, why: str) -> Callable[..., Any]:
    step: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(step):
        close = nearest(name, [n for n in dir(type(module)) if not hasattr(TaskModule, n) and n not in _STEPS], 0.7)
        fix = f"Rename {close} to {name}." if close else f"Define {name}(self, batch, batch_idx)."
        raise ConfigurationError(f"{type(module).__name__} has no {name}, {why}. {fix}")
    return step
