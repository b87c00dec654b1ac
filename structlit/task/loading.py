"""Putting a checkpoint's weights into a module."""

import inspect
import os
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from structlit.checkpoint.average import use_average
from structlit.checkpoint.read import read_checkpoint
from structlit.errors import CheckpointError
from structlit.hparams import Hyperparameters
from structlit.storage import Location
from structlit.strategies.materialise import materialise
from structlit.weights import clean_name


def set_weights(module: nn.Module, weights: Mapping[str, Any], source: object, strict: bool = True) -> None:
    """Load weights, or raise before any has changed."""
    current = module.state_dict()
    own_name = {clean_name(name): name for name in current}
    missing = [name for name in own_name if name not in weights]
    unused = [name for name in weights if name not in own_name]
    reshaped = [f"{name} ({a} there, {b} here)" for name, (a, b) in other_shapes(module, current, weights).items()]
    problems = {"of another shape": reshaped} | ({"missing": missing, "not in the module": unused} if strict else {})
    if found := [f"{kind}: {some(names)}" for kind, names in problems.items() if names]:
        raise CheckpointError(
            f"The weights in {source} do not fit {type(module).__name__}; {'; '.join(found)}. Build the module as it "
            "was built then, or load the parts that fit with module.load_weights(url)."
        )
    renamed = OrderedDict((own_name[name], value) for name, value in weights.items() if name in own_name)
    renamed._metadata = getattr(weights, "_metadata", None)  # type: ignore[attr-defined]
    module.load_state_dict(renamed, strict=False)


def other_shapes(
    module: nn.Module, current: Mapping[str, Any], weights: Mapping[str, Any]
) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
    """The stored and the present shape of each weight that cannot be loaded because they differ."""
    # A layer with a loader of its own, such as a quantisation observer, may resize its buffers.
    elastic = {
        f"{prefix}.{name}".lstrip(".")
        for prefix, part in module.named_modules(remove_duplicate=False)
        if type(part)._load_from_state_dict is not nn.Module._load_from_state_dict and not isinstance(part, _NormBase)
        for name in part._buffers
    }
    found = {}
    for own, here in current.items():
        there = weights.get(clean_name(own))
        if not (isinstance(there, torch.Tensor) and isinstance(here, torch.Tensor)) or own in elastic:
            continue
        if not nn.parameter.is_lazy(here) and there.shape != here.shape:
            found[clean_name(own)] = tuple(there.shape), tuple(here.shape)
    return found


def some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def build(
    cls: Any, url: "str | os.PathLike[str]", strict: bool, options: dict[str, Any] | None, overrides: dict[str, Any]
) -> Any:
    folder = Location.of(url, options)
    state = read_checkpoint(folder, weights_only=True).state()
    use_average(state)
    stored, signature = state.get("hyper_parameters", {}), inspect.signature(cls.__init__)
    takes_any = (
        any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()) and cls.__init__ is not nn.Module.__init__
    )
    if state.get("hparams_name") in signature.parameters:
        inner = {name: value for name, value in overrides.items() if name in stored.keys() - signature.parameters}
        overrides = {name: value for name, value in overrides.items() if name not in inner}
        stored = {state["hparams_name"]: Hyperparameters(stored | inner)}
    arguments = {name: value for name, value in stored.items() if takes_any or name in signature.parameters} | overrides
    needed = [
        p.name
        for p in list(signature.parameters.values())[1:]
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        and (p.default is p.empty or p.name in state.get("unsaved_hyper_parameters", ()))
        and p.name not in arguments
    ]
    if needed:
        raise CheckpointError(
            f"{cls.__name__} needs {', '.join(needed)}, which {folder} does not hold. Pass {needed[0]}=... to "
            "load_from_checkpoint, or call self.save_hyperparameters() in __init__ to store plain values."
        )
    module = cls(**arguments)
    module._configure_model_once()
    materialise(module, torch.device("cpu"))
    module.on_load_checkpoint(state)
    set_weights(module, state["state_dict"], folder, strict)
    return module
