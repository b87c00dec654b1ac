"""Stepping the schedulers. Those that watch a metric step after validation, and the others before it."""

from structlit.errors import never_logged, warn
from structlit.optim.configure import Schedule
from structlit.run import publish
from structlit.run.run import Run


def after_update(run: Run) -> None:
    for schedule in _due(run, "step", run.progress.step, plateau=False):
        run.module.lr_scheduler_step(schedule.scheduler, None)


def after_step_metrics(run: Run) -> None:
    progress = run.progress
    if progress.scheduled_step < progress.step:
        progress.scheduled_step = progress.step
        if due := _due(run, "step", progress.step, plateau=True):
            publish.sync_step(run)
            _step_on_metrics(run, due)


def after_epoch(run: Run) -> None:
    progress = run.progress
    if progress.scheduled_epoch < progress.epoch:
        progress.scheduled_epoch = progress.epoch
        for schedule in _due(run, "epoch", progress.epoch + 1, plateau=False):
            run.module.lr_scheduler_step(schedule.scheduler, None)


def after_epoch_metrics(run: Run) -> None:
    _step_on_metrics(run, _due(run, "epoch", run.progress.epoch + 1, plateau=True))


def _due(run: Run, interval: str, count: int, plateau: bool) -> list[Schedule]:
    # In manual optimization the module steps them.
    schedules = run.schedules if run.manual is None else ()
    return [
        s for s in schedules if s.interval == interval and s.reduce_on_plateau == plateau and count % s.frequency == 0
    ]


def _step_on_metrics(run: Run, schedules: list[Schedule]) -> None:
    board = run.board
    for schedule in schedules:
        monitor = str(schedule.monitor)
        if monitor in board.values:
            # A value that the scheduler has seen already would count as one more check without improvement.
            span = schedule.frequency * (run.progress.epoch_steps if schedule.interval == "epoch" else 1)
            if board.steps[monitor] > run.progress.step - span:
                run.module.lr_scheduler_step(schedule.scheduler, board.values[monitor])
        elif run.all_metrics_seen():
            error = never_logged(type(schedule.scheduler).__name__, monitor, board.values)
            if schedule.strict:
                raise error
            warn(str(error))
