"""The one order of an epoch's indices that all ranks share, from the user's own sampler."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from structlit.data.feed import FeedContext, length_of, tell_epoch
from structlit.errors import ConfigurationError

_STATELESS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    DistributedSampler,
    range,
    list,
)


def chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


class Order:
    """Batches of indices, by epoch. A loader that does no batching has one index in each."""

    def __init__(self, loader: DataLoader[Any], context: FeedContext) -> None:
        self._context = context
        self._loader = loader
        batcher: Any = loader.batch_sampler
        self.batch_size: int | None = None
        """None when a batch sampler of the user's forms the batches."""
        self.drop_last = False
        self._sampler: Any = batcher
        if batcher is None:
            self._sampler, self.batch_size = loader.sampler, 1
        elif type(batcher) is BatchSampler:
            self._sampler, self.batch_size, self.drop_last = batcher.sampler, batcher.batch_size, batcher.drop_last
        self._samplers = [self._sampler]
        while (inner := getattr(self._samplers[-1], "sampler", None)) is not None and inner is not self._samplers[-1]:
            self._samplers.append(inner)

        self._stride, self._total = 1, length_of(self._sampler)
        self.per_rank = False
        """Whether the sampler already gives each rank a share of its own."""
        if type(self._sampler) is DistributedSampler and self._sampler.num_replicas == context.world.size:
            self._unpad()
        elif context.world.size > 1:
            self.per_rank = any(_shards(sampler) for sampler in self._samplers)
        self._passes = 0
        generators = {loader.generator, *(getattr(s, "generator", None) for s in self._samplers)}
        self._generators = [g for g in generators if isinstance(g, torch.Generator)]
        self._states: list[torch.Tensor] = []

    def _unpad(self) -> None:
        """Deal as a DistributedSampler does, without the repeats that it adds to even out the ranks."""
        sampler = self._sampler = self._samplers[0] = copy.copy(self._sampler)
        self._total = min(sampler.total_size, len(sampler.dataset))
        self._stride = sampler.num_replicas if self._context.training else 1
        sampler.num_replicas, sampler.rank, sampler.drop_last = 1, 0, False
        sampler.num_samples = sampler.total_size = len(sampler.dataset)

    def count(self) -> int | None:
        """Batches in an epoch."""
        if self._total is None or self.batch_size is None:
            return self._total
        return self._total // self.batch_size if self.drop_last else -(-self._total // self.batch_size)

    def batches(self, epoch: int, skip: int) -> tuple[Iterator[list[Any]], list[Any]]:
        """The epoch's batches after its first `skip` indices, and its first few indices, by which to know it."""
        self._catch_up(epoch)
        items = self._items(epoch)
        head = list(islice(items, 16))
        items = chain(head, items)
        if self.batch_size is None:
            return _after(items, skip), head
        items = islice(items, skip, None)
        if self._stride == 1 and not self.drop_last:
            return chunks(items, self.batch_size), head
        return self._form(items, self.batch_size), head

    def _form(self, indices: Iterator[Any], size: int) -> Iterator[list[Any]]:
        for chunk in chunks(indices, size * self._stride):
            if self.drop_last and len(chunk) < size * self._stride:
                return
            if self._stride == 1:
                yield chunk
            else:
                yield from filter(None, (chunk[rank :: self._stride] for rank in range(self._stride)))

    def _catch_up(self, epoch: int) -> None:
        """Bring a sampler with a generator or counter of its own to where `epoch` passes would have left it."""
        if self._passes == 0 or epoch < self._passes:
            self._passes = 0
            self._states = [
                torch.Generator(g.device).manual_seed(g.initial_seed()).get_state() for g in self._generators
            ]
        known = all(type(sampler) in _STATELESS for sampler in self._samplers)
        if (self._generators or not known) and self._total is not None:
            with self._context.world.long_task():
                for past in range(self._passes, epoch):
                    for _ in self._items(past):
                        pass
        self._passes = epoch + 1

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        """The user's generators in the state that this order left them in, as other loaders may share them."""
        theirs = [generator.get_state() for generator in self._generators]
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
        try:
            yield
        finally:
            self._states = [generator.get_state() for generator in self._generators]
            for generator, state in zip(self._generators, theirs, strict=True):
                generator.set_state(state)

    def _items(self, epoch: int) -> Iterator[Any]:
        items = chain.from_iterable(self._blocks(epoch))
        return islice(items, self._total) if type(self._sampler) is DistributedSampler else items

    def _blocks(self, epoch: int) -> Iterator[list[Any]]:
        # In blocks, because a sampler may be endless, and forking the generators for each index would be slow.
        size, iterator, number = 1024 if self.batch_size is None else 65536, None, 0
        while True:
            with self._context.own_draws("order", epoch, number), self._own_generators():
                iterator = self._begin(epoch) if iterator is None else iterator
                items = islice(iterator, size)
                block = list(map(_indices, items) if self.batch_size is None else items)
            yield block
            if len(block) < size:
                return
            number += 1

    def _begin(self, epoch: int) -> Iterator[Any]:
        for sampler in self._samplers:
            tell_epoch(sampler, epoch)
        if self._loader.generator is not None:
            draw_base_seed(self._loader, epoch)
        return iter(self._sampler)


def draw_base_seed(loader: DataLoader[Any], epoch: int) -> None:
    """Make the draw that `iter(loader)` makes, so that later draws equal a plain loop's."""
    if epoch == 0 or not loader.persistent_workers:
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)


def _indices(batch: Any) -> list[Any]:
    if not isinstance(batch, Iterable):
        raise ConfigurationError(f"batch_sampler yielded {batch!r}, not a list of indices. Pass it as sampler instead.")
    return batch.tolist() if hasattr(batch, "tolist") else list(batch)


def _after(batches: Iterator[list[Any]], skip: int) -> Iterator[list[Any]]:
    for batch in batches:
        if skip < len(batch):
            yield batch[skip:]
        skip = max(skip - len(batch), 0)


def _shards(sampler: Any) -> bool:
    names = ("num_replicas", "world_size", "_num_replicas", "_world_size", "num_processes")
    return any(isinstance(count := getattr(sampler, name, None), int) and count > 1 for name in names)
