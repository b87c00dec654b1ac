"""Evaluator: what an extra evaluation runs on, and when. The fit loop runs it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from structlit.callbacks.base import Callback, as_callbacks
from structlit.callbacks.checkpoint import ModelCheckpoint
from structlit.callbacks.ema import EMA
from structlit.errors import ConfigurationError
from structlit.progress import Progress
from structlit.protocol import Trainer
from structlit.task import TaskModule
from structlit.utils.checks import check_whole
from structlit.utils.types import StateDict


class Evaluator(Callback):
    """During `fit`, also runs `validation_step` on `dataloaders` (by default the validation data), under `prefix`.

    It runs at the given periods or else after each epoch, and at the end of `fit`. `context(module)` gives a context
    manager that changes the module for the time being. The module's validation hooks run, and those of `callbacks`.
    """

    def __init__(
        self,
        dataloaders: object = None,
        *,
        prefix: str,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        callbacks: Callback | Sequence[Callback] | None = None,
        context: Callable[[Any], AbstractContextManager[object]] | None = None,
    ) -> None:
        if not isinstance(prefix, str) or not prefix:
            raise ConfigurationError(
                f'Evaluator has prefix={prefix!r}, so its metrics would replace others. Give it one such as "small/".'
            )
        for name, period in (("every_n_epochs", every_n_epochs), ("every_n_train_steps", every_n_train_steps)):
            if period is not None:
                check_whole(name, period, 1)
        if context is not None and (not callable(context) or isinstance(context, AbstractContextManager)):
            raise ConfigurationError(
                f"Evaluator's context is a {type(context).__name__}, but each evaluation needs a new context manager. "
                "Pass a function that takes the module and returns one."
            )
        self.dataloaders, self.context = dataloaders, context
        self.prefix = prefix + "/" * prefix[-1].isalnum()
        self.every_n_epochs = 1 if every_n_epochs is None and every_n_train_steps is None else every_n_epochs
        self.every_n_train_steps = every_n_train_steps
        self.callbacks = as_callbacks(callbacks)
        for callback in self.callbacks:
            if callback._monitors or isinstance(callback, ModelCheckpoint | EMA | Evaluator):
                raise ConfigurationError(
                    f"{type(callback).__name__} acts on the whole run, so an Evaluator cannot hold it. Give it to the "
                    f'Engine, where a monitor can name "{self.prefix}..." metrics.'
                )
        self._step = -1
        """The step at which it last ran."""

    @property
    def _logs_later(self) -> bool:  # type: ignore[override]
        return self._step < 0

    @property
    def state_key(self) -> str:
        return f"Evaluator[{self.prefix}]"

    def state_dict(self) -> StateDict:
        return {"step": self._step, "callbacks": [[c.state_key, c.state_dict()] for c in self.callbacks]}

    def load_state_dict(self, state_dict: StateDict) -> None:
        self._step, saved = state_dict["step"], list(state_dict["callbacks"])
        for callback in self.callbacks:
            place = next((index for index, (key, _) in enumerate(saved) if key == callback.state_key), None)
            if place is not None and (state := saved.pop(place)[1]):
                callback.load_state_dict(state)

    def setup(self, trainer: Trainer, pl_module: TaskModule, stage: str) -> None:
        if stage == "fit":
            self._step = -1
            for callback in self.callbacks:
                callback.setup(trainer, pl_module, stage)

    def on_exception(self, trainer: Trainer, pl_module: TaskModule, exception: BaseException) -> None:
        if trainer.state.fn == "fit":
            self._tell_all("on_exception", trainer, pl_module, exception)

    def teardown(self, trainer: Trainer, pl_module: TaskModule, stage: str) -> None:
        if stage == "fit":
            self._tell_all("teardown", trainer, pl_module, stage)

    def _tell_all(self, hook: str, *args: object) -> None:
        """In order, and even if one raises."""
        with ExitStack() as stack:
            for callback in reversed(self.callbacks):
                stack.callback(getattr(callback, hook), *args)


def evaluators(callbacks: Iterable[Callback]) -> list[Evaluator]:
    return [callback for callback in callbacks if isinstance(callback, Evaluator)]


def is_due(evaluator: Evaluator, moment: str, progress: Progress, max_epochs: int) -> bool:
    """At the end of a "step", of an "epoch" or of the "fit". It runs at most once at a step."""
    steps, epochs = evaluator.every_n_train_steps, evaluator.every_n_epochs
    if evaluator._step == progress.step:
        return False
    if moment == "step":
        return bool(steps and progress.step % steps == 0)
    return moment == "fit" or progress.epoch + 1 == max_epochs or bool(epochs and (progress.epoch + 1) % epochs == 0)


def note_done(evaluator: Evaluator, progress: Progress) -> None:
    evaluator._step = progress.step
