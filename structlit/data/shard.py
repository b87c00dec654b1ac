"""Sharing out a stream among ranks and loader workers."""

from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset, get_worker_info

from structlit import rng
from structlit.data.draws import SourceDraws
from structlit.data.feed import tell_epoch
from structlit.data.transfer import copied

T = TypeVar("T")
_AHEAD = 32
"""Items read at a time, because forking the generators for each would be slow."""


def shard(stream: Iterable[T]) -> IterableDataset[T]:
    """Wrap a stream that every rank and worker would read whole, so that each item goes to exactly one of them.

    Each still iterates over all of `stream`, so keep it cheap (file names, undecoded records) and do heavy
    work in `collate_fn`. The batches are those of one process, and a run resumes on any number of processes.
    """
    return ShardedStream(stream)


class ShardedStream(IterableDataset[Any]):
    def __init__(self, stream: Iterable[Any]) -> None:
        self.stream = stream
        self.place(0, 1, block=1, skip=0, seed=0, device=rng.CPU)

    def place(self, rank: int, ranks: int, *, block: int, skip: int, seed: int, device: torch.device) -> None:
        """After `skip` items, deal blocks of `block` items to the ranks in turn."""
        self._rank, self._ranks, self._block, self._skip, self._seed = rank, ranks, block, skip, seed
        self._device = device

    def set_epoch(self, epoch: int) -> None:
        tell_epoch(self.stream, epoch)

    def __iter__(self) -> Iterator[Any]:
        # A forked worker cannot use an accelerator.
        device = rng.CPU if get_worker_info() else self._device
        # An iterator cannot be read again, as below, so for it the device is seeded from the start.
        draws = SourceDraws(device, since=0 if isinstance(self.stream, Iterator) else None)
        for number, mine in enumerate(self._shares(draws)):
            if draws.since == number > 0:
                # The stream has just drawn training's numbers, which differ between ranks.
                yield from chain.from_iterable(islice(self._shares(SourceDraws(device, since=0)), number, None))
                return
            yield from mine

    def _shares(self, draws: SourceDraws) -> Iterator[list[Any]]:
        """This reader's items among each `_AHEAD` of the stream."""
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        turn, turns, items = worker * self._ranks + self._rank, workers * self._ranks, None
        for number in count():
            mine, read = [], 0
            # The same random draws in every reader, without which their shares would overlap.
            with draws.read(number, rng.derive(self._seed, number)):
                items = enumerate(self.stream, -self._skip) if items is None else items
                for place, item in islice(items, _AHEAD):
                    read += 1
                    if place >= 0 and place // self._block % turns == turn:
                        mine.append(copied(item))
            yield mine
            if read < _AHEAD:
                return
