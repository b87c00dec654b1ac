"""`TaskModule.all_gather`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from structlit.errors import ConfigurationError

if TYPE_CHECKING:
    from structlit.run.run import Run


def all_gather(run: "Run", data: Any, sync_grads: bool) -> Any:
    world = run.world
    if isinstance(data, Mapping):
        return {key: all_gather(run, item, sync_grads) for key, item in data.items()}
    if isinstance(data, list | tuple):
        items = [all_gather(run, item, sync_grads) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if not isinstance(data, torch.Tensor | np.ndarray | np.generic | int | float):
        return data
    tensor = torch.as_tensor(data, device=world.device)
    if world.size == 1:
        return tensor
    refuse_after_failure(run, "all_gather")
    if run.window is not None and not run.window.even:
        raise ConfigurationError(
            "all_gather was called in a step where the ranks have batches of different sizes, or some have none. "
            "Train with drop_last=True; in evaluation, log a torchmetrics object or gather at the epoch's end."
        )
    # Unequal shapes would abort the process inside the backend, with no Python error.
    shapes = world.all_gather(tuple(tensor.shape), "all_gather")
    if len(set(shapes)) > 1:
        raise ConfigurationError(f"all_gather needs one shape on all ranks, but got {shapes}. Pad them to one length.")
    return world.stack_tensor(tensor if sync_grads else tensor.detach(), "all_gather")


def refuse_after_failure(run: "Run", call: str) -> None:
    if run.failure is not None and run.world.size > 1:
        raise ConfigurationError(f"{call} needs every rank, so it cannot be used after one has failed.")
