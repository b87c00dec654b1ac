"""Apple's GPU."""

import torch

from structlit.devices.base import Device


class Mps(Device):
    """It copies as the CPU does, because a non-blocking copy to it can be read before it has landed."""

    serves_several_ranks = False

    def supports(self, dtype: torch.dtype) -> bool:
        return dtype != torch.float64

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def rng_state(self) -> torch.Tensor | None:
        return torch.mps.get_rng_state()

    def set_rng_state(self, state: torch.Tensor) -> None:
        torch.mps.set_rng_state(state)

    def seed(self, seed: int) -> None:
        torch.mps.manual_seed(seed)
