"""The global random generators of torch, the device, NumPy and Python, handled as one."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from structlit.devices import device_for
from structlit.errors import ConfigurationError

CPU = torch.device("cpu")


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed torch, NumPy and Python, and return the seed. An Engine without a `seed` takes this one.

    `workers` and `verbose` are accepted for ported code: loader workers are always seeded.
    """
    seed = 0 if seed is None else seed
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
        raise ConfigurationError(f"seed={seed!r}, but it must be a whole number from 0 to 2**64 - 1.")
    torch.manual_seed(seed)
    seed_host(int(seed))
    return int(seed)


def derive(*parts: object) -> int:
    """A seed for one purpose, unrelated to that of any other."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def seed_host(seed: int) -> None:
    # torch.manual_seed visits every device backend and takes 200 times as long.
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def get_state(device: torch.device = CPU) -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(legacy=False), "python": random.getstate()}
    if (own := device_for(device).rng_state()) is not None:
        state[device.type] = own
    return state


def set_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if device.type in state:
        device_for(device).set_rng_state(state[device.type])


@contextmanager
def forked(device: torch.device = CPU, seed: int | None = None) -> Iterator[None]:
    """Leave the generators as they were found. With a seed, the draws inside depend on it alone."""
    state = get_state(device)
    if seed is not None:
        seed_host(seed)
        device_for(device).seed(seed)
    try:
        yield
    finally:
        set_state(state, device)
