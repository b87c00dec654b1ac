"""Turning batches of indices into batches of samples, here or in worker processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate, get_worker_info

from structlit.data.feed import tell_epoch
from structlit.devices import rng

Task = tuple[list[Any], int, int]
"""A batch's indices, its epoch and its seed."""


class Loading:
    """Does the work of one DataLoader over a map-style data set, for indices that the caller chooses."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._fetcher = _Fetcher(loader.dataset, loader.collate_fn, batched=loader.batch_sampler is not None)
        self.load = _whole_batches(loader) or self._fetcher.load
        self._tasks = _Tasks()
        self._workers: DataLoader[Any] | None = None
        self._iterator: Any = None

    @property
    def in_workers(self) -> bool:
        return self._loader.num_workers > 0

    def through_workers(self, tasks: Iterable[Task], seed: int) -> Iterator[Any]:
        """`seed` is behind `get_worker_info().seed`, if workers have to be started."""
        loader = self._loader
        if self._workers is None:
            self._workers = DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._tasks,
                collate_fn=_unchanged,
                num_workers=loader.num_workers,
                pin_memory=loader.pin_memory,
                timeout=loader.timeout,
                worker_init_fn=WorkerStart(loader.worker_init_fn),
                multiprocessing_context=loader.multiprocessing_context,
                # Its own, or starting the workers would draw from the training generator.
                generator=torch.Generator().manual_seed(seed),
                prefetch_factor=loader.prefetch_factor,
                persistent_workers=loader.persistent_workers,
            )
        self._tasks.source = tasks
        self._iterator = iter(self._workers)
        return self._iterator

    def end_epoch(self) -> None:
        if not self._loader.persistent_workers:
            self.close()

    def close(self) -> None:
        stop_workers(self._iterator)
        self._iterator = self._workers = None


def makes_new_batches(loader: DataLoader[Any]) -> bool:
    """Whether PyTorch itself gives each batch its memory."""
    return loader.num_workers > 0 or (loader.collate_fn is default_collate and loader.batch_sampler is not None)


def stop_workers(iterator: Any) -> None:
    """End a DataLoader's processes now, not when the garbage collector gets to it."""
    if shutdown := getattr(iterator, "_shutdown_workers", None):
        shutdown()


class _Tasks:
    source: Iterable[Task] = ()

    def __iter__(self) -> Iterator[Task]:
        return iter(self.source)


@dataclass(eq=False)
class _Fetcher(Dataset[Any]):
    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    epoch: int | None = None

    def load(self, indices: list[Any]) -> Any:
        if not self.batched:
            return self.collate(self.dataset[indices[0]])
        if many := getattr(self.dataset, "__getitems__", None):
            return self.collate(many(indices))
        return self.collate([self.dataset[index] for index in indices])

    def __getitem__(self, task: Task) -> Any:
        indices, epoch, seed = task
        if epoch != self.epoch:
            # A persistent worker keeps its first copy of the data set, so the epoch travels with the task.
            self.epoch = epoch
            tell_epoch(self.dataset, epoch)
        rng.seed_host(seed)
        return self.load(indices)


def _unchanged(batch: Any) -> Any:
    return batch


def _whole_batches(loader: DataLoader[Any]) -> Callable[[list[Any]], Any] | None:
    """One gather for each tensor, where that provably equals fetching and collating sample by sample."""
    if loader.collate_fn is not default_collate or loader.batch_sampler is None:
        return None
    dataset: Any = loader.dataset
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or not all(map(_is_plain, dataset.tensors)):
        return None

    def load(indices: list[Any]) -> list[torch.Tensor]:
        for subset in subsets:
            indices = [subset.indices[index] for index in indices]
        rows = np.array(indices)
        if rows.ndim != 1 or rows.dtype != np.int64 or rows.min() < 0:
            return list(default_collate([dataset[index] for index in indices]))
        index = torch.from_numpy(rows)
        return [tensor.index_select(0, index) for tensor in dataset.tensors]

    return load


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous()


@dataclass
class WorkerStart:
    """Runs first in each loader worker."""

    then: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        _outlive_stop_signals()
        info: Any = get_worker_info()
        if isinstance(info.dataset, _Fetcher):
            # Users reach their data set through get_worker_info().
            object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.then is not None:
            self.then(worker)


def _outlive_stop_signals() -> None:
    """A terminal or a scheduler signals every process of a job, but the last step still needs its batches."""
    for name in ("SIGINT", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return
    # They differ under the forkserver start method.
    parents = {os.getppid(), getattr(multiprocessing.parent_process(), "pid", None)}

    def end_when_the_parent_asks() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid not in parents:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=end_when_the_parent_asks, daemon=True).start()
