"""Progress on rank 0: a bar on a terminal, plain lines anywhere else."""

import math
import sys
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from structlit.run.run import Run

_BAR_EVERY = 0.1
_LINE_EVERY = 10.0


class Display:
    """It shows only values that have been synced already, so it never reads from the device."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._enabled = run.settings.enable_progress_bar and run.world.rank == 0
        self._bar: Any = None
        self._next = math.inf

    def start_training(self) -> None:
        if not self._enabled:
            return
        run = self._run
        self._began, self._first_step = time.perf_counter(), run.progress.step
        if sys.stderr.isatty():
            from tqdm import tqdm

            total = None if run.planned_steps == math.inf else int(run.planned_steps)
            self._bar = tqdm(total=total, initial=run.progress.step, unit="step", dynamic_ncols=True, mininterval=0)
        self._next = self._began + (0 if self._bar is not None else _LINE_EVERY)

    def step(self) -> None:
        if time.perf_counter() >= self._next:
            self._show()

    def end_epoch(self) -> None:
        if self._next != math.inf:
            self._show()

    def _show(self) -> None:
        run, now = self._run, time.perf_counter()
        epoch, values = f"epoch {run.last_epoch}", self._values()
        self._next = now + (_LINE_EVERY if self._bar is None else _BAR_EVERY)
        if self._bar is not None:
            self._bar.set_description_str(epoch, refresh=False)
            self._bar.set_postfix_str(values, refresh=False)
            self._bar.update(run.progress.step - self._bar.n)
            return
        step, total = run.progress.step, run.planned_steps
        speed = (step - self._first_step) / (now - self._began)
        parts = [epoch, f"step {step}" + ("" if total == math.inf else f"/{total}"), values, f"{speed:.3g} steps/s"]
        if total != math.inf and speed:
            parts.append(f"{clock(max(total - step, 0) / speed)} left")
        print("  ".join(filter(None, parts)), file=sys.stderr, flush=True)

    def _values(self) -> str:
        run = self._run
        values: dict[str, Any] = {} if run.board.loss is None else {"loss": run.board.loss}
        rate = run.optimizers[0].param_groups[0].get("lr")
        values |= {"lr": rate} if isinstance(rate, int | float) else {}
        return "  ".join(f"{name} {value:.4g}" for name, value in (values | run.board.bar).items())

    def results(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.note(f"{name}  {value:.6g}")

    def note(self, text: str) -> None:
        if self._enabled:
            self.print(text, file=sys.stderr)

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self._bar is not None:
            with self._bar.external_write_mode():
                print(*args, **kwargs)
        elif self._run.world.rank == 0:
            print(*args, **kwargs)

    def close(self) -> None:
        if self._bar is not None:
            self._show()
            self._bar.close()
        self._bar, self._next = None, math.inf


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"
