"""One optimizer step: a window of micro-batches, the update, and the per-step schedulers."""

import time
from typing import Any

import torch

from structlit.data.feed import Window
from structlit.errors import warn
from structlit.loops import idle, schedulers
from structlit.loops.gradient import Gradient
from structlit.loops.output import for_hooks, read_loss
from structlit.run import publish
from structlit.run.recovery import BROKEN, CURRENT
from structlit.run.run import Run
from structlit.task.snapshot import ModuleSnapshot

Gradients = dict[str, Gradient]
"""The gradients of the step in progress, by optimizer."""


def train_step(run: Run, window: Window) -> None:
    hooks, meters, progress = run.hooks, run.train_meters, run.progress
    step, rounds, gradients = progress.step + 1, len(window.present), Gradients()
    traces = _note_traces(run) if run.settings.on_non_finite == "skip" else None
    run.window, run.dataset_name = window, window.name
    for place, present in enumerate(window.present):
        index, last = window.index + place, place == rounds - 1
        batch, samples = _fetch(run, window) if present else (None, 0)
        shown = batch if present else _empty_batch(run)
        meters.in_batch = True
        if hooks.on_train_batch_start:
            for hook in hooks.on_train_batch_start:
                hook(shown, index)
            meters.commit(samples, step)
        if present:
            output = run.take_batch(run, gradients, batch, index, samples, last)
        else:
            output = _join_in(run, gradients, index, last)
        # What the hooks around the backward pass and the update have logged.
        meters.commit(samples, step)
        if last:
            _complete(run, gradients, traces)
        if hooks.on_train_batch_end:
            _end_batch(run, for_hooks(output), shown, index, last)
            meters.commit(samples, step)
        meters.in_batch = False
    run.recovery.state = CURRENT
    if step % run.settings.log_every_n_steps == 0:
        if hooks.on_train_batch_end:
            publish.sync_step(run, to_loggers=True)
        publish.write_row(run)


def take_batch(run: Run, gradients: Gradients, batch: Any, index: int, samples: int, last: bool) -> Any:
    """For a module with one optimizer. `batch` is None on a rank that only joins in."""
    output = None
    if samples or batch is not None:
        with run.numerics.context():
            output = run.strategy._run_step(run.training_step, batch, index)
    loss, weight = read_loss(output, samples)
    if not gradients:
        for name, unit in run.units.items():
            gradients[name] = Gradient(run, unit, len(run.window.present))  # type: ignore[union-attr]
    record(run, loss, weight, samples)
    for gradient in gradients.values():
        gradient.add(loss, weight, last)
        if last:
            gradient.apply()
    return output


def record(run: Run, loss: torch.Tensor | None, weight: Any, samples: int) -> None:
    """Keep the loss, and give what the step has logged its weight."""
    meters, step = run.train_meters, run.progress.step + 1
    if not samples:
        meters.discard()
        return
    if loss is not None:
        meters.add_loss(loss, weight, step)
    meters.commit(weight, step)


def _fetch(run: Run, window: Window) -> tuple[Any, int]:
    began = time.perf_counter()
    batch, samples = window.fetch()
    run.timings.data += time.perf_counter() - began
    run.timings.samples += samples
    run.train_meters.samples += samples
    return batch if run.prepare_batch is None else run.prepare_batch(batch, 0), samples


def _empty_batch(run: Run) -> Any:
    wanted = run.hooks.on_train_batch_start or run.hooks.on_train_batch_end
    return idle.emptied(idle.stand_in(run, run.feed)) if wanted else None


def _join_in(run: Run, gradients: Gradients, index: int, last: bool) -> dict[str, Any]:
    if run.strategy.lockstep or run.batchnorm is not None or run.manual is not None:
        with idle.standing_in(run):
            run.take_batch(run, gradients, idle.stand_in(run, run.feed), index, 0, last)
    else:
        run.take_batch(run, gradients, None, index, 0, last)
    return {"loss": torch.zeros((), device=run.world.device), "weight": 0}


def _note_traces(run: Run) -> ModuleSnapshot:
    traces = ModuleSnapshot(run.module)
    traces.note()
    return traces


def _complete(run: Run, gradients: Gradients, traces: ModuleSnapshot | None) -> None:
    progress = run.progress
    run.recovery.state, run.window = BROKEN, None
    progress.step += 1
    progress.epoch_steps += 1
    if traces is not None and any(gradient.non_finite for gradient in gradients.values()):
        traces.undo()
        run.train_meters.forget(progress.step)
        if run.world.rank == 0:
            warn(f"Step {progress.step} was skipped, because its loss or gradient was not finite.")
    run.strategy._sync_buffers(everything=False)
    for hook in run.hooks.after_update:
        hook()
    if run.schedules:
        schedulers.after_update(run)
    run.world.pulse.beats += 1
    run.world.pulse.step = progress.step
    if progress.step % run.settings.log_every_n_steps == 0:
        publish.sync_step(run, to_loggers=True)


def _end_batch(run: Run, output: Any, batch: Any, index: int, last: bool) -> None:
    *others, final = run.hooks.on_train_batch_end
    for hook in others:
        hook(output, batch, index)
    if last and run.recovery.last_hook_is_harmless:
        run.recovery.state = CURRENT
    final(output, batch, index)
