"""Progress on rank 0: a bar on a terminal or in a notebook, plain lines anywhere else."""

import math
import os
import sys
import time
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from structlit.reporting import overview
from structlit.reporting.ranklog import RankLog, uncaptured
from structlit.reporting.status import RunStatus
from structlit.reporting.usage import Usage
from structlit.utils.text import clock, figure, printable, table

if TYPE_CHECKING:
    from tqdm import tqdm

_Batch = tuple[str, int, int | None]
"""The kind of an evaluation, and its batches done and in all."""
_BAR_EVERY, _NOTEBOOK_EVERY = 0.1, 0.5
_NOTEBOOK_COLUMNS, _BAR_COLUMNS = 120, 10
_LINE_EVERY, _EPOCH_LINE_EVERY = (10.0, 60.0), (1.0, 30.0)
"""The least and the most seconds between lines. In between, the gap is a tenth of the time trained."""


class Display:
    """It shows only values that have been synced already, so it never reads from the device.

    Whatever it shows, or would show if it were enabled, also goes to the rank's log, with lines for the bar.
    """

    def __init__(self, run: RunStatus) -> None:
        self.status = run
        self.log = RankLog(before_output=self._erase)
        self._enabled = run.settings.enable_progress_bar and run.world.rank == 0
        self._bar: tqdm[NoReturn] | None = None
        self._drawn = self._cramped = self._training = False
        self._next = 0.0
        self._began = self._last_line = time.perf_counter()
        self._line_step: int | None = None
        self._steady: tuple[float, int] | None = None
        """The time and step that speed is measured from: after the first step, which may include compiling."""

    def start_training(self) -> None:
        run = self.status
        self.close()
        if run.world.rank == 0:
            self.note(overview.overview(run))
        self._training, self._next = True, 0.0
        self._began = self._last_line = time.perf_counter()
        self._first_step = run.progress.step
        self._draw()

    def step(self) -> None:
        if time.perf_counter() >= self._next:
            self._show()

    def batch(self, kind: str, done: int, total: int | None) -> None:
        """A batch of validation, test or prediction is done."""
        if time.perf_counter() >= self._next:
            self._show((kind, done, total))

    def end_epoch(self) -> None:
        if self._line_step is None or time.perf_counter() >= self._last_line + self._gap(_EPOCH_LINE_EVERY):
            # What the bar has no room for would otherwise never be seen.
            self._draw()
            self._write_line(shown=self._cramped)
        self.step()

    def _gap(self, bounds: tuple[float, float]) -> float:
        return min(max((self._last_line - self._began) / 10, bounds[0]), bounds[1])

    def _show(self, batch: _Batch | None = None) -> None:
        now, step = time.perf_counter(), self.status.progress.step
        if self._training and self._steady is None and step > self._first_step:
            self._steady = (now, step)
        if now >= self._last_line + self._gap(_LINE_EVERY):
            self._write_line(batch)
        self._next = self._last_line + self._gap(_LINE_EVERY)
        if every := self._draw(batch):
            self._next = now + every
        if self._training and self._steady is None:
            self._next = now

    def _write_line(self, batch: _Batch | None = None, shown: bool = False) -> None:
        self._last_line = time.perf_counter()
        head, tail, _ = self._describe(batch)
        line = "  ".join(head + tail)
        if self._training and batch is None:
            self._line_step = self.status.progress.step
        self.note(line) if shown or self._bar is None else self.log.write(line)

    def _draw(self, batch: _Batch | None = None) -> float | None:
        """Draw the bar where one can be drawn, and return the seconds until it is next due."""
        stream = uncaptured(sys.stderr)
        notebook = _is_notebook(stream)
        if not (self._enabled and stream and (notebook or stream.isatty())):
            return None
        head, tail, fraction = self._describe(batch)
        columns = _NOTEBOOK_COLUMNS if notebook else _columns(stream)
        self._cramped = False
        while tail and len("  ".join(head + tail)) > columns:
            self._cramped = True
            tail.pop()
        left, right = ("  ".join(parts).replace("{", "{{").replace("}", "}}") for parts in (head, tail))
        # The figures matter more than the picture, so that is what a narrow terminal goes without.
        fits = fraction is not None and len("  ".join(head + tail)) + _BAR_COLUMNS + 2 <= columns
        layout = f"{left} |{{bar:{_BAR_COLUMNS}}}| {right}" if fits else f"{left}  {right}"
        if self._bar is None:
            from tqdm import tqdm

            # A notebook shows standard error in red.
            file = uncaptured(sys.stdout) if notebook else stream
            self._bar = tqdm(total=1, file=file, bar_format=" ", leave=self._training, position=0, miniters=1)
        self._bar.bar_format, self._bar.ncols, self._bar.n = layout, columns, min(fraction or 0, 1)
        self._bar.refresh()
        self._drawn = True
        return _NOTEBOOK_EVERY if notebook else _BAR_EVERY

    def _describe(self, batch: _Batch | None) -> tuple[list[str], list[str], float | None]:
        """What stands before the bar and after it, most important first, and how much of the bar is filled."""
        run, step = self.status, self.status.progress.step
        busy = [] if batch is None else [f"{batch[0]} {batch[1]}" + (f"/{batch[2]}" if batch[2] else "")]
        if not self._training:
            return busy, [], batch[1] / batch[2] if batch and batch[2] and not run.phase.sanity_checking else None
        total, guess = run.planned_steps, ""
        if (
            run.feeds.steps_per_epoch is None
            and (expected := self._expected_steps())
            and expected < (total or math.inf)
        ):
            total, guess = expected, "~" * (run.stop.reason != "max_epochs")
        head = [f"epoch {run.progress.last_epoch}", f"step {step}" + (f"/{guess}{total}" if total else "")]
        values = {} if run.metrics.synced.loss is None else {"loss": run.metrics.synced.loss}
        if rates := overview.rates(run.optimizers.raw[0]):
            values["lr"] = rates[0]
        ours = len(values)
        shown = [f"{printable(name)} {value:.4g}" for name, value in (values | run.metrics.synced.bar).items()]
        return head, [*busy, *shown[:ours], *self._pace(total), *shown[ours:]], step / total if total else None

    def _expected_steps(self) -> int | None:
        """For a stream without a length, from the epochs that it has had."""
        progress, epochs = self.status.progress, self.status.stop.max_epochs
        if not progress.epoch or epochs == -1:
            return None
        return max(round((progress.step - progress.epoch_steps) / progress.epoch * epochs), progress.step)

    def _pace(self, total: int | None) -> list[str]:
        now, step = time.perf_counter(), self.status.progress.step
        since, first = self._steady if self._steady and step > self._steady[1] else (self._began, self._first_step)
        if step == first or now == since:
            return []
        speed = (step - first) / (now - since)
        left = min(math.inf if total is None else (total - step) / speed, self.status.stop.deadline - now)
        pace = [f"{figure(speed)} steps/s" if speed >= 1 else f"{figure(1 / speed)} s/step"]
        return pace if left == math.inf or self.status.stop.reason else [f"{clock(max(left, 0))} left", *pace]

    def results(self, metrics: dict[str, float]) -> None:
        self.close()
        rows = [
            (f"{self.status.phase.stage} metric", "value"),
            *((name, f"{value:.6g}") for name, value in metrics.items()),
        ]
        if self.status.world.rank == 0:
            self.note(
                table(rows, "<>")
                if metrics
                else f"{self.status.phase.stage} logged no metric. Call self.log in its step."
            )

    def summary(self, usage: Usage) -> None:
        if self.status.world.rank == 0:
            self.note(overview.summary(self.status, usage))

    def note(self, text: str) -> None:
        self.log.write(text)
        if self._enabled and (stream := uncaptured(sys.stderr)):
            try:
                self.print(text, file=uncaptured(sys.stdout) if _is_notebook(stream) else stream, flush=True)
            except OSError as error:
                # A terminal that has hung up, or a reader that has left, is no reason to end a run.
                self._enabled, self._bar = False, None
                self.log.write(f"Progress is no longer printed, because of {type(error).__name__}: {error}")

    def print(self, *args: object, **kwargs: Any) -> None:
        if self.status.world.rank == 0:
            self._erase()
            print(*args, **kwargs)

    def _erase(self) -> None:
        """Give other output a line of its own. The bar comes back with the next step."""
        if self._drawn and (bar := self._bar) is not None:
            self._drawn, self._next = False, 0.0
            bar.clear()

    def close(self) -> None:
        step = self.status.progress.step
        if self._training and step not in (self._line_step, self._first_step):
            self._write_line()
        if self._bar is not None:
            self._draw()
            self._bar.close()
        self._bar, self._training, self._next = None, False, math.inf


def _is_notebook(stream: TextIO) -> bool:
    return type(stream).__module__.startswith("ipykernel")


def _columns(stream: TextIO) -> int:
    try:
        columns = os.get_terminal_size(stream.fileno()).columns
    except OSError:
        columns = 0  # The consoles of some editors say that they are terminals, and have no size.
    # One less, because some terminals wrap once the last column is written.
    return (columns or 80) - 1
