"""Putting a checkpoint's weights into a module."""

import inspect
import os
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from structlit.checkpoint.read import read_checkpoint
from structlit.errors import CheckpointError
from structlit.hparams import Hyperparameters
from structlit.storage import Location
from structlit.strategies.materialise import materialise

# These get into the keys of a submodule that the user has compiled or wrapped.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def clean_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def weights_of(module: nn.Module) -> dict[str, Any]:
    """The module's `state_dict`, without any wrapper's prefix."""
    raw = module.state_dict()
    weights = OrderedDict((clean_name(name), value) for name, value in raw.items())
    weights._metadata = {clean_name(n): v for n, v in getattr(raw, "_metadata", {}).items()}  # type: ignore[attr-defined]
    return weights


def set_weights(module: nn.Module, weights: Mapping[str, Any], source: object, strict: bool = True) -> None:
    """Load weights, or raise before any has changed."""
    current = module.state_dict()
    own_name = {clean_name(name): name for name in current}
    missing = [name for name in own_name if name not in weights]
    unused = [name for name in weights if name not in own_name]
    reshaped = [
        f"{name} ({tuple(weights[name].shape)} there, {tuple(current[own].shape)} here)"
        for name, own in own_name.items()
        if name in weights and other_shape(weights[name], current[own])
    ]
    problems = {"of another shape": reshaped} | ({"missing": missing, "not in the module": unused} if strict else {})
    if found := [f"{kind}: {_some(names)}" for kind, names in problems.items() if names]:
        raise CheckpointError(
            f"The weights in {source} do not fit {type(module).__name__}; {'; '.join(found)}. Build the module as it "
            "was built then, or load the parts that fit with module.load_weights(url)."
        )
    renamed = OrderedDict((own_name[name], value) for name, value in weights.items() if name in own_name)
    renamed._metadata = getattr(weights, "_metadata", None)  # type: ignore[attr-defined]
    module.load_state_dict(renamed, strict=False)


def other_shape(saved: Any, current: Any) -> bool:
    tensors = isinstance(saved, torch.Tensor) and isinstance(current, torch.Tensor)
    return tensors and not nn.parameter.is_lazy(current) and saved.shape != current.shape


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def build(
    cls: Any, url: "str | os.PathLike[str]", strict: bool, options: dict[str, Any] | None, overrides: dict[str, Any]
) -> Any:
    folder = Location.of(url, options)
    state = read_checkpoint(folder, weights_only=True).state()
    stored, signature = state.get("hyper_parameters", {}), inspect.signature(cls.__init__)
    takes_any = (
        any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()) and cls.__init__ is not nn.Module.__init__
    )
    if state.get("hparams_name") in signature.parameters:
        stored = {state["hparams_name"]: Hyperparameters(stored)}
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
