"""Prediction: every sample's output once, in order, on any number of processes."""

import copy
from collections.abc import Iterator, MutableMapping
from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from structlit.callbacks.prediction_writer import PredictionWriter
from structlit.callbacks.rows import to_rows
from structlit.data.open import is_several
from structlit.loops.evaluate import ABSENT, Evaluation, evaluate, evaluation_session
from structlit.run.resume import CkptPath
from structlit.run.run import Run
from structlit.utils.tree import map_tensors

_ROUNDS = 8
"""How many rounds the ranks work through between two exchanges, and so how many batches each holds."""


def predict(run: Run, given: Any, ckpt_path: CkptPath, keep: bool) -> Any:
    """`Engine.predict`. With `keep`, every rank returns all outputs."""
    writers = [callback for callback in run.callbacks if isinstance(callback, PredictionWriter)]
    with evaluation_session(run, given, ckpt_path, "predict", _whole_and_in_order):
        names = [feed.dataset_name for _, feed in run.val_feeds]
        outputs: list[list[Any]] = [[] for _ in names]
        with run.world.long_task():
            for writer in writers:
                writer._open(run, [str(index) if name is None else name for index, name in enumerate(names)])

        def collect(index: int, steps: Iterator[Any]) -> None:
            _collect(run, index, steps, outputs[index] if keep else None, writers)

        evaluate(run, Evaluation("predict", run.val_feeds, run.hooks, consume=collect))
    if not keep:
        return None
    if names and None not in names:
        return dict(zip(names, outputs, strict=True))
    return outputs[0] if len(outputs) == 1 else outputs


def _collect(
    run: Run, index: int, steps: Iterator[Any], kept: list[Any] | None, writers: list[PredictionWriter]
) -> None:
    world = run.world
    # At once, because the next step may reuse the memory of this one's output.
    results: Iterator[Any] = (
        output if output is ABSENT else (None if kept is None else _on_host(output), to_rows(output) if writers else [])
        for output in steps
    )
    more = True
    while more:
        rounds = list(islice(results, _ROUNDS))
        mine = {place: result for place, result in enumerate(rounds) if result is not ABSENT}
        if kept is not None:
            kept += _in_turn(world.all_gather({place: output for place, (output, _) in mine.items()}, "predictions"))
        if writers:
            for rows in _in_turn(world.gather({place: rows for place, (_, rows) in mine.items()}, "predicted rows")):
                for writer in writers:
                    writer._write(index, rows)
        more = len(rounds) == _ROUNDS
        if kept is not None or writers:
            more = bool(world.max([more], "end of the predictions")[0])
    with world.long_task():
        for writer in writers:
            writer._commit(index)


def _in_turn(ranks: list[dict[int, Any]]) -> list[Any]:
    """Undo the dealing, which gave each round's batches to the ranks in order."""
    return [theirs[place] for place in range(_ROUNDS) for theirs in ranks if place in theirs]


def _on_host(output: Any) -> Any:
    # A copy even on the CPU: a view would keep, and send, all of the tensor that it was cut from.
    return map_tensors(output, lambda t: t.detach().to("cpu", copy=True) if torch.is_tensor(t) else t.to("cpu"))


def _whole_and_in_order(loaders: Any) -> Any:
    """Without `shuffle` and `drop_last`, so that a training loader's outputs still line up with its data set."""
    if isinstance(loaders, MutableMapping):
        changed = copy.copy(loaders)
        changed.update({name: _whole_and_in_order(loader) for name, loader in loaders.items()})
        return changed
    if isinstance(loaders, list | tuple) and is_several(loaders):
        return [_whole_and_in_order(loader) for loader in loaders]
    if not isinstance(loaders, DataLoader) or type(loaders.batch_sampler) not in (BatchSampler, type(None)):
        return loaders
    batcher: Any = loaders.batch_sampler
    sampler = loaders.sampler if batcher is None else batcher.sampler
    if type(sampler) is DistributedSampler:
        sampler = SequentialSampler(sampler.dataset)  # type: ignore[arg-type]
    elif type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
        sampler = SequentialSampler(sampler.data_source)
    elif batcher is None or not batcher.drop_last:
        return loaders
    loader = copy.copy(loaders)
    vars(loader).update(sampler=sampler, drop_last=False, _iterator=None)
    if batcher is not None:
        vars(loader).update(batch_sampler=BatchSampler(sampler, batcher.batch_size, drop_last=False))
    return loader
