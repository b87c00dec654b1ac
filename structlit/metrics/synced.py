"""The synced values of a run, as callbacks, loggers and the progress bar see them."""

import torch

from structlit.metrics.meters import LOSS
from structlit.metrics.sync import Reading
from structlit.utils.types import StateDict


class SyncedMetrics:
    """Identical on every rank."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {}
        self.steps: dict[str, int] = {}
        """The step that each value dates from."""
        self.summaries: set[str] = set()
        """The names whose value sums up an epoch or an evaluation, not one step."""
        self.bar: dict[str, float] = {}
        self.loss: float | None = None
        """What `training_step` returned at the last synced step."""
        self._tensors: dict[str, torch.Tensor] | None = None

    def update(self, readings: list[Reading], summary: bool) -> None:
        for reading in readings:
            if reading.name == LOSS:
                self.loss = reading.value
                continue
            for name in (reading.name, reading.alias):
                if summary:
                    self.summaries.add(name)
                elif name in self.summaries and self.steps[name] >= reading.step:
                    continue
                else:
                    self.summaries.discard(name)
                self.values[name], self.steps[name] = reading.value, reading.step
            if reading.prog_bar:
                self.bar[reading.alias] = self.values[reading.alias]
        self._tensors = None

    def tensors(self) -> dict[str, torch.Tensor]:
        """The values as Lightning's `callback_metrics` has them, so that `.item()` works in ported code."""
        if self._tensors is None:
            self._tensors = {n: torch.tensor(v, dtype=torch.float64, device="cpu") for n, v in self.values.items()}
        return self._tensors

    def state_dict(self) -> StateDict:
        return {
            "values": dict(self.values),
            "steps": dict(self.steps),
            "summaries": sorted(self.summaries),
            "bar": dict(self.bar),
            "loss": self.loss,
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.values, self.steps, self.bar = dict(state["values"]), dict(state["steps"]), dict(state["bar"])
        self.summaries, self.loss, self._tensors = set(state["summaries"]), state["loss"], None
