"""Finding the hooks that someone has defined, once, so that the others cost nothing."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType
from typing import Any

from structlit.callbacks.base import Callback
from structlit.callbacks.logging import attach
from structlit.data.module import DataModule
from structlit.errors import ConfigurationError, nearest, warn
from structlit.run import publish
from structlit.run.renamed import HOOKS
from structlit.task import TaskModule

Hook = tuple[Callable[..., Any], ...]
"""All who define one hook, in calling order."""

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
        attach(callbacks, module)
        self.after_update = self.of(callbacks, "_after_update")

    def __getattr__(self, name: str) -> Hook:
        if name.startswith("_"):
            raise AttributeError(name)
        found = self.of([c for c in self._callbacks if not (c._monitors and name == "on_train_epoch_end")], name)
        if self._with_module and defines(self._module, name):
            own = getattr(self._module, name)
            found += (_refusing_skips(own) if name == "on_train_batch_start" else own,)
        if name == "on_train_batch_end" and any(_reads_metrics(o, name) for o in (*self._callbacks, self._module)):
            found = (self._refresh_metrics, *found)
        setattr(self, name, found)
        return found

    def _refresh_metrics(self, *_: Any) -> None:
        """Sync at every step, which only a hook that reads the values has to pay for."""
        if self._trainer.window is None:
            publish.sync_step(self._trainer)

    def of(self, callbacks: Sequence[Callback], name: str) -> Hook:
        return tuple(partial(getattr(c, name), self._trainer, self._module) for c in callbacks if defines(c, name))


def _refusing_skips(hook: Callable[..., Any]) -> Callable[..., Any]:
    def on_train_batch_start(batch: Any, index: int) -> None:
        if isinstance(answer := hook(batch, index), int) and answer == -1:
            raise ConfigurationError(
                "on_train_batch_start returned -1, but an epoch cannot be cut short. Return None from training_step "
                "to skip a batch, set trainer.should_stop to end the run, or use limit_train_batches."
            )

    return on_train_batch_start


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _reads_metrics(owner: object, hook: str) -> bool:
    """Whether the hook, or a method that it calls, names the trainer's metrics. All ranks get the same answer."""
    seen, waiting = set(), {hook} if defines(owner, hook) else set()
    while waiting:
        seen.add(name := waiting.pop())
        for kind in type(owner).__mro__:
            method = vars(kind).get(name)
            if not kind.__module__.startswith(("structlit.", "torch.")) and inspect.isfunction(method):
                waiting |= _names_in(getattr(inspect.unwrap(method), "__code__", method.__code__)) - seen
    return not seen.isdisjoint(("callback_metrics", "logged_metrics", "progress_bar_metrics"))


def configured_callbacks(module: TaskModule, given: list[Callback], fitting: bool) -> list[Any]:
    """The Engine's callbacks and the module's, which replace those of the same class or of a base class."""
    own = module.configure_callbacks() or []
    own = list(own) if isinstance(own, list | tuple) else [own]
    if not fitting:
        # A later test must still find the checkpoints that fit has ranked.
        used = tuple(type(callback) for callback in given if getattr(callback, "_kept", None))
        own = [callback for callback in own if type(callback) not in used]
    return [c for c in given if type(c) is Callback or not any(isinstance(new, type(c)) for new in own)] + own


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
    used = {name for own, method in methods.items() for name in _names_in(method.__code__) if name != own}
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
