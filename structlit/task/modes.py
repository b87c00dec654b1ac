"""A module's train and eval modes and its frozen flags: across an evaluation, and across a resume."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from structlit.devices import rng
from structlit.utils.types import StateDict
from structlit.utils.weights import clean_name

Flags = dict[str, dict[str, bool]]
"""Under "training" each submodule's mode, and under "requires_grad" each parameter's flag."""


class Modes:
    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device = module, device
        self.initial: Flags = {}
        """As `fit` found them."""
        self._set_aside: list[tuple[StateDict, dict[nn.Module, bool]]] = []
        """During an evaluation, the generators and the modes that training will go on with."""

    def note_initial(self) -> None:
        self.initial = self._flags()

    def training_generators(self) -> StateDict:
        return self._set_aside[0][0] if self._set_aside else rng.get_state(self._device)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """After the block, training has its modes and its generators back."""
        modes = {part: part.training for part in self._module.modules()}
        self._set_aside.append((rng.get_state(self._device), modes))
        try:
            yield
        finally:
            generators, _ = self._set_aside.pop()
            # Through `train` as well, for modules that do more there than set the flag.
            self._module.train(modes[self._module])
            for part, training in modes.items():
                if part.training != training:
                    part.train(training)
            for part, training in modes.items():
                part.training = training
            rng.set_state(generators, self._device)

    def state_dict(self) -> Flags:
        """Those that hooks have changed, such as one that unfreezes a layer at epoch 3."""
        return {
            kind: {clean_name(name): on for name, on in flags.items() if self.initial[kind].get(name, on) != on}
            for kind, flags in self._flags().items()
        }

    def load_state_dict(self, state: Flags) -> None:
        owners = {"training": self._module.named_modules(), "requires_grad": self._module.named_parameters()}
        for kind, named in owners.items():
            for name, owner in named:
                if (on := state[kind].get(clean_name(name))) is not None:
                    setattr(owner, kind, on)

    def _flags(self) -> Flags:
        aside = self._set_aside[0][1] if self._set_aside else None
        parts = self._module.named_modules()
        return {
            "training": {name: part.training if aside is None else aside.get(part, True) for name, part in parts},
            "requires_grad": {name: parameter.requires_grad for name, parameter in self._module.named_parameters()},
        }
