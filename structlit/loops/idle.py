"""A rank with no batch in a round: it joins the collectives with weight zero and leaves no trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from structlit.data.feed import Feed
from structlit.devices import rng
from structlit.run.run import Run
from structlit.task.snapshot import ModuleSnapshot
from structlit.utils.tree import map_tensors


def stand_in(run: Run, feed: Feed, loader_index: int = 0) -> Any:
    with rng.forked(run.world.device):
        batch = feed.stand_in()[0]
        return batch if run.prepare_batch is None else run.prepare_batch(batch, loader_index)


def emptied(batch: Any) -> Any:
    """The batch with no samples, for hooks. They must run on every rank, as they may change weights or rates."""
    return map_tensors(batch, lambda t: t[:0] if isinstance(t, torch.Tensor) and t.ndim else t)


@contextmanager
def standing_in(run: Run) -> Iterator[None]:
    """Undo what a step on a stand-in does to buffers, metric objects, meters and generators."""
    # Synced statistics come from the other ranks' batches, and stay.
    traces = ModuleSnapshot(run.module, leave_out=() if run.batchnorm is None else run.batchnorm.layers)
    traces.note()
    if run.batchnorm is not None:
        run.batchnorm.standing_in = True
    run.strategy._standing_in = True
    try:
        with rng.forked(run.world.device):
            yield
    finally:
        run.strategy._standing_in = False
        if run.batchnorm is not None:
            run.batchnorm.standing_in = False
        traces.undo()
        run.meters.discard()
