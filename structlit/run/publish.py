"""From meters to callbacks and loggers."""

from typing import TYPE_CHECKING

from structlit.metrics.meters import Meters
from structlit.metrics.sync import Reading, epoch_readings, step_readings

if TYPE_CHECKING:
    from structlit.run.run import Run


def sync_step(run: "Run", to_loggers: bool = False) -> None:
    """Bring the per-step training values up to date, and raise if a loss since the last sync was not finite."""
    step = run.progress.step
    run.train_meters.commit_hooks(step)
    readings = step_readings(run.train_meters, run.world, step)
    run.numerics.check_scale(step)
    run.board.post(readings, summary=False)
    if to_loggers:
        run.row |= {reading.name: reading.value for reading in readings if reading.logger and reading.step == step}


def sync_summary(run: "Run", meters: Meters, prefix: str = "") -> dict[str, float]:
    """Publish an epoch's or an evaluation's values so far, and return them."""
    step = run.progress.step
    meters.commit_hooks(step)
    readings = epoch_readings(meters, run.world, step)
    if prefix:
        readings = [Reading(prefix + r.name, prefix + r.alias, r.value, step, r.prog_bar, r.logger) for r in readings]
    run.board.post(readings, summary=True)
    if not run.sanity_checking:
        run.row |= {reading.name: reading.value for reading in readings if reading.logger}
    return {reading.name: reading.value for reading in readings}


def write_row(run: "Run") -> None:
    row, run.row = run.row, {}
    if row:
        run.logs.log_metrics({"epoch": run.last_epoch, **row}, run.progress.step)
