"""The training loop."""

import time
from typing import Any

from structlit.errors import ConfigurationError
from structlit.loops import ported, schedulers
from structlit.loops.ending import result, save_after, summarise_epoch, wind_down
from structlit.loops.evaluate import Evaluation
from structlit.loops.failure import finishing
from structlit.loops.session import session
from structlit.loops.start import Resumption, build_optimizers, open_data
from structlit.loops.step import take_batch, train_step
from structlit.loops.validation import sanity_check, validate, validation_due
from structlit.progress import FitResult
from structlit.run import publish
from structlit.run.checkpoints import EPOCH, STEP
from structlit.run.hooks import call
from structlit.run.recovery import BROKEN
from structlit.run.resume import CkptPath
from structlit.run.run import Run


def fit(run: Run, train: Any, val: Any, ckpt_path: CkptPath) -> FitResult:
    hooks = run.hooks
    with session(run, ckpt_path) as start:
        resumption = Resumption(run, start)
        open_data(run, train, val)
        build_optimizers(run)
        resumption.restore()
        run.world.pulse.step = run.progress.step
        with finishing(run, lambda: hooks.on_fit_end):
            call(hooks.on_fit_start)
            if not resumption.resumed:
                sanity_check(run, Evaluation("validation", run.val_feeds, run.hooks), run.callbacks)
            if run.evaluate_extra:
                run.evaluate_extra("start")
            run.world.barrier("start of training")
            with run.votes.signals.handled(), finishing(run, lambda: hooks.on_train_end):
                call(hooks.on_train_start)
                try:
                    train_until_stopped(run, resumption)
                except (Exception, KeyboardInterrupt) as error:
                    save_after(run, error)
                    raise
    return result(run)


def train_until_stopped(run: Run, resumption: Resumption) -> None:
    first_step, inside_epoch = run.progress.step, run.progress.epoch_steps > 0
    if inside_epoch:
        call(run.hooks.on_train_epoch_start)
    resumption.settle()
    if run.epoch_end_owed:
        ported.finish_adopted_epoch(run, lambda: validate(run, interruptible=False))
    run.loop_started, run.timings.evaluation = time.perf_counter(), 0.0
    run.votes.start_clock()
    run.votes.hold()
    run.display.start_training()
    # An epoch that has been begun is looked at again, because the last step may have been its last.
    while inside_epoch or run.stop_reason is None:
        if not inside_epoch:
            call(run.hooks.on_train_epoch_start)
            run.train_meters.commit_hooks(run.progress.step)
        inside_epoch = False
        if not (train_epoch(run) and end_epoch(run)):
            break
    wind_down(run, trained=run.progress.step > first_step)


def train_epoch(run: Run) -> bool:
    """Train from the current data position. Returns whether the epoch's data ran out before a stop."""
    feed, progress, rounds = run.feed, run.progress, run.settings.accumulate_grad_batches
    run.strategy._start_epoch()
    run.recovery.arm()
    feed.start(progress.epoch)
    votes_late = _votes_late(run)
    if progress.epoch_steps:
        after_step(run, vote=True)
    stopping = run.stop_reason is not None
    if progress.epoch_steps and not (feed.exhausted or stopping):
        # An evaluation that has just been made up for may have given the best score.
        run.checkpoints.save_if_due(STEP)
    while not (feed.exhausted or stopping):
        run.recovery.mark(before_step=True)
        began = time.perf_counter()
        window = feed.take(rounds)
        run.timings.data += time.perf_counter() - began
        if window is None:
            return True
        train_step(run, window)
        after_step(run, votes_late)
        stopping = run.stop_reason is not None
        # Last, so that a checkpoint holds this step's scheduler and callback state. If the epoch or the run ends
        # here, the checkpoint that follows serves for this one.
        if not (feed.exhausted or stopping):
            run.checkpoints.save_if_due(STEP)
    return feed.exhausted and not run.votes.signal


def after_step(run: Run, vote: bool) -> None:
    if run.val_feeds and validation_due(run):
        vote = True
        if not validate(run):
            return
    if run.evaluate_extra and not run.evaluate_extra("step"):
        return
    if run.schedules:
        schedulers.after_step_metrics(run)
    if vote:
        run.votes.hold()
    run.display.step()


def _votes_late(run: Run) -> bool:
    """Whether a vote is needed after each step, because the one during backward is missing or comes too early."""
    hooks = run.hooks
    late_hooks = hooks.on_train_batch_end or hooks.on_before_optimizer_step or hooks.on_after_backward
    return run.world.size == 1 or bool(late_hooks or hooks.on_before_backward) or run.take_batch is not take_batch


def end_epoch(run: Run) -> bool:
    """Returns False if a signal came first."""
    progress, meters = run.progress, run.train_meters
    run.recovery.state = BROKEN
    if progress.epoch_steps == 0:
        raise ConfigurationError(
            f"The training loader is empty in epoch {progress.epoch}. Its __iter__ must start afresh each time."
        )
    last = progress.epoch + 1 == run.max_epochs
    schedulers.after_epoch(run)
    publish.sync_step(run)
    if run.val_feeds and (validation_due(run, epoch_end=True) or last) and not validate(run):
        return False
    if run.evaluate_extra and not run.evaluate_extra("epoch"):
        return False
    summarise_epoch(run)
    call(run.hooks.of([callback for callback in run.callbacks if callback._monitors], "on_train_epoch_end"))
    schedulers.after_epoch_metrics(run)
    meters.samples = 0
    progress.epoch, progress.epoch_steps = progress.epoch + 1, 0
    run.feed.reset()
    run.votes.hold()
    run.display.end_epoch()
    if run.stop_reason is None:
        run.checkpoints.save_if_due(EPOCH)
    return True
