"""ModelCheckpoint: when to save, and what to keep."""

import math
import os
import re
import string
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Any

from structlit.callbacks.base import Callback
from structlit.errors import ConfigurationError
from structlit.storage import Location
from structlit.utils.checks import check_choice, check_whole, seconds

_DEFAULT_INTERVAL = 30 * 60.0


@dataclass(eq=False)
class Kept:
    """A checkpoint that a ModelCheckpoint holds on to."""

    name: str
    sequence: int
    step: int
    epoch: int
    moment: list[int]
    """The counters that tell two states at the same step apart."""
    score: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    weights_only: bool = False
    pinned: bool = False
    """Whether it was scored by a monitor that the run no longer has. Nothing outranks it, so it is never deleted."""


class ModelCheckpoint(Callback):
    """Keeps the newest `keep_last` checkpoints, and the best `save_top_k` by `monitor` (-1: all).

    It saves at the given periods or, with none, at each epoch's end and every 30 minutes; also when a validation
    gives one of the best scores, and at the end of `fit`. `filename` is a template such as "{epoch}-{val_loss:.2f}".
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        mode: str = "min",
        save_top_k: int = 1,
        save_last: bool | None = None,
        keep_last: int = 2,
        every_n_train_steps: int | None = None,
        every_n_epochs: int | None = None,
        train_time_interval: timedelta | float | None = None,
        save_weights_only: bool = False,
        *,
        auto_insert_metric_name: bool = True,
        # For ported code. They change nothing: a checkpoint always follows the validation that scores it.
        verbose: bool = False,
        save_on_train_epoch_end: bool | None = None,
    ) -> None:
        check_choice("mode", mode, ("min", "max"))
        check_whole("save_top_k", save_top_k, -1)
        check_whole("keep_last", keep_last, 0)
        for name, period in (("every_n_train_steps", every_n_train_steps), ("every_n_epochs", every_n_epochs)):
            check_whole(name, period or 0, 0)
        self.dirpath, self.filename = dirpath, filename
        self.monitor, self.mode, self.save_top_k = monitor, mode, save_top_k
        self.save_last = save_last
        self.keep_last = 0 if save_last is False else max(keep_last, 1) if save_last else keep_last
        self.every_n_train_steps, self.every_n_epochs = every_n_train_steps, every_n_epochs
        self.train_time_interval = train_time_interval
        self.save_weights_only = save_weights_only
        self.auto_insert_metric_name = auto_insert_metric_name

        periodic = (every_n_train_steps, every_n_epochs, train_time_interval) != (None, None, None)
        self._epochs = every_n_epochs if periodic else 1
        self._seconds = seconds("train_time_interval", train_time_interval) if periodic else _DEFAULT_INTERVAL
        for name, text, kind in (
            ("dirpath", dirpath, str | os.PathLike),
            ("filename", filename, str),
            ("monitor", monitor, str),
        ):
            if text is not None and not isinstance(text, kind):
                raise ConfigurationError(f"{name}={text!r}, but it must be a string, or None.")
        try:
            self._fields = list(string.Formatter().parse(filename or "{epoch}-{step}"))
            if all(key is None for _, key, _, _ in self._fields):
                # Nothing is overwritten, so a fixed name such as "best" would stay with an outdated checkpoint.
                self._fields.append(("-", "step", "", None))
            for _, _, spec, _ in self._fields:
                format(0, spec or "")
        except ValueError as error:
            raise ConfigurationError(f'filename={filename!r} is not a template like "{{epoch}}": {error}.') from None
        self._guesses: tuple[str, ...] = ()
        """For the Engine's own instance: names to monitor if one turns out to be logged."""
        self._folder: Location | None = None
        self._kept: list[Kept] = []
        self._retired: list[Kept] = []
        """What the newest one has pushed out. They serve again if that one turns out not to have been committed."""

    @property
    def best_model_path(self) -> str:
        """The best checkpoint's folder or, without a monitor, the newest one's. Empty if there is none."""
        return self._path(self._best() if self.monitor else self._last())

    @property
    def best_model_score(self) -> float | None:
        best = self._best()
        return best.score if best else None

    @property
    def last_model_path(self) -> str:
        return self._path(self._last())

    @property
    def state_key(self) -> str:
        return (
            "ModelCheckpoint" if self._guesses or not self.monitor else f"ModelCheckpoint[{self.mode} {self.monitor}]"
        )

    def state_dict(self) -> dict[str, Any]:
        kept, retired = ([asdict(each) for each in entries] for entries in (self._kept, self._retired))
        return {"monitor": self.monitor, "mode": self.mode, "kept": kept, "retired": retired}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._kept, self._retired = ([Kept(**each) for each in state_dict.get(key, ())] for key in ("kept", "retired"))
        monitor = state_dict.get("monitor")
        if self._guesses:
            self.monitor = monitor if monitor in self._guesses else None
        if not self._ranks_like(state_dict):
            for kept in self._kept + self._retired:
                kept.score, kept.metrics = None, {}

    def _ranks_like(self, state_dict: dict[str, Any]) -> bool:
        """Whether the scores in that state are by this one's monitor and mode."""
        monitor = state_dict.get("monitor")
        names = (None, *self._guesses) if self._guesses else (self.monitor,)
        return monitor in names and (monitor is None or state_dict["mode"] == self.mode)

    def _add(self, new: Kept) -> None:
        keep = self._select([*self._kept, new])[0]
        self._retired = [kept for kept in self._kept if kept not in keep]
        self._kept = [kept for kept in self._kept if kept in keep] + [new]

    def _reconcile(self, exists: Callable[[Kept], bool]) -> None:
        """Forget what is not in storage, and take back what was retired in its favour."""
        entries = sorted(filter(exists, self._retired + self._kept), key=lambda kept: kept.sequence)
        keep = self._select(entries)[0]
        self._retired = [kept for kept in entries if kept in self._retired and kept not in keep]
        self._kept = [kept for kept in entries if kept not in self._retired]

    def _path(self, kept: Kept | None) -> str:
        return "" if kept is None or self._folder is None else str(self._folder / kept.name)

    def _last(self) -> Kept | None:
        return self._kept[-1] if self._kept else None

    def _best(self) -> Kept | None:
        return next(iter(self._ranked(self._kept)), None)

    def _ranked(self, entries: list[Kept]) -> list[Kept]:
        """Those with a score, best first. Of equals, the earlier is the better."""
        sign = 1 if self.mode == "min" else -1
        scored = [kept for kept in entries if kept.score is not None and not math.isnan(kept.score)]
        return sorted(scored, key=lambda kept: sign * (kept.score or 0.0))

    def _select(self, entries: list[Kept]) -> tuple[list[Kept], list[Kept]]:
        """Of these, oldest first: all to keep, and those that are kept for more than being recent."""
        if self.save_top_k == -1:
            return entries, entries
        best = self._ranked(entries)[: self.save_top_k] if self.monitor else []
        recent = self.keep_last if self.monitor else max(self.keep_last, self.save_top_k)
        newest = entries[-recent:] if recent else []
        return [kept for kept in entries if kept in best or kept in newest], best

    def _name(self, values: dict[str, float]) -> str:
        """The folder name. Whatever the template and the metrics' names hold, it is one path component."""
        text = ""
        for literal, key, spec, _ in self._fields:
            text += literal
            if key is None:
                continue
            value = values.get(key)
            if value is None or not math.isfinite(value):
                shown = str(value).lower()
            else:
                shown = format(int(value) if (spec or "").endswith(tuple("dxXob")) else value, spec or "")
            text += f"{key}={shown}" if self.auto_insert_metric_name else shown
        text = re.sub(r'[/\\:*?"<>|#%\[\]\x00-\x1f]', "_", text)
        return text.encode(errors="replace")[:200].decode(errors="ignore").strip(". ") or "checkpoint"
