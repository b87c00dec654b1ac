"""How an epoch is summed up, and how `fit` ends: by a limit, a signal or an exception."""

import time

from structlit.checkpoint.writer import all_finite, non_finite_weights
from structlit.distributed.dtensor import local
from structlit.errors import NonFiniteError, warn
from structlit.loops.failure import fail, guarded
from structlit.loops.validation import validate
from structlit.metrics.objects import forget_results
from structlit.progress import FitResult
from structlit.run import publish
from structlit.run.checkpoints import EMERGENCY, END
from structlit.run.hooks import call
from structlit.run.recovery import BROKEN
from structlit.run.run import Run


def summarise_epoch(run: Run, hooks: bool = True) -> None:
    meters = run.train_meters
    publish.sync_summary(run, meters)
    logged = meters.clear()
    if hooks and run.hooks.on_train_epoch_end:
        forget_results(run.module)
        call(run.hooks.on_train_epoch_end)
        publish.sync_summary(run, meters)
    for metric in logged + meters.clear():
        metric.reset()
    publish.write_row(run)


def wind_down(run: Run, trained: bool) -> None:
    """After the last step: a last validation, unless a signal asks for haste, and a last checkpoint."""
    progress = run.progress
    run.recovery.state = BROKEN
    timings = run.timings
    timings.train = time.perf_counter() - (run.loop_started or 0.0) - timings.evaluation - timings.checkpoints
    if run.votes.signal or not _evaluate_last(run):
        run.checkpoints.save_if_due(EMERGENCY)
        run.checkpoints.finish()
        saved = run.checkpoint_callback and run.checkpoint_callback.last_model_path
        run.display.note(f"Stopped by a signal at step {progress.step}." + (f" Saved {saved}." if saved else ""))
        return
    if progress.epoch_steps:
        # For the monitors only. The checkpoint keeps the epoch open, so that a longer run can go on from it.
        publish.sync_summary(run, run.train_meters)
        run.row = {}
    run.checkpoints.save_if_due(END)
    run.checkpoints.finish()
    if not run.checkpoints.policies:
        _check_weights(run)
    if progress.epoch_steps:
        # A finished run that is started again has nothing for the hooks to sum up.
        summarise_epoch(run, hooks=trained)
    run.votes.hold()


def _evaluate_last(run: Run) -> bool:
    """Returns False if a signal cut it short. That is likely when `max_time` is just under the job's allocation."""
    publish.sync_step(run)
    run.closing = True
    if run.progress.step == 0:
        return True
    return (not run.val_feeds or validate(run)) and (not run.evaluate_extra or run.evaluate_extra("end"))


def _check_weights(run: Run) -> None:
    for name, parameter in run.module.named_parameters():
        if parameter.grad is not None and not all_finite(local(parameter.detach())):
            raise NonFiniteError(non_finite_weights(name, run.progress.step))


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
    policy = run.checkpoint_callback
    best = policy and policy._best()
    return FitResult(
        metrics=dict(run.board.values),
        best_metrics=dict(best.metrics) if best else {},
        best_epoch=best.epoch if best else None,
        best_step=best.step if best else None,
        best_checkpoint=policy.best_model_path if policy and best else None,
        last_checkpoint=run.checkpoints.newest,
        stop_reason=run.stop_reason or "should_stop",
        epochs=run.progress.epoch,
        steps=run.progress.step,
        train_time=run.timings.train,
        total_time=time.perf_counter() - run.started,
        run_dir=str(run.folder.location) if run.folder else "",
        seed=run.seed,
    )
