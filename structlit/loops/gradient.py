"""One optimizer's gradient over a window, and the update from it."""

from collections.abc import Callable
from typing import Any

import torch

from structlit.devices import device_for
from structlit.metrics.meter import Weight
from structlit.optim.managed import ManagedOptimizer
from structlit.run.recovery import BROKEN
from structlit.run.run import Run
from structlit.strategies.compiling import keep_gradients


class Gradient:
    """The mean over all items of all micro-batches on all ranks.

    The total weight is known only afterwards. So each loss is scaled as if all weights were the expected one,
    and the gradient is corrected if they were not. With equal weights, that is a plain loop's `loss / n`.
    """

    __slots__ = ("_expected", "_joined_in", "_only", "_rounds", "_run", "_tally", "_unit", "_weight", "non_finite")

    def __init__(self, run: Run, unit: ManagedOptimizer, rounds: int) -> None:
        self._run, self._unit, self._rounds = run, unit, rounds
        self._only = unit.optimizer if len(run.units) > 1 else None
        self._weight: Any = 0
        self._expected: Any = None
        self._tally: Callable[[], list[float]] | None = None
        self.non_finite = self._joined_in = False
        unit.zero_grad()

    def add(self, loss: torch.Tensor | None, weight: Weight, last: bool) -> None:
        """Every rank must call it for every round; one with nothing to add passes None and 0."""
        run, world = self._run, self._run.world
        self._weight = self._weight + weight
        if loss is not None and run.settings.on_non_finite == "skip":
            self.non_finite = self.non_finite or bool(weight > 0 and not loss.isfinite())
        if world.size > 1:
            self._expected = self._unit.item_weight or self._agree_on_expected(weight)
            if last:
                on_device = type(self._weight) is torch.Tensor
                tally = [0 if on_device else self._weight, on_device, self.non_finite, *run.votes.ballot()]
                self._tally = run.strategy._start_sum(tally, "loss weights and stop vote")
        elif self._rounds > 1 and self._expected is None and loss is not None:
            self._expected = weight.clamp(min=1) if isinstance(weight, torch.Tensor) else weight
        if loss is None:
            run.strategy.backward(None, self._only, last)
            self._joined_in = last and world.size > 1
            return
        if self._expected is not None:
            loss = self._scaled(loss, weight)
        if run.numerics.scaler is not None:
            loss = run.numerics.scaler.scale(loss)
        for hook in run.hooks.on_before_backward:
            hook(loss)
        run.strategy.backward(loss, self._only, last)
        if not last and device_for(world.device).replays_graphs(run.settings.compile):
            keep_gradients(self._unit.parameters())
        for hook in run.hooks.on_after_backward:
            hook()

    def _scaled(self, loss: torch.Tensor, weight: Weight) -> torch.Tensor:
        if isinstance(weight, torch.Tensor) or weight == 0:
            return loss * (weight / (self._expected * self._rounds))
        divisor = self._expected * self._rounds / weight
        return loss if type(divisor) is float and divisor == 1 else loss / divisor

    def _agree_on_expected(self, weight: Weight) -> float | None:
        total, ranks = self._run.world.sum([float(weight), float(weight) > 0], "first loss weights")
        self._unit.item_weight = total / ranks if ranks else None
        return self._unit.item_weight

    def apply(self) -> None:
        """Update the weights, unless no rank had anything to add or the step is to be skipped."""
        run, unit, settings = self._run, self._unit, self._run.settings
        total = self._total_weight()
        if type(total) is not torch.Tensor and total == 0:
            unit.skip()
            return
        if self._joined_in:
            # This rank has the others' gradient now, and a hook that edits it must do so everywhere.
            for hook in run.hooks.on_after_backward:
                hook()
        if self._expected is not None:
            factor = self._expected * self._rounds * run.world.size / total
            if type(factor) is torch.Tensor:
                unit.multiply_gradients(factor.nan_to_num(posinf=0.0))
            elif factor != 1:
                unit.multiply_gradients(factor)
        if settings.on_non_finite == "skip" and self._is_spoilt():
            unit.skip()
            return
        if run.numerics.scaler is not None:
            unit.unscale()
        for hook in run.hooks.on_before_optimizer_step:
            hook(unit.optimizer)
        if settings.gradient_clip_val:
            unit.clip(settings.gradient_clip_val, settings.gradient_clip_algorithm)
        run.recovery.state = BROKEN
        run.strategy.step(unit.optimizer, unit.step)

    def _total_weight(self) -> Any:
        if self._tally is None:
            return self._weight
        world = self._run.world
        total, on_device, non_finite, *ballot = self._tally()
        self._run.votes.count(ballot)
        self.non_finite = bool(non_finite)
        if not on_device:
            return total
        mine = self._weight if type(self._weight) is torch.Tensor else torch.zeros((), device=world.device)
        return world.sum_tensor(mine, "loss weights") + total

    def _is_spoilt(self) -> bool:
        run = self._run
        # Under fp16 an overflowing gradient is routine, and the scaler must see it to lower its scale.
        if not self.non_finite and run.numerics.scaler is None:
            spoilt = not self._unit.gradients_finite()
            self.non_finite = bool(run.world.max([spoilt], "finite check")[0]) if run.strategy._sharded else spoilt
        return self.non_finite
