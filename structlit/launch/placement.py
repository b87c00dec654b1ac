"""Which processes a job has, which of them this one is, and what it runs on."""

import os
from dataclasses import replace

import torch
import torch.distributed as dist

from structlit.devices import accelerator_count, accelerator_type, device_for
from structlit.errors import ConfigurationError
from structlit.launch.launchers import Launch, detect, env_int
from structlit.settings import Settings, selection


def local_processes(settings: Settings) -> int:
    return selection(settings).processes


def job_size(settings: Settings) -> int:
    launch = launched_as(settings)
    return launch.size if launch else local_processes(settings) * own_nodes(settings)


def launched_as(settings: Settings) -> Launch | None:
    """This process's place, if a launcher has started it as one rank of a job."""
    launch = detect()
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
        if launch is None or (launch.rank, launch.size) != (rank, size):
            launch = Launch("the process group", rank, size)
    elif launch is None or _is_one_task_per_node(launch, settings):
        return None
    check(launch, settings)
    return launch


def _is_one_task_per_node(launch: Launch, settings: Settings) -> bool:
    """Whether SLURM has given each node one task, which is to start that node's workers."""
    wants_workers = local_processes(settings) > 1 or settings.max_restarts > 0
    return launch.name == "SLURM" and (launch.size == 1 or (launch.local_size == 1 and wants_workers))


def check(launch: Launch, settings: Settings) -> None:
    """Refuse settings that contradict the launcher, as far as it has said."""
    if settings.num_nodes and launch.nodes not in (None, settings.num_nodes):
        raise ConfigurationError(
            f"num_nodes={settings.num_nodes}, but {launch.name} has {launch.nodes}. "
            "Make them equal, or leave num_nodes out."
        )
    chosen = selection(settings)
    if chosen.argument is None or (chosen.value == "all" and _bound_to_one_gpu(launch)):
        return
    count, name = chosen.processes, chosen.argument
    asked = f"{name}={chosen.value!r} asks for {count} processes on each node"
    if launch.local_size not in (None, count):
        found = f"{launch.local_size} on this one"
    elif launch.size % count or settings.num_nodes not in (None, launch.size // count):
        found = f"{launch.size} in all" + (f" for num_nodes={settings.num_nodes}" if settings.num_nodes else "")
    else:
        return
    raise ConfigurationError(f"{asked}, but {launch.name} has {found}. Make them equal, or leave {name} out.")


def own_nodes(settings: Settings) -> int:
    """How many nodes a job has whose workers we start ourselves."""
    launch = detect()
    if launch is None or launch.size <= 1:
        return settings.num_nodes or 1
    check(replace(launch, size=launch.size * local_processes(settings), local_size=None), settings)
    return launch.size


def own_node_rank(nodes: int) -> int:
    if nodes == 1:
        return 0
    launch = detect()
    rank = launch.rank if launch and launch.size > 1 else env_int("NODE_RANK")
    if rank is None or rank >= nodes:
        raise ConfigurationError(
            f"num_nodes={nodes}, but NODE_RANK is {'not set' if rank is None else rank}. Run the script once on each "
            f"node with NODE_RANK from 0 to {nodes - 1}, MASTER_ADDR and MASTER_PORT, or start it with srun, torchrun "
            "or mpirun."
        )
    return rank


def _bound_to_one_gpu(launch: Launch) -> bool:
    """SLURM can give each task a GPU of its own, which is then all that the task sees."""
    return launch.name == "SLURM" and accelerator_count() == 1


def device_of(settings: Settings, launch: Launch) -> torch.device:
    chosen, kind = selection(settings), accelerator_type()
    if not chosen.ids or kind is None:
        return torch.device("cpu")
    first = torch.device(kind, 0)
    if launch.size > 1 and not device_for(first).serves_several_ranks:
        if chosen.argument is None and settings.accelerator == "auto":
            return torch.device("cpu")
        raise ConfigurationError(
            f"This job has {launch.size} ranks, but a device of type {kind} serves only one. Use gpus=0, for the CPU."
        )
    if _bound_to_one_gpu(launch):
        return first
    ids = chosen.ids if chosen.argument else range(accelerator_count())
    if (launch.local_size or 1) > len(ids):
        raise ConfigurationError(
            f"{launch.name} has {launch.local_size} processes on this node, but there are {len(ids)} GPUs. "
            "Start one process for each GPU, or use gpus=0 to run on the CPU."
        )
    return torch.device(kind, ids[launch.local_rank or 0])


def own_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def threads_per_rank(sharing: int) -> int:
    """The threads for each of `sharing` ranks that run on this process's CPUs. Never more than it has now."""
    return max(min(torch.get_num_threads(), len(own_cpus()) // sharing), 1)
