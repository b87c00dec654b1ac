"""The number formats of weights, batches and arithmetic."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
from torch import nn

from structlit.devices import device_for
from structlit.errors import ConfigurationError, NonFiniteError
from structlit.metrics.objects import is_metric
from structlit.utils.torch_private import convert_own_tensors
from structlit.utils.types import StateDict

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_TRUE = {"bf16-true": torch.bfloat16, "64-true": torch.float64}
_COLLAPSED = 2.0**-24
"""Scaled by less than the smallest fp16 number, a finite gradient cannot be what overflows."""
_NOTHING = contextlib.nullcontext()


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        wanted = _TRUE.get(name) or _AUTOCAST.get(name)
        if wanted is not None and not device_for(device).supports(wanted):
            raise ConfigurationError(
                f'precision="{name}", but this device, {device_for(device).name}, has no '
                f'{str(wanted).removeprefix("torch.")}. Use "32-true" or "16-mixed", or gpus=0 to run on the CPU.'
            )
        self.name = name
        self.dtype = _TRUE.get(name)
        """What weights and floating-point batches are cast to, if anything."""
        self.autocast_dtype = _AUTOCAST.get(name)
        self.scaler = torch.amp.GradScaler(device.type) if name == "16-mixed" else None
        self._device_type = device.type
        if self.scaler is not None:
            # Makes the scale now, for a rank that has no loss in its first step.
            self.scaler.scale(torch.zeros((), device=device))

    def convert(self, module: nn.Module) -> None:
        if self.dtype is None:
            return
        for part in module.modules():
            # A running sum in bfloat16 stops growing at 256, so metric objects never go down.
            if not is_metric(part):
                convert_own_tensors(part, lambda t: t.to(self.dtype) if t.is_floating_point() else t)
            elif self.dtype == torch.float64:
                part.set_dtype(torch.float64)

    def context(self, cache: bool = True) -> AbstractContextManager[object]:
        """The context that a step runs in. Without `cache`, weights may be updated inside it."""
        if self.autocast_dtype is not None:
            return torch.autocast(self._device_type, self.autocast_dtype, cache_enabled=cache)
        return _NOTHING if self.dtype is None else _default_dtype(self.dtype)

    def outside(self) -> AbstractContextManager[object]:
        """For a backward pass or an update that a step asks for from inside `context`."""
        return _NOTHING if self.autocast_dtype is None else torch.autocast(self._device_type, enabled=False)

    def check_scale(self, step: int) -> None:
        """The scaler skips a step with a non-finite gradient and halves its scale, for ever if they all are."""
        if self.scaler is not None and self.scaler.get_scale() < _COLLAPSED:
            raise NonFiniteError(
                f"By step {step} the fp16 loss scale has collapsed: the gradient is non-finite at any scale, so the "
                'steps are all being skipped. Look for a sqrt, log or division at 0, or use precision="bf16-mixed".'
            )

    def state_dict(self) -> StateDict:
        return {} if self.scaler is None else self.scaler.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        if self.scaler is not None and state:
            self.scaler.load_state_dict(state)


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
