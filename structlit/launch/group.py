"""Forming the process groups of a job."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from structlit.distributed import World
from structlit.launch.placement import Placement

# The watchdog decides what a hang is. The backends cannot tell one from a long download on another rank.
_NEVER = timedelta(days=7)
_calls = 0
_host_group: tuple[Any, Any] = (None, None)


def join(placement: Placement, device: torch.device, store: Any = None) -> World:
    """Join the job, through `store` or else the launcher's variables. The groups last for later calls."""
    global _calls, _host_group
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=placement.rank, world_size=placement.size, timeout=_NEVER)
    if _host_group[0] is not dist.group.WORLD:
        _host_group = dist.group.WORLD, dist.new_group(backend="gloo", timeout=_NEVER)
    _calls += 1
    own_store = dist.PrefixStore(f"structlit/{_calls}", dist.distributed_c10d._get_default_store())
    return World(device, **vars(placement), store=own_store, host_group=_host_group[1])
