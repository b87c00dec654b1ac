"""Optimizer state keyed by parameter name, so that it means the same under every strategy."""

from collections.abc import Callable, Mapping

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from structlit.distributed.dtensor import is_distributed
from structlit.errors import CheckpointError
from structlit.optim.configure import Scheduler
from structlit.optim.managed import parameters_of
from structlit.utils.types import StateDict
from structlit.utils.weights import clean_name

KERNEL_OPTIONS = ("fused", "foreach", "capturable")
"""These say how this machine computes, not what, so a checkpoint does not override them."""


def parameter_names(module: nn.Module, optimizer: Optimizer) -> list[str]:
    """In the optimizer's order. A tensor from outside the module is named by its place."""
    names = {id(parameter): clean_name(name) for name, parameter in module.named_parameters()}
    parameters = parameters_of(optimizer)
    return [names.get(id(parameter), f"#{index}") for index, parameter in enumerate(parameters)]


def optimizer_state(module: nn.Module, optimizer: Optimizer) -> StateDict:
    names, state = parameter_names(module, optimizer), optimizer.state_dict()
    parameters = parameters_of(optimizer)
    return state | {
        "state": {names[key] if isinstance(key, int) else key: dict(own) for key, own in state["state"].items()},
        "param_groups": [group | {"params": [names[i] for i in group["params"]]} for group in state["param_groups"]],
        # No state_dict of the module holds these, and they are trained all the same.
        "outside": {name: p.detach() for name, p in zip(names, parameters, strict=True) if name.startswith("#")},
    }


def load_optimizer_state(
    module: nn.Module,
    optimizer: Optimizer,
    state: StateDict,
    keeps: Callable[[torch.Tensor], bool],
    weights: Mapping[str, object],
) -> None:
    """Load the state of the parameters that this rank `keeps`. `weights` are those that were saved with it."""
    _add_later_groups(module, optimizer, state["param_groups"])
    names = parameter_names(module, optimizer)
    parameters = parameters_of(optimizer)
    place = {name: index for index, name in enumerate(names)}
    current = optimizer.state_dict()["param_groups"]
    saved = [sorted(group["params"]) for group in state["param_groups"]]
    now = [sorted(names[index] for index in group["params"]) for group in current]
    if saved != now:
        odd = sorted({n for g in saved for n in g} ^ set(names))
        found = f"{len(odd)} parameters, such as {odd[0]!r}, are in one only" if odd else "they are grouped differently"
        raise CheckpointError(
            f"The checkpoint's optimizer does not match the one that configure_optimizers returns: {found}. "
            "Restore the optimizer's set-up, or start from the weights alone with module.load_weights(url)."
        )
    groups = [
        group | stored | {key: group[key] for key in ("params", "param_names", *KERNEL_OPTIONS) if key in group}
        for group, stored in zip(current, state["param_groups"], strict=True)
    ]
    own = {
        place.get(name, name): value
        for name, value in state["state"].items()
        if name not in place or keeps(parameters[place[name]])
    }
    rest = {key: value for key, value in state.items() if key != "outside"}
    optimizer.load_state_dict(rest | {"state": own, "param_groups": groups})
    for index, (name, parameter) in enumerate(zip(names, parameters, strict=True)):
        if index in own:
            same_format = getattr(weights.get(name), "dtype", parameter.dtype) == parameter.dtype
            _restore_format(optimizer.state[parameter], own[index] if same_format else {}, parameter)
    with torch.no_grad():
        for name, value in state.get("outside", {}).items():
            parameters[place[name]].copy_(value)


def _restore_format(loaded: StateDict, saved: StateDict, parameter: torch.Tensor) -> None:
    """torch casts what it loads to the parameter's dtype, and leaves it in the file's memory format.

    The first would round an optimizer's float32 state of a bfloat16 weight. The second breaks the fused kernels, which
    walk through a parameter and its moments in one order.
    """
    for key, value in loaded.items():
        if not isinstance(value, torch.Tensor) or key == "step":
            continue
        if isinstance(saved.get(key), torch.Tensor) and saved[key].dtype != value.dtype:
            value = saved[key].to(value.device, copy=True)
        is_moment = value.shape == parameter.shape and value.layout == torch.strided and not is_distributed(value)
        if is_moment and value.stride() != parameter.stride():
            value = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)
        loaded[key] = value


def _add_later_groups(module: nn.Module, optimizer: Optimizer, saved: list[StateDict]) -> None:
    """Groups that a hook added during the saved run, as fine-tuning does when it unfreezes layers."""
    parameters = {clean_name(name): parameter for name, parameter in module.named_parameters()}
    present = set(parameter_names(module, optimizer))
    for group in saved[len(optimizer.param_groups) :]:
        if all(name in parameters and name not in present for name in group["params"]):
            optimizer.add_param_group({"params": [parameters[name] for name in group["params"]]})


def scheduler_state(scheduler: Scheduler) -> StateDict:
    """A scheduler that holds another, as a warm-up may hold what follows it, has that object in its `state_dict`."""
    state = scheduler.state_dict()
    return {key: scheduler_state(value) if isinstance(value, LRScheduler) else value for key, value in state.items()}


def load_scheduler_state(scheduler: Scheduler, state: StateDict) -> None:
    inner = {key: value for key, value in scheduler.state_dict().items() if isinstance(value, LRScheduler)}
    for key in inner.keys() & state.keys():
        load_scheduler_state(inner[key], state[key])
    scheduler.load_state_dict(state | inner)
