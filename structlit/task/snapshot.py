"""What a forward pass changes in a module, remembered so that it can be undone."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from structlit.metrics.objects import counts, find_metrics

_LARGE = 2**16


class ModuleSnapshot:
    """Buffers and metric objects. `note` is cheap enough for every step: large buffers are only watched."""

    def __init__(self, module: nn.Module, *, leave_out: Iterable[nn.Module] = (), copy_large: bool = True) -> None:
        left_out = set(map(id, leave_out))
        self._places = [
            (part._buffers, name)
            for part in module.modules()
            if id(part) not in left_out
            for name, buffer in part._buffers.items()
            if buffer is not None and name not in part._non_persistent_buffers_set
        ]
        self._largest = float("inf") if copy_large else _LARGE
        self._metrics = list(find_metrics(module).values())
        self._buffers: list[Any] = []
        self._small: list[tuple[list[torch.Tensor], list[torch.Tensor]]] = []
        """Buffers and their copies, by device and type. A mixed list would be copied with a kernel for each."""
        self._states: list[tuple[Any, dict[str, Any]]] = [(None, {})] * len(self._metrics)

    def note(self) -> None:
        if self._places:
            self._note_buffers()
        for index, metric in enumerate(self._metrics):
            values = [getattr(metric, name) for name in metric._defaults]
            stamp = (counts(metric), [(id(v), v._version if torch.is_tensor(v) else len(v)) for v in values])
            if stamp != self._states[index][0]:
                # A list only grows, so its length says all, and copying it at every step would be quadratic.
                state = [(v, v.detach().clone() if torch.is_tensor(v) else len(v)) for v in values]
                self._states[index] = stamp, dict(zip(metric._defaults, state, strict=True))

    def _note_buffers(self) -> None:
        buffers = [owner[name] for owner, name in self._places]
        if len(buffers) != len(self._buffers) or any(a is not b for a, b in zip(buffers, self._buffers, strict=True)):
            self._buffers = buffers
            real = [b for b in buffers if b is not None and not nn.parameter.is_lazy(b)]
            self._large, alike = [], defaultdict(list)
            for buffer in real:
                if buffer.numel() > self._largest or buffer.layout != torch.strided:
                    self._large.append(buffer)
                else:
                    alike[buffer.device, buffer.dtype].append(buffer.detach())
            self._small = [(small, [buffer.clone() for buffer in small]) for small in alike.values()]
        else:
            for small, copies in self._small:
                torch._foreach_copy_(copies, small)
        self._versions = [buffer._version for buffer in self._large]

    def undo(self) -> bool:
        """Go back to the last `note`. Returns False if a buffer that was only watched has changed."""
        for metric, (stamp, state) in zip(self._metrics, self._states, strict=True):
            for name, (value, kept) in state.items():
                setattr(metric, name, value[:kept] if isinstance(value, list) else kept.clone())
            vars(metric).update(stamp[0], _computed=None)
        if not self._places:
            return True
        for (owner, name), buffer in zip(self._places, self._buffers, strict=True):
            owner[name] = buffer
        for small, copies in self._small:
            torch._foreach_copy_(small, copies)
        return self._versions == [buffer._version for buffer in self._large]
