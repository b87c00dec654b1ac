"""Activation checkpointing in place, so that no wrapper gets into the names of the weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.checkpoint import checkpoint


def apply(parts: list[nn.Module]) -> Callable[[], None]:
    """Returns the function that undoes it."""
    own = {part: vars(part).get("forward") for part in parts}
    for part in parts:
        vars(part)["forward"] = _Recomputed(part)

    def undo() -> None:
        for part, forward in own.items():
            vars(part).pop("forward", None)
            if forward is not None:
                vars(part)["forward"] = forward

    return undo


class _Recomputed:
    def __init__(self, part: nn.Module) -> None:
        self._forward = part.forward
        self._norms = [layer for layer in part.modules() if isinstance(layer, _NormBase) and layer.track_running_stats]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        contexts: dict[str, Any] = {"context_fn": lambda: (nullcontext(), self._same_statistics())}
        # Packed, so that none of the user's keywords is taken for one of `checkpoint`'s.
        return checkpoint(self._run, args, kwargs, use_reentrant=False, **(contexts if self._norms else {}))

    def _run(self, args: Any, kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)

    @contextmanager
    def _same_statistics(self) -> Iterator[None]:
        """The second run must not count the batch again."""
        kept = [dict(layer._buffers) for layer in self._norms]
        for layer in self._norms:
            layer._buffers.update(
                {name: buffer.clone() for name, buffer in layer._buffers.items() if buffer is not None}
            )
        try:
            yield
        finally:
            for layer, buffers in zip(self._norms, kept, strict=True):
                layer._buffers.update(buffers)
