"""Validation within `fit`: when it is due, and the sanity check."""

from collections.abc import Sequence
from dataclasses import replace

from structlit.callbacks import Callback
from structlit.loops.evaluate import Evaluation, evaluate
from structlit.metrics.synced import SyncedMetrics
from structlit.run import publish
from structlit.run.hooks import call
from structlit.run.run import Run
from structlit.task.snapshot import ModuleSnapshot


def validation_due(run: Run, epoch_end: bool = False) -> bool:
    interval, epochs, progress = run.settings.val_check_interval, run.settings.check_val_every_n_epoch, run.progress
    if epochs is not None and (progress.epoch + 1) % epochs:
        return False
    if isinstance(interval, int):
        return progress.step % interval == 0
    if interval is None or interval == 1:
        return epoch_end and epochs is not None
    return progress.epoch_steps % max(int((run.steps_per_epoch or 0) * interval), 1) == 0


def pause_training(run: Run) -> ModuleSnapshot:
    """Before an evaluation inside `fit`. The result undoes what that does to buffers and metric objects."""
    # The finite check, so that a divergence is not reported as a bad score.
    publish.sync_step(run)
    traces = ModuleSnapshot(run.module)
    traces.note()
    run.recovery.mark(before_step=False)
    return traces


def validate(run: Run, interruptible: bool = True) -> bool:
    """Validate, unless that has been done at this step. Returns False if a signal cut it short."""
    if run.progress.validated_step == run.progress.step:
        return True
    traces = pause_training(run)
    if evaluate(run, Evaluation("validation", run.val_feeds, run.hooks, interruptible=interruptible)) is None:
        traces.undo()
        return False
    return True


def sanity_check(run: Run, evaluation: Evaluation, announce_to: Sequence[Callback] = ()) -> None:
    """A few validation batches before training, so that a bug there does not wait for the first epoch's end."""
    batches = run.settings.num_sanity_val_steps
    if not evaluation.feeds or batches == 0:
        return
    traces, board = ModuleSnapshot(run.module), run.board
    traces.note()
    run.sanity_checking, run.board = True, SyncedMetrics()
    try:
        call(run.hooks.of(announce_to, "on_sanity_check_start"))
        evaluate(run, replace(evaluation, most=None if batches == -1 else batches))
        call(run.hooks.of(announce_to, "on_sanity_check_end"))
    finally:
        run.sanity_checking, run.board = False, board
    traces.undo()
