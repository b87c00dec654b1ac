"""Which processes a job has, and which of them this one is."""

import os
from dataclasses import dataclass

import torch

from structlit.errors import ConfigurationError
from structlit.settings import Settings, gpu_ids


@dataclass(frozen=True)
class Placement:
    rank: int
    size: int
    local_rank: int
    local_size: int
    node_rank: int = 0


def local_processes(settings: Settings) -> int:
    return settings.processes or len(gpu_ids(settings)) or 1


def job_size(settings: Settings) -> int:
    placement = launched_as(settings)
    return placement.size if placement else local_processes(settings) * (settings.num_nodes or 1)


def device_of(settings: Settings, local_rank: int) -> torch.device:
    ids = gpu_ids(settings)
    if not ids:
        return torch.device("cpu")
    if not torch.cuda.device_count():
        return torch.device("mps")
    return torch.device("cuda", local_rank if settings.gpus is None else ids[local_rank])


def launched_as(settings: Settings) -> Placement | None:
    """This process's place, if a launcher has started it as one rank of a job."""
    if not {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys():
        return None
    rank, size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if (settings.processes or settings.gpus) and local_processes(settings) != local_size:
        raise ConfigurationError(
            f"The Engine asks for {local_processes(settings)} processes on each node, but the launcher started "
            f"{local_size}. Make them equal, or leave gpus and processes out."
        )
    return Placement(rank, size, local_rank, local_size, int(os.environ.get("GROUP_RANK", 0)))
