"""Every sample's output once, in order."""

import os
import random
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from structlit import DataModule, MultiDataModule, TaskModule
from structlit.data import shard
from structlit.errors import ConfigurationError
from tests.support.processes import on_ranks
from tests.support.tasks import Classifier, engine, loader, points


class Echo(TaskModule):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(1, 1)

    def forward(self, batch):
        return batch


class Numbers(IterableDataset):
    """So many numbers on each rank, starting at 100 times the rank."""

    def __init__(self, *counts):
        self.counts = counts

    def __iter__(self):
        rank = torch.distributed.get_rank() if len(self.counts) > 1 else 0
        return iter(range(100 * rank, 100 * rank + self.counts[rank]))


def joined(outputs):
    return torch.cat(outputs).tolist()


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "auto"), (2, "ddp"), (3, "ddp"), (2, "fsdp")])
def test_every_rank_returns_each_sample_once_and_in_order(ranks, strategy):
    draw = random.Random(ranks)
    sizes = [(101, 4), (1, 1), (8 * ranks, 1), (8 * ranks + 1, 1), *[(draw.randint(1, 60), draw.randint(1, 7))] * 2]

    def predict():
        rank = int(os.environ.get("RANK", 0))
        loaders = [DataLoader(range(count), batch_size=size) for count, size in sizes]
        loaders += [
            DataLoader(range(23), batch_size=4, shuffle=True, drop_last=True),
            DataLoader(range(23), batch_size=4, sampler=DistributedSampler(range(23), ranks, rank)),
            DataLoader(shard(Numbers(23)), batch_size=2),
            list(torch.arange(23).split(3)),
        ]
        return [joined(outputs) for outputs in engine(strategy=strategy).predict(Echo(), loaders)]

    expected = [list(range(count)) for count, _ in sizes] + [list(range(23))] * 4
    assert on_ranks(ranks, predict) == [expected] * ranks


def test_streams_of_each_ranks_own_take_turns():
    found = on_ranks(2, lambda: joined(engine().predict(Echo(), DataLoader(Numbers(2, 20)))))
    assert found == [[0, 100, 1, *range(101, 120)]] * 2


def test_it_equals_a_plain_loop_from_a_checkpoint_and_leaves_the_module_in_training():
    trained = Classifier(dropout=0.5)
    path = engine().fit(trained, loader(8, 4)).last_checkpoint
    module, x = Classifier(dropout=0.5), points(11).tensors[0]
    outputs = engine().predict(module, DataLoader(x, batch_size=4), ckpt_path=path)
    with torch.no_grad():
        torch.testing.assert_close(outputs, [trained.eval()(batch) for batch in x.split(4)], rtol=0, atol=0)
    assert module.training


class Pair(NamedTuple):
    value: torch.Tensor
    names: list


def test_outputs_keep_their_form_and_do_not_share_memory():
    class Task(Echo):
        reused = torch.zeros(1)

        def predict_step(self, batch, batch_idx):
            return Pair(self.reused.copy_(batch), [f"batch {batch_idx}"])

    outputs = engine().predict(Task(), DataLoader(range(3)))
    assert [(pair.value.item(), pair.names) for pair in outputs] == [(i, [f"batch {i}"]) for i in range(3)]


def test_a_samplers_own_order_and_the_limit_hold():
    data = DataLoader(range(9), batch_size=2, sampler=[7, 3, 5, 1, 0])
    assert joined(engine().predict(Echo(), data)) == [7, 3, 5, 1, 0]
    assert joined(engine(limit_predict_batches=2).predict(Echo(), data)) == [7, 3, 5, 1]
    assert engine(limit_predict_batches=0).predict(Echo(), data) == []


def test_named_data_sets_give_a_dict():
    parts = {name: DataModule.from_datasets(predict_dataset=range(n), batch_size=2) for name, n in [("a", 3), ("b", 5)]}
    outputs = engine().predict(Echo(), MultiDataModule(parts))
    assert {name: joined(own) for name, own in outputs.items()} == {"a": [0, 1, 2], "b": [0, 1, 2, 3, 4]}


def test_return_predictions_false_still_runs_every_batch():
    seen = []
    task = Echo()
    task.on_predict_batch_end = lambda output, batch, index: seen.append(output)
    assert engine().predict(task, DataLoader(range(20)), return_predictions=False) is None
    assert joined(seen) == list(range(20))


def test_bad_input():
    with pytest.raises(ConfigurationError, match="neither predict_step nor forward"):
        engine().predict(TaskModule(), DataLoader(range(3)))
    with pytest.raises(ConfigurationError, match="define predict_dataloader"):
        engine().predict(Echo())
