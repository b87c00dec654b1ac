"""A module's weights, under names that no wrapper changes."""

from collections import OrderedDict

from torch import nn

from structlit.utils.types import StateDict

# These get into the keys of a submodule that the user has compiled or wrapped.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def clean_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def weights_of(module: nn.Module) -> StateDict:
    """The module's `state_dict`, without any wrapper's prefix."""
    raw = module.state_dict()
    weights = OrderedDict((clean_name(name), value) for name, value in raw.items())
    # Each submodule's version, where torch keeps one. `load_state_dict` does without.
    weights._metadata = {clean_name(n): v for n, v in getattr(raw, "_metadata", {}).items()}  # type: ignore[attr-defined]
    return weights
