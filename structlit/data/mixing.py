"""The rule that says which data set a training step draws from."""

import math
import numbers
import random
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch

from structlit.devices import rng
from structlit.errors import ConfigurationError, suggest
from structlit.utils.checks import check_whole

Rule = Callable[[int, int], str]
"""Takes the epoch and the step within it, both from 0, and names a data set."""
_RULES = ("size_proportional", "round_robin", "random", "ratios", "constant")


@dataclass(frozen=True)
class Mixing:
    rule: str | Rule
    ratios: Mapping[str, float] | None
    dataset: str | None
    steps_per_epoch: int | None

    def check(self, names: Collection[str]) -> None:
        if not callable(self.rule) and self.rule not in _RULES:
            raise ConfigurationError(
                f"mixing={self.rule!r} is neither a known rule nor a function. {suggest(self.rule, _RULES)}"
            )
        if self.steps_per_epoch is not None:
            check_whole("steps_per_epoch", self.steps_per_epoch, 1)
        for option, value, rule in (("ratios", self.ratios, "ratios"), ("dataset", self.dataset, "constant")):
            if value is not None and self.rule != rule:
                raise ConfigurationError(f'{option} has no effect with mixing={self.rule!r}. Use mixing="{rule}".')
        if self.rule == "constant" and not (isinstance(self.dataset, str) and self.dataset in names):
            raise ConfigurationError(
                f'mixing="constant" needs dataset= to name the data set to train on, but got {self.dataset!r}. '
                f"{suggest(self.dataset or '', names)}"
            )
        if self.rule == "ratios":
            _check_ratios(self.ratios, names)

    def drawn_from(self, names: Collection[str]) -> list[str]:
        """Of the data sets that have a training loader, those that a step can draw."""
        ratios = self.ratios
        if ratios is None and self.dataset is None:
            return list(names)
        wanted = [str(self.dataset)] if ratios is None else [name for name in ratios if ratios[name]]
        for name in wanted:
            if name not in names:
                raise ConfigurationError(
                    f"mixing={self.rule!r} draws from {name!r}, which has no training loader. Add one or leave it out."
                )
        for name in names:
            if ratios is not None and name not in ratios:
                raise ConfigurationError(f"ratios has no entry for {name!r}. Give it one; 0 keeps it out of training.")
        return [name for name in names if name in wanted]

    def choose(
        self, sizes: Mapping[str, int], seed: int, epoch: int, step: int, per_epoch: int, device: torch.device = rng.CPU
    ) -> str:
        """`sizes` are the data sets' numbers of steps. The answer depends on the arguments alone."""
        names, seed = list(sizes), rng.derive(seed, "mixing", epoch, step)
        if callable(self.rule):
            with (draws := rng.LazyFork(device)).read(1, seed):
                name = self.rule(epoch, step)
            if draws.since is not None:
                # It has drawn training's numbers on the device, which differ between ranks.
                with rng.forked(device, seed):
                    name = self.rule(epoch, step)
            if name not in names:
                raise ConfigurationError(
                    f"The mixing function returned {name!r}, which names no training data set. {suggest(name, names)}"
                )
            return str(name)
        if self.rule == "round_robin":
            # Counted over the whole run, or the first names would get the odd steps of every epoch.
            return names[(epoch * per_epoch + step) % len(names)]
        weights = sizes if self.rule == "size_proportional" else self.ratios or dict.fromkeys(names, 1)
        return random.Random(seed).choices(names, [weights[name] for name in names])[0]


def _check_ratios(ratios: object, names: Collection[str]) -> None:
    if not isinstance(ratios, Mapping):
        raise ConfigurationError(
            f'mixing="ratios" needs a ratio by name, as in ratios={dict.fromkeys(names, 1)}, but got {ratios!r}.'
        )
    for name, ratio in ratios.items():
        if name not in names:
            raise ConfigurationError(f"ratios has {name!r}, which names no data set. {suggest(name, names)}")
        if isinstance(ratio, bool) or not isinstance(ratio, numbers.Real) or not 0 <= float(ratio) < math.inf:
            raise ConfigurationError(f"ratios gives {name!r} the ratio {ratio!r}. It must be a number, 0 or more.")
    if not any(ratios.values()):
        raise ConfigurationError(f"ratios={dict(ratios)} leaves nothing to train on. Make at least one positive.")
