"""Deciding where a call runs: here, in the job that a launcher has started, or in workers of our own."""

from typing import Any

import torch

from structlit.distributed import World
from structlit.launch import group
from structlit.launch.job import Job
from structlit.launch.placement import device_of, job_size, launched_as


def launch(job: Job, needs_process_group: bool) -> Any:
    settings = job.settings
    if placement := launched_as(settings):
        return job.execute(group.join(placement, device_of(settings, placement.local_rank)))
    if job_size(settings) > 1 or needs_process_group:
        from structlit.launch.supervisor import supervise

        return supervise(job)
    device = device_of(settings, 0)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return job.execute(World(device))
