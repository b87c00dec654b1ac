"""Letting a `reset_parameters` method set weights that are sharded already."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from structlit.distributed.dtensor import is_distributed, rows_of, whole


class WholeWeights(TorchFunctionMode):
    """Stands a whole tensor in for each sharded one that is touched, for as long as it is in use.

    On the shards themselves, every rank would draw the same rows, and `weight[0].zero_()` would change a copy.
    """

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[int, tuple[Any, torch.Tensor, int]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        wanted = {id(item): item for item in tree_leaves((args, kwargs)) if is_distributed(item)}
        if wanted.keys() - self._open.keys():
            for key, (_, tensor, users) in list(self._open.items()):
                if key not in wanted and _users(tensor) == users:
                    self._close(key)
            for key, sharded in wanted.items():
                if key not in self._open:
                    tensor = whole(sharded).clone().requires_grad_(sharded.requires_grad)
                    self._open[key] = sharded, tensor, _users(tensor)
        args, kwargs = tree_map(lambda item: self._open[id(item)][1] if id(item) in wanted else item, (args, kwargs))
        result = function(*args, **(kwargs or {}))
        # An in-place call returns its tensor, which the caller must know as the sharded one.
        return next((self._open[key][0] for key in wanted if result is self._open[key][1]), result)

    def _close(self, key: int) -> None:
        sharded, tensor, _ = self._open.pop(key)
        sharded._local_tensor.detach().copy_(tensor.detach()[slice(*rows_of(sharded))])
        sharded.requires_grad = tensor.requires_grad

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for key in list(self._open):
            self._close(key)


def _users(tensor: torch.Tensor) -> int:
    """It grows with each view of the tensor that is alive."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
