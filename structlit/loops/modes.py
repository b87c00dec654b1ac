"""Switching a module from training to evaluation, and back."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from structlit.callbacks.ema import EMA
from structlit.devices import rng
from structlit.errors import ConfigurationError
from structlit.metrics.meters import Meters
from structlit.run.run import Run

Change = Callable[[Any], AbstractContextManager[Any]]
"""Takes the module, and changes it for as long as the context lasts."""


def ema_of(run: Run) -> EMA | None:
    return next((callback for callback in run.callbacks if isinstance(callback, EMA)), None)


@contextmanager
def evaluating(run: Run, meters: Meters, change: Change | None = None) -> Iterator[None]:
    """Switch to evaluation, and afterwards give training its weights, its modes and its generators back."""
    with _training_set_aside(run, meters), torch.no_grad(), ExitStack() as stack:
        run.strategy._sync_buffers(everything=True)
        if run.stage == "fit" and (ema := ema_of(run)):
            stack.enter_context(ema._applied(run))
        if change is not None:
            manager = change(run.module)
            if not isinstance(manager, AbstractContextManager):
                raise ConfigurationError(
                    f"An Evaluator's context returned a {type(manager).__name__}, which is no context manager. "
                    "Decorate the function with contextlib.contextmanager."
                )
            manager.__enter__()
            # It is told of no exception, so it restores the module even without a `finally`, and can hide nothing.
            stack.callback(manager.__exit__, None, None, None)
            run.strategy._sync_buffers(everything=True)
        run.module.eval()
        yield


@contextmanager
def _training_set_aside(run: Run, meters: Meters) -> Iterator[None]:
    began, device = time.perf_counter(), run.world.device
    outer = run.meters, run.window, run.training_rng, run.training_modes, run.dataset_name
    generators, modes = rng.get_state(device), {part: part.training for part in run.module.modules()}
    run.meters, run.training_rng, run.training_modes = meters, outer[2] or generators, outer[3] or modes
    try:
        yield
    finally:
        # Through `train` as well, for modules that do more there than set the flag.
        run.module.train(modes[run.module])
        for part, training in modes.items():
            if part.training != training:
                part.train(training)
        for part, training in modes.items():
            part.training = training
        rng.set_state(generators, device)
        run.meters, run.window, run.training_rng, run.training_modes, run.dataset_name = outer
        if outer[2] is None:
            run.timings.evaluation += time.perf_counter() - began
