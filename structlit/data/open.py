"""Choosing the feed for whatever the user passed as a loader."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from structlit.data.feed import Feed, FeedContext
from structlit.data.indexed import IndexedFeed
from structlit.data.shard import ShardedStream
from structlit.data.stream import StreamFeed
from structlit.errors import ConfigurationError


def open_feed(loader: Any, context: FeedContext) -> Feed:
    """The feed over one loader. Every rank must call it."""
    check_loader(loader, context.name)
    if isinstance(loader, list | tuple | range):
        return IndexedFeed(DataLoader(loader, batch_size=None, collate_fn=_as_is), context, listed=True)  # type: ignore[arg-type]
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        if type(loader).__iter__ is DataLoader.__iter__:
            return IndexedFeed(loader, context)
        if context.world.size > 1 and not hasattr(loader.sampler, "num_replicas"):
            # A subclass's own iteration cannot be given indices, so each rank keeps its share of the batches.
            return StreamFeed(ShardedStream(loader), context)
    return StreamFeed(loader, context)


def open_training_feed(loaders: Any, context: FeedContext) -> Feed:
    return open_feed(loaders, context)


def open_evaluation_feeds(loaders: Any, context: FeedContext) -> list[tuple[str, Feed]]:
    """Each loader's feed, with the suffix that its metrics get."""
    if not is_several(loaders):
        return [("", open_feed(loaders, context))]
    items = list(loaders.values() if isinstance(loaders, Mapping) else loaders)
    if len(items) == 1:
        return [("", open_feed(items[0], context))]
    return [
        (f"/dataloader_idx_{index}", open_feed(loader, replace(context, name=f"{context.name} {index}")))
        for index, loader in enumerate(items)
    ]


def is_several(loaders: Any) -> bool:
    """Whether this is a collection of loaders, as against a list of batches."""
    if isinstance(loaders, Mapping):
        return bool(loaders)
    if not isinstance(loaders, list | tuple) or not loaders:
        return False
    if any(isinstance(item, DataLoader | IterableDataset) for item in loaders[:16]):
        return True
    # A batch such as [x, y] holds tensors; a list of batches such as [(x, y), (x, y)] holds tuples or dicts.
    return all(isinstance(item, list) and item and all(map(_is_whole_batch, item)) for item in loaders)


def _is_whole_batch(item: Any) -> bool:
    parts = list(item.values()) if isinstance(item, dict) else item if isinstance(item, tuple) else []
    return bool(parts) and all(isinstance(part, torch.Tensor) and part.ndim for part in parts)


def check_loader(loader: Any, name: str) -> None:
    kind = type(loader).__name__
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise ConfigurationError(f"The {name} is a {kind}, which gives samples. Wrap it in a DataLoader for batches.")
    if isinstance(loader, str | bytes | torch.Tensor | np.ndarray | Mapping) or not (
        isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    ):
        raise ConfigurationError(f"The {name} is a {kind}. Pass a DataModule, a DataLoader, or a list of batches.")
    if isinstance(loader, Iterator) and not inspect.isfunction(type(loader).__iter__):
        raise ConfigurationError(
            f"The {name} is a {kind}, which can be read only once, so a second epoch or a resumed run would find it "
            "used up. Pass an object whose __iter__ starts afresh, or a list."
        )


def _as_is(batch: Any) -> Any:
    return batch
