"""The training loop."""

import time
from typing import Any

from structlit.checkpoint.writer import all_finite, non_finite_weights
from structlit.errors import ConfigurationError, NonFiniteError, warn
from structlit.loops import schedulers
from structlit.loops.evaluate import Evaluation, evaluate
from structlit.loops.session import fail, finishing, guarded, session
from structlit.loops.start import Resumption, build_optimizers, open_data
from structlit.loops.step import take_batch, train_step
from structlit.metrics.board import Board
from structlit.optim.unit import local
from structlit.progress import FitResult
from structlit.run import publish
from structlit.run.checkpoints import EMERGENCY, END, EPOCH, STEP
from structlit.run.hooks import call
from structlit.run.recovery import BROKEN
from structlit.run.resume import CkptPath
from structlit.run.run import Run
from structlit.run.traces import Traces


def fit(run: Run, train: Any, val: Any, ckpt_path: CkptPath) -> FitResult:
    hooks = run.hooks
    with session(run, ckpt_path) as start:
        open_data(run, train, val)
        build_optimizers(run)
        resumption = Resumption(run, start)
        run.world.pulse.step = run.progress.step
        with finishing(run, lambda: hooks.on_fit_end):
            call(hooks.on_fit_start)
            if not resumption.resumed:
                sanity_check(run)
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
    inside_epoch = run.progress.epoch_steps > 0
    if inside_epoch:
        call(run.hooks.on_train_epoch_start)
    resumption.settle()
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
    wind_down(run)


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
    schedulers.after_epoch(run)
    publish.sync_step(run)
    if run.val_feeds and (validation_due(run, epoch_end=True) or _is_last_epoch(run)) and not validate(run):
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


def summarise_epoch(run: Run) -> None:
    meters = run.train_meters
    publish.sync_summary(run, meters)
    logged = meters.clear()
    if run.hooks.on_train_epoch_end:
        call(run.hooks.on_train_epoch_end)
        publish.sync_summary(run, meters)
    for metric in logged + meters.clear():
        metric.reset()
    publish.write_row(run)


def wind_down(run: Run) -> None:
    progress = run.progress
    run.recovery.state = BROKEN
    if run.votes.signal:
        run.checkpoints.save_if_due(EMERGENCY)
        run.checkpoints.finish()
        saved = run.checkpoint_callback and run.checkpoint_callback.last_model_path
        run.display.note(f"Stopped by a signal at step {progress.step}." + (f" Saved {saved}." if saved else ""))
        return
    publish.sync_step(run)
    run.closing = True
    if run.val_feeds and progress.step > 0:
        validate(run, interruptible=False)
    if run.evaluate_extra and progress.step > 0:
        run.evaluate_extra("end")
    if progress.epoch_steps:
        # For the monitors only. The checkpoint keeps the epoch open, so that a longer run can go on from it.
        publish.sync_summary(run, run.train_meters)
        run.row = {}
    run.checkpoints.save_if_due(END)
    run.checkpoints.finish()
    if not run.checkpoints.policies:
        _check_weights(run)
    if progress.epoch_steps:
        summarise_epoch(run)
    run.votes.hold()


def _check_weights(run: Run) -> None:
    for name, parameter in run.module.named_parameters():
        if parameter.grad is not None and not all_finite(local(parameter.detach())):
            raise NonFiniteError(non_finite_weights(name, run.progress.step))


def _is_last_epoch(run: Run) -> bool:
    return run.progress.epoch + 1 == run.max_epochs


def validation_due(run: Run, epoch_end: bool = False) -> bool:
    interval, epochs, progress = run.settings.val_check_interval, run.settings.check_val_every_n_epoch, run.progress
    if epochs is not None and (progress.epoch + 1) % epochs:
        return False
    if isinstance(interval, int):
        return progress.step % interval == 0
    if interval is None or interval == 1:
        return epoch_end and epochs is not None
    return progress.epoch_steps % max(int((run.steps_per_epoch or 0) * interval), 1) == 0


def validate(run: Run, interruptible: bool = True) -> bool:
    """Validate, unless that has been done at this step. Returns False if a signal cut it short."""
    if run.progress.validated_step == run.progress.step:
        return True
    # The finite check, so that a divergence is not reported as a bad score.
    publish.sync_step(run)
    traces = Traces(run.module)
    traces.note()
    run.recovery.mark(before_step=False)
    if evaluate(run, Evaluation("validation", run.val_feeds, run.hooks, interruptible=interruptible)) is None:
        traces.undo()
        return False
    return True


def sanity_check(run: Run) -> None:
    """A few validation batches before training, so that a bug there does not wait for the first epoch's end."""
    batches = run.settings.num_sanity_val_steps
    if not run.val_feeds or batches == 0:
        return
    traces, board = Traces(run.module), run.board
    traces.note()
    run.sanity_checking, run.board = True, Board()
    try:
        call(run.hooks.of(run.callbacks, "on_sanity_check_start"))
        evaluate(run, Evaluation("validation", run.val_feeds, run.hooks, most=None if batches == -1 else batches))
        call(run.hooks.of(run.callbacks, "on_sanity_check_end"))
    finally:
        run.sanity_checking, run.board = False, board
    traces.undo()


def save_after(run: Run, error: BaseException) -> None:
    """Keep what can be kept: the checkpoint being written and, in one process, the last completed step."""

    def save() -> None:
        run.checkpoints.writer.wait()
        if isinstance(error, NonFiniteError) or run.checkpoints.broken or run.progress.step == 0:
            return
        if run.recovery.recover():
            run.window = None
            run.checkpoints.save_if_due(EMERGENCY)
            run.checkpoints.writer.wait()
        elif run.recovery.armed:
            warn("The exception left no whole step to save, so the newest checkpoint is an earlier one.")

    fail(run, error)
    guarded((save,))


def result(run: Run) -> FitResult:
    now, timings, policy = time.perf_counter(), run.timings, run.checkpoint_callback
    best = policy and policy._best()
    newest = max((p for p in run.checkpoints.policies if p._kept), key=lambda p: p._kept[-1].sequence, default=None)
    return FitResult(
        metrics=dict(run.board.values),
        best_metrics=dict(best.metrics) if best else {},
        best_epoch=best.epoch if best else None,
        best_step=best.step if best else None,
        best_checkpoint=policy.best_model_path if policy and best else None,
        last_checkpoint=newest.last_model_path if newest else None,
        stop_reason=run.stop_reason or "should_stop",
        epochs=run.progress.epoch,
        steps=run.progress.step,
        train_time=max(now - (run.loop_started or now) - timings.evaluation - timings.checkpoints, 0.0),
        total_time=now - run.started,
        run_dir=str(run.folder.location) if run.folder else "",
        seed=run.seed,
    )
