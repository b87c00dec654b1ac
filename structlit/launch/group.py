"""Forming the process groups of a job."""

import os
import socket
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from structlit.distributed import World
from structlit.errors import HangError
from structlit.launch import placement
from structlit.launch.launchers import Launch
from structlit.launch.store import NEVER, listed, roll_call
from structlit.launch.watchdog import RankWatchdog
from structlit.settings import Settings

_LONGEST_RING = 16
"""Gloo reduces round a ring, so the time for a few numbers is in proportion to the ranks in the group."""
_formed: tuple[Any, Any, list[Any], Launch] | None = None
"""The default group, our gloo groups beside it, and this rank's place. They last for later calls."""


def join(launch: Launch, settings: Settings, store: Any, watchdog: RankWatchdog, seconds: float) -> World:
    """Wait up to `seconds` for all ranks, and return this call's view of the job. `store` is the call's own."""
    global _formed
    with watchdog.pulse.long_task():
        missing = roll_call(store, "arrived", launch.rank, launch.size, seconds)
    if missing:
        raise HangError(
            f"Rank {launch.rank} has waited {seconds:g} s for {listed('rank', missing)} to begin this call. "
            "Every rank must make the same calls to the Engine, so put none under is_global_zero."
        )
    if not dist.is_initialized():
        backend = "nccl" if placement.device_type(settings, launch.size) == "cuda" else "gloo"
        own = dist.PrefixStore("groups", store)
        dist.init_process_group(backend, store=own, rank=launch.rank, world_size=launch.size, timeout=NEVER)
    if _formed is None or _formed[0] is not dist.group.WORLD:
        host_group = dist.new_group(backend="gloo", timeout=NEVER)
        _formed = dist.group.WORLD, host_group, _axes(launch, store), _settle(launch, host_group)
    _, host_group, host_axes, launch = _formed
    placement.check(launch, settings)
    device = placement.device_of(settings, launch)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    watchdog.start_up_is_over()
    return World(
        device,
        rank=launch.rank,
        size=launch.size,
        local_rank=launch.local_rank or 0,
        local_size=launch.local_size or 1,
        node_rank=launch.node_rank or 0,
        store=store,
        host_group=host_group,
        host_axes=host_axes,
        pulse=watchdog.pulse,
        on_fault=watchdog.report,
    )


def grid(size: int) -> list[int]:
    """Factors of `size` that are short rings, as far as it has any."""
    if size <= _LONGEST_RING:
        return [size]
    side = next((n for n in range(_LONGEST_RING, 1, -1) if size % n == 0), None)
    return [size] if side is None else [side, *grid(size // side)]


def _axes(launch: Launch, store: Any) -> list[Any]:
    sides, axes, stride = grid(launch.size), [], 1
    for side in sides if len(sides) > 1 else ():
        position = launch.rank // stride % side
        line = dist.PrefixStore(f"axis {stride}/{launch.rank - position * stride}", store)
        # Not new_group, which every rank would have to call for every line of the grid.
        axes.append(dist.ProcessGroupGloo(line, position, side, NEVER))
        stride *= side
    return axes


def _settle(launch: Launch, host_group: Any) -> Launch:
    """Fill in what the launcher has not said, and take this rank's share of its machine's threads."""
    machine, cpus = socket.gethostname(), placement.own_cpus()
    world = World(torch.device("cpu"), launch.rank, launch.size, host_group=host_group)
    everyone = world.all_gather((machine, cpus, launch.node_rank), "placement")
    if "OMP_NUM_THREADS" not in os.environ:
        # A launcher may have bound each rank to cores of its own.
        sharing = sum(name == machine and bool(theirs & cpus) for name, theirs, _ in everyone)
        torch.set_num_threads(placement.thread_share(sharing))
    nodes = [name if node_rank is None else node_rank for name, _, node_rank in everyone]
    own, distinct = nodes[launch.rank], list(dict.fromkeys(nodes))
    return replace(
        launch,
        local_rank=nodes[: launch.rank].count(own) if launch.local_rank is None else launch.local_rank,
        local_size=launch.local_size or nodes.count(own),
        node_rank=distinct.index(own) if launch.node_rank is None else launch.node_rank,
        nodes=launch.nodes or (len(distinct) if launch.local_size in (None, nodes.count(own)) else None),
    )


def keep_to_loopback() -> None:
    """Gloo would otherwise listen at the address of the machine's name."""
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def leave() -> None:
    global _formed
    _formed = None
    if dist.is_initialized():
        dist.destroy_process_group()
