"""Keeping a source's draws on the device apart from training's, at no cost to a source that makes none."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from structlit.devices import device_for, rng


@dataclass
class SourceDraws:
    """Does what `rng.forked` does, for each of a series of reads, but seeds the device only where that is needed.

    Few sources draw there, and each seeding makes a GPU's recurrent layers rebuild their dropout state. So the device
    is seeded for the first read, and for all those after one that is seen to draw.
    """

    device: torch.device
    since: int | None = None
    """The first read that has drawn on the device."""
    state: torch.Tensor | None = None
    """What that read drew from. Unless it is read 0, this was training's state, and no seed brings it back."""

    @contextmanager
    def read(self, number: int, seed: int) -> Iterator[None]:
        device = device_for(self.device)
        if (outer := device.rng_state()) is None:
            with rng.forked(seed=seed):
                yield
            return
        if number == self.since and self.state is not None:
            device.set_rng_state(self.state)
        elif number == 0 or (self.since is not None and number >= self.since):
            device.seed(seed)
        start = device.rng_state()
        try:
            with rng.forked(seed=seed):
                yield
        finally:
            end = device.rng_state()
            assert start is not None and end is not None
            if self.since is None and not end.equal(start):
                self.since, self.state = number, start
            if not end.equal(outer):
                device.set_rng_state(outer)
