"""Logging what the optimizers do: their rates, and the size of their gradients."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from structlit.callbacks.base import Callback
from structlit.distributed.dtensor import whole
from structlit.errors import ConfigurationError
from structlit.optim.managed import stored_values
from structlit.task import TaskModule
from structlit.utils.checks import check_choice, is_number


class LearningRateMonitor(Callback):
    """Logs each parameter group's rate as `lr-<optimizer>`: the one that a logging step, or an epoch's first, used.

    By default it logs by epoch if all schedulers step by epoch, and else by step.
    """

    def __init__(
        self, logging_interval: str | None = None, log_momentum: bool = False, log_weight_decay: bool = False
    ) -> None:
        if logging_interval is not None:
            check_choice("logging_interval", logging_interval, ("step", "epoch"))
        self.logging_interval, self.log_momentum = logging_interval, log_momentum
        self.log_weight_decay = log_weight_decay

    def _after_update(self, trainer: Any, pl_module: TaskModule) -> None:
        progress, intervals = trainer.progress, {schedule.interval for schedule in trainer.schedules}
        by_step = self.logging_interval == "step" or (self.logging_interval is None and intervals != {"epoch"})
        if progress.step % trainer.settings.log_every_n_steps == 0 if by_step else progress.epoch_steps == 1:
            for name, value in self._values(trainer):
                # The ranks agree, and a maximum comes through their sync without rounding.
                pl_module.log(name, float(value), on_step=by_step, on_epoch=not by_step, reduce_fx="max", batch_size=1)
            trainer.train_meters.commit_hooks(progress.step)

    def _values(self, run: Any) -> Iterator[tuple[str, Any]]:
        for name, unit in run.units.items():
            groups = unit.optimizer.param_groups
            labels = (each.name for each in run.schedules if each.name and each.scheduler.optimizer is unit.optimizer)
            stem = next(labels, f"lr-{name if len(run.units) > 1 else type(unit.optimizer).__name__}")
            for number, group in enumerate(groups, 1):
                key = f"{stem}/{group.get('name', f'pg{number}')}" if len(groups) > 1 or "name" in group else stem
                if group.get("lr") is not None:
                    yield key, group["lr"]
                if self.log_momentum:
                    yield f"{key}-momentum", group["betas"][0] if "betas" in group else group.get("momentum", 0)
                if self.log_weight_decay:
                    yield f"{key}-weight_decay", group.get("weight_decay", 0)


class GradientNormMonitor(Callback):
    """At each logging step, logs `grad_norm`: of the gradient over all ranks, unscaled and not yet clipped.

    With several optimizers, each has its `grad_norm/<name>`.
    """

    def __init__(self, norm_type: float = 2.0) -> None:
        if not (is_number(norm_type) and norm_type > 0):
            raise ConfigurationError(f'norm_type={norm_type!r}, but it must be a positive number or float("inf").')
        self.norm_type = float(norm_type)

    def on_before_optimizer_step(self, trainer: Any, pl_module: TaskModule, optimizer: Optimizer) -> None:
        if (trainer.progress.step + 1) % trainer.settings.log_every_n_steps:
            return
        name, unit = next(item for item in trainer.units.items() if item[1].optimizer is optimizer)
        gradients = [stored_values(each) for each in unit.gradients()]
        norm = torch.nn.utils.get_total_norm(gradients, self.norm_type)
        name = f"grad_norm/{name}" if len(trainer.units) > 1 else "grad_norm"
        pl_module.log(name, whole(norm), reduce_fx="max", batch_size=1)
