"""One logged name on one rank."""

import math
from dataclasses import astuple, dataclass
from typing import Any

import torch

from structlit.metrics.objects import State

Weight = float | torch.Tensor
"""A tensor only when it lives on an accelerator, where reading it would stall the step."""
_PACK_AT = 64
_READ_AT = 4096


@dataclass(frozen=True, slots=True)
class Options:
    on_step: bool
    on_epoch: bool
    reduce: str = "mean"
    prog_bar: bool = False
    logger: bool = True
    is_object: bool = False
    suffix: str = ""


@dataclass(slots=True)
class Total:
    """Enough about some values to give their weighted mean, sum, least or greatest."""

    sum: float = 0.0
    weight: float = 0.0
    greatest: float = -math.inf
    least: float = math.inf

    def add(self, value: float, weight: float, reduce: str) -> None:
        if reduce == "sum":
            weight = 1.0
        if weight:
            self.merge(value * weight, weight, value, value)

    def merge(self, sum: float, weight: float, greatest: float, least: float) -> None:
        self.sum += sum
        self.weight += weight
        self.greatest = max(self.greatest, greatest)
        self.least = min(self.least, least)

    def value(self, reduce: str) -> float:
        if reduce == "sum" or (math.isnan(self.sum) and (reduce == "mean" or self.least > -math.inf)):
            return self.sum
        if reduce == "mean" and self.greatest != self.least:
            return self.sum / self.weight
        return self.least if reduce == "min" else self.greatest


class Meter:
    """Holds values on their device until `read`, which adds them up in order.

    So the totals are the same to the bit wherever the reads fall, and a resumed run's equal the uninterrupted one's.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.epoch, self.step = Total(), Total()
        self.last_step = -1
        """The step that `self.step` is the total of."""
        self.first_non_finite = math.inf
        self.metric: Any = None
        self.sealed: list[State] = []
        """States that the metric object held earlier and that still count."""
        self._values: list[Any] = []
        self._packs: list[Any] = []
        self._tags: list[tuple[Weight, int]] = []

    def add(self, value: float | torch.Tensor, weight: Weight, step: int) -> None:
        if len(self._values) >= _PACK_AT and self._tags[-1][1] != step:
            self._pack()
            if len(self._tags) >= _READ_AT:
                self.read()
        self._values.append(value)
        self._tags.append((weight, step))

    def forget(self, step: int) -> None:
        """Drop what the newest step has added."""
        while self._values and self._tags[-1][1] == step:
            self._values.pop()
            self._tags.pop()

    def _pack(self) -> None:
        values, self._values = self._values, []
        alike = len({(v.device, v.dtype) if isinstance(v, torch.Tensor) else None for v in values}) == 1
        self._packs.append(torch.stack(values) if alike and isinstance(values[0], torch.Tensor) else values)

    def read(self) -> None:
        self._pack()
        values = [v for pack in self._packs for v in (map(float, pack) if isinstance(pack, list) else pack.tolist())]
        reduce = self.options.reduce
        for value, (weight, step) in zip(values, self._tags, strict=True):
            value, weight = float(value), float(weight)
            if step != self.last_step:
                self.step, self.last_step = Total(), step
            self.step.add(value, weight, reduce)
            self.epoch.add(value, weight, reduce)
            if weight and not math.isfinite(value):
                self.first_non_finite = min(self.first_non_finite, step)
        self._packs, self._tags = [], []

    def state_dict(self) -> dict[str, Any]:
        self.read()
        return {
            "options": astuple(self.options),
            "epoch": astuple(self.epoch),
            "step": astuple(self.step),
            "last_step": self.last_step,
        }

    def merge_state(self, state: dict[str, Any]) -> None:
        self.epoch.merge(*state["epoch"])
        if state["last_step"] > self.last_step:
            self.step, self.last_step = Total(), state["last_step"]
        if state["last_step"] == self.last_step:
            self.step.merge(*state["step"])
