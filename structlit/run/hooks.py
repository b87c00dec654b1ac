"""Finding the hooks that someone has defined, once, so that the others cost nothing."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType
from typing import Any

from structlit.callbacks.base import Callback
from structlit.callbacks.logging import attach
from structlit.data.module import DataModule
from structlit.errors import ConfigurationError
from structlit.run import publish
from structlit.task import TaskModule

Hook = tuple[Callable[..., Any], ...]
"""All who define one hook, in calling order."""


def base_of(owner: object) -> type:
    return next(base for base in (TaskModule, DataModule, Callback) if isinstance(owner, base))


def defines(owner: object, name: str) -> bool:
    """Whether a module, data module or callback has a hook of its own by this name."""
    return name in vars(owner) or getattr(type(owner), name, None) is not getattr(base_of(owner), name, None)


def taking(function: Callable[..., Any], count: int, usual: int | None = None) -> Callable[..., Any]:
    """`function`, callable with `count` arguments although it may leave out the last ones.

    It gets more than the `usual` number only if it needs them: a further one with a default may mean something else.
    """
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    accepted = max(count if usual is None else usual, sum(each.default is each.empty for each in named))
    if not any(each.kind is each.VAR_POSITIONAL for each in parameters):
        accepted = min(accepted, len(named))
    return function if accepted >= count else lambda *args: function(*args[:accepted])


class Hooks:
    """`hooks.on_train_start` is everyone's `on_train_start`: the callbacks' in order, then the module's."""

    def __init__(self, trainer: Any, module: TaskModule, callbacks: Sequence[Callback]) -> None:
        self._trainer, self._module, self._callbacks = trainer, module, callbacks
        attach(callbacks, module)
        self.after_update = self.of(callbacks, "_after_update")

    def __getattr__(self, name: str) -> Hook:
        if name.startswith("_"):
            raise AttributeError(name)
        found = self.of([c for c in self._callbacks if not (c._monitors and name == "on_train_epoch_end")], name)
        if defines(self._module, name):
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


def names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _reads_metrics(owner: object, hook: str) -> bool:
    """Whether the hook, or a method that it calls, names the trainer's metrics. All ranks get the same answer."""
    seen, waiting = set(), {hook} if defines(owner, hook) else set()
    while waiting:
        seen.add(name := waiting.pop())
        for kind in type(owner).__mro__:
            method = vars(kind).get(name)
            if not kind.__module__.startswith(("structlit.", "torch.")) and inspect.isfunction(method):
                waiting |= names_in(getattr(inspect.unwrap(method), "__code__", method.__code__)) - seen
    return not seen.isdisjoint(("callback_metrics", "logged_metrics", "progress_bar_metrics"))


def call(hook: Hook, *args: Any) -> None:
    for function in hook:
        function(*args)
