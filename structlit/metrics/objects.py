"""torchmetrics objects: copying their states, and merging those of several ranks.

torchmetrics takes seconds to import and is never imported here: its objects exist only if the user has done so.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import nn
from torch.distributed import ProcessGroup

from structlit.distributed import gather_ragged
from structlit.utils.types import StateDict

if TYPE_CHECKING:
    from torchmetrics import Metric

State = dict[str, StateDict]
"""For a metric and each metric inside it, by path: its states and its count of updates."""
_COUNT = "_update_count"
_SEEN = "_num_vals_seen"
"""What `Running` counts its updates in. torchmetrics does not register it as a state."""
_EXTREMES = ("min_val", "max_val")
"""What `MinMaxMetric` remembers from one `compute` to the next, across resets. Neither is registered."""
_FEW = 2**14


def is_metric(value: object) -> TypeGuard["Metric"]:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric)


def is_collection(value: object) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.MetricCollection)


def find_metrics(module: nn.Module) -> dict[str, Any]:
    """The metric objects in a module, or the metric itself and those inside it, by path."""
    return {path: part for path, part in module.named_modules() if is_metric(part)}


def copy_state(metrics: Mapping[str, "Metric"]) -> State:
    """All that a checkpoint needs."""
    return _copy_named(metrics, (_COUNT, _SEEN, *_EXTREMES))


def copy_updates(metrics: Mapping[str, "Metric"]) -> State:
    """What the updates since the last reset have left."""
    return _copy_named(metrics, (_COUNT, _SEEN))


def _copy_named(metrics: Mapping[str, "Metric"], others: tuple[str, ...]) -> State:
    return {
        path: {name: value for name in others if isinstance(value := vars(metric).get(name), int | torch.Tensor)}
        | {name: _copy(value) for name, value in live_states(metric).items()}
        for path, metric in metrics.items()
    }


def _copy(value: torch.Tensor | list[object]) -> torch.Tensor | list[object]:
    # Updates add to tensors in place, but only append to lists.
    return value.detach().clone() if isinstance(value, torch.Tensor) else list(value)


def on_device(state: State, device: torch.device | str) -> State:
    return {path: {name: _move(value, device, device) for name, value in own.items()} for path, own in state.items()}


def _move(value: object, device: torch.device | str, of_lists: torch.device | str) -> object:
    if isinstance(value, list):
        return [_move(item, of_lists, of_lists) for item in value]
    return value.detach().to(device, copy=True) if isinstance(value, torch.Tensor) else value


def set_state(metrics: Mapping[str, "Metric"], state: State) -> None:
    for path, metric in metrics.items():
        for name, value in state.get(path, {}).items():
            setattr(metric, name, value)
        metric._computed = None


def forget_results(module: nn.Module) -> None:
    """Before a hook that may call `compute`: a result that only some ranks have cached makes them skip its sync."""
    set_state(find_metrics(module), {})


def batch_value(metric: "Metric") -> torch.Tensor | None:
    """A copy of what its last `forward` returned, if that was one number."""
    value: object = metric._forward_cache
    return value.detach().clone() if isinstance(value, torch.Tensor) and value.ndim == 0 else None


def live_states(metric: "Metric") -> dict[str, torch.Tensor | list[object]]:
    """The metric's own states, not copied."""
    return {name: getattr(metric, name) for name in metric._defaults}


def counts(metric: "Metric") -> dict[str, int]:
    return {name: vars(metric)[name] for name in (_COUNT, _SEEN) if name in vars(metric)}


def set_merged(metrics: Mapping[str, "Metric"], states: list[State]) -> None:
    """Give each metric the state that it would have after seeing the data behind all of `states`."""
    for path, metric in metrics.items():
        devices = metric.device, "cpu" if metric.compute_on_cpu else metric.device
        parts: list[StateDict] = [
            {name: _move(value, *devices) for name, value in s[path].items()} for s in states if path in s
        ]
        used = [part for part in parts if part[_COUNT] or part.get(_SEEN)] or parts[:1]
        if not used:
            metric.reset()
            continue
        merged = {
            name: _merge([part[name] for part in used], metric._reductions[name], default)
            for name, default in metric._defaults.items()
        }
        set_state({path: metric}, {path: used[0] | merged | {_COUNT: sum(part[_COUNT] for part in used)}})


def _merge(values: list[Any], reduction: str | Callable[[torch.Tensor], object] | None, default: object) -> object:
    if len(values) == 1:
        return values[0]
    if isinstance(values[0], list):
        return [item for value in values for item in value]
    if getattr(reduction, "__name__", "") == "dim_zero_cat":
        return torch.cat([torch.atleast_1d(value) for value in values])
    if reduction is None and isinstance(default, torch.Tensor):
        values = [_as_declared(value, default.shape) for value in values]
    stacked = torch.stack(torch.broadcast_tensors(*values))
    return reduction(stacked) if callable(reduction) else stacked


def _as_declared(state: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """In torchmetrics 1.6, Pearson's means lose their one dimension between the first update and the second."""
    return state.view(shape) if state.ndim == 0 and shape.numel() == 1 else state


def counters(metric: "Metric") -> list[float] | None:
    """The metric's states as a few numbers that add up over ranks; None if they are of another kind, or many."""
    numbers: list[float] = []
    for part in find_metrics(metric).values():
        numbers.append(part._update_count)
        for name, default in part._defaults.items():
            state, summed = getattr(part, name), getattr(part._reductions[name], "__name__", "") == "dim_zero_sum"
            if not (summed and isinstance(state, torch.Tensor) and state.shape == getattr(default, "shape", None)):
                return None
            if state.is_complex() or len(numbers) + state.numel() > _FEW:
                return None
            numbers += state.flatten().tolist()
    return numbers


def from_counters(metric: "Metric", numbers: list[float]) -> State:
    rest, state = iter(numbers), State()
    for path, part in find_metrics(metric).items():
        state[path] = {_COUNT: int(next(rest))}
        for name in part._defaults:
            like = getattr(part, name)
            values = torch.tensor(list(islice(rest, like.numel())), dtype=torch.float64, device="cpu")
            # A rank that has seen nothing may still hold an integer zero where the others have floats.
            whole = like.is_floating_point() or bool((values == values.round()).all())
            state[path][name] = values.view(like.shape).to(like.dtype if whole else torch.float32)
    return state


def compute_merged(metric: "Metric", states: list[State]) -> object:
    """What the metric gives for all of `states`, with no collective and no change to the metric."""
    metrics = find_metrics(metric)
    own, syncs = copy_updates(metrics), [(part, part._to_sync) for part in metrics.values()]
    try:
        set_merged(metrics, states)
        for part, _ in syncs:
            part._to_sync = False
        return metric.compute()
    finally:
        set_state(metrics, own)
        for part, sync in syncs:
            part._to_sync = sync


@contextmanager
def safe_syncing(module: nn.Module) -> Iterator[None]:
    """For users who call `compute` themselves: torchmetrics' own gather aborts when a rank has seen no sample."""
    changed = [metric for metric in find_metrics(module).values() if metric.dist_sync_fn is None]
    for metric in changed:
        shapes = {getattr(default, "shape", torch.Size()) for default in metric._defaults.values()}
        stacks = None in metric._reductions.values() and len(shapes) == 1 and all(shapes)
        metric.dist_sync_fn = partial(_gather_unstacked, shapes.pop()) if stacks else gather_ragged
    try:
        yield
    finally:
        for metric in changed:
            metric.dist_sync_fn = None


def _gather_unstacked(shape: torch.Size, tensor: torch.Tensor, group: ProcessGroup | None = None) -> list[torch.Tensor]:
    """Merged states that have no reduction, such as Pearson's, are a stack. Each layer counts as one more rank."""
    parts = gather_ragged(_as_declared(tensor, shape), group)
    return [layer for part in parts for layer in (part.unbind() if part.shape[1:] == shape else [part])]
