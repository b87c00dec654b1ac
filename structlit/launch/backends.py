"""The collectives on an accelerator, which return at once and hold up the device until every rank has issued them.

So a rank that waits for a peer is not inside a collective. It is at its next read from the device, where no signal
reaches it.
"""

import threading
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from structlit.devices import Device

_DRAIN = 2.0
"""Seconds for a device to finish its work in a job that has failed."""
_aborted: dist.ProcessGroup | None = None


def is_aborted() -> bool:
    """Whether the default group can no longer be used."""
    return _aborted is not None and _aborted is dist.group.WORLD


def issued() -> dict[str, int]:
    """How many this process has issued in each group, those of DDP, FSDP and the user included."""
    counts = {}
    for name, backend in _backends().items():
        with suppress(RuntimeError, AttributeError):  # Not every backend counts, and the method is private.
            counts[name] = backend._get_sequence_number_for_group()
    return counts


def abort_if_stuck(device: Device) -> None:
    """In a job that has failed, give up the collectives that the device is still waiting in.

    What they were to write is garbage afterwards, so the call must not go on.
    """
    deadline = time.monotonic() + _DRAIN
    # A device that has itself failed raises its error again, and that error is being reported already.
    with suppress(RuntimeError):
        while not device.is_idle():
            if time.monotonic() > deadline:
                return abort()
            time.sleep(0.02)


def abort() -> None:
    global _aborted
    if _backends():
        _aborted = dist.group.WORLD
    # All at once, because one group's abort can wait for another's collective.
    threads = [threading.Thread(target=backend.abort, daemon=True) for backend in _backends().values()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(_DRAIN)


def _backends() -> dict[str, Any]:
    """By the name of their group. Torch's list of groups is private, and without it only the default one is known."""
    try:
        found: dict[str, Any] = {
            name: group._get_backend(device)
            for group, name in list(dist.distributed_c10d._world.pg_names.items())
            for device in group._device_types
            if device.type != "cpu"
        }
    except AttributeError:
        found = {} if (default := dist.group.WORLD) is None else {default.group_name: default}
    return {name: backend for name, backend in found.items() if backend.name() != "gloo"}
