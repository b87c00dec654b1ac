"""A list or dict of training loaders."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset

from structlit import seed_everything
from structlit.data import shard
from structlit.errors import ConfigurationError
from structlit.utils.tree import map_tensors
from tests.data.support import Watcher, quiet
from tests.support.killing import dying_at, killed_and_resumed
from tests.support.processes import on_ranks
from tests.support.tasks import Augmented, Classifier, assert_same, engine, loader, points, weights


class Recorder(Watcher):
    def note(self, batch, batch_idx):
        return (batch_idx, map_tensors(batch, torch.Tensor.tolist))


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


def numbers(count, batch_size=2, **options):
    return DataLoader(range(count), batch_size=batch_size, **options)


def record(loaders, **options):
    module = Recorder()
    quiet(**{"max_epochs": 2, **options}).fit(module, loaders)
    return module.seen


@pytest.mark.parametrize(
    "loaders",
    [
        [numbers(9), numbers(3)],
        (numbers(2), numbers(7)),
        [numbers(3)],
        {"x": numbers(4), "both": [numbers(7), {"deep": numbers(1)}]},
        [{"x": numbers(4)}, {"y": numbers(6)}],
        {"stream": DataLoader(Stream(9), batch_size=2), "short": DataLoader(Stream(4), batch_size=2), "x": numbers(3)},
    ],
    ids=["list", "tuple", "one", "nested", "list of dicts", "streams"],
)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_batches_are_lightnings(loaders, accumulate):
    combined = pytest.importorskip("lightning.pytorch.utilities").CombinedLoader(loaders, "max_size_cycle")
    expected = [(index, map_tensors(batch, torch.Tensor.tolist)) for batch, index, _ in combined]
    assert record(loaders, accumulate_grad_batches=accumulate) == expected * 2


def test_each_pass_of_a_short_loader_has_a_new_order():
    seen = record([numbers(24, 8), numbers(8, 8, shuffle=True), numbers(8, 8, shuffle=True)])
    orders = [tuple(part) for _, batch in seen for part in batch[1:]]
    assert len(set(orders)) == 12
    assert all(sorted(order) == list(range(8)) for order in orders)


@pytest.mark.parametrize(("limit", "batches"), [(None, 10), (3, 3), (0.5, 5), (50, 10)])
def test_the_limit_and_the_step_estimate_go_by_the_longest_loader(limit, batches):
    class Estimating(Recorder):
        def on_train_start(self):
            self.estimate = self.trainer.estimated_stepping_batches

    module = Estimating()
    result = quiet(max_epochs=2, limit_train_batches=limit, accumulate_grad_batches=2).fit(
        module, [numbers(3), numbers(20)]
    )
    assert [batch[1][0] for _, batch in module.seen] == list(range(0, 2 * batches, 2)) * 2
    assert module.estimate == result.steps == 2 * -(-batches // 2)


class Summing(Classifier):
    def training_step(self, batch, batch_idx):
        return sum(F.cross_entropy(self(x), y) for x, y in batch.values())


def test_training_equals_a_plain_loop_bit_for_bit_with_dropout_and_augmentation():
    long, short = DataLoader(Augmented(22), batch_size=4), DataLoader(Augmented(7), batch_size=3)
    module, expected = Summing(dropout=0.2), Summing(dropout=0.2)
    seed_everything(5)
    quiet(max_epochs=2).fit(module, {"long": long, "short": short})
    seed_everything(5)
    optimizer = expected.configure_optimizers()
    for _ in range(2):
        longs = iter(long)
        for index in range(len(long)):
            if index % len(short) == 0:
                shorts = iter(short)
            optimizer.zero_grad()
            expected.training_step({"long": next(longs), "short": next(shorts)}, 0).backward()
            optimizer.step()
    assert_same(module, expected)


def fit_summing(batch_size):
    module = Summing()
    loaders = {"short": loader(11, batch_size, 1, shuffle=True), "long": loader(27, batch_size, shuffle=True)}
    loaders["tiny"] = loader(3, batch_size, 2)
    quiet(max_epochs=2, accumulate_grad_batches=2).fit(module, loaders)
    return weights(module)


def test_two_processes_follow_one_when_a_rank_is_left_without_a_part():
    first, second = on_ranks(2, partial(fit_summing, 4))
    assert_same(first, second)
    assert_same(first, on_ranks(1, partial(fit_summing, 8))[0], 1e-5)


def test_a_rank_that_has_only_repeats_sits_out_the_last_step():
    first, second = on_ranks(2, lambda: record([numbers(3, 1), numbers(2, 1)], max_epochs=1))
    assert first == [(0, [[0], [0]]), (1, [[2], [0]])]
    assert second == [(0, [[1], [1]])]


def test_no_sample_is_lost_when_loaders_end_on_different_ranks():
    def fit():
        return record({"a": numbers(5, 1), "b": DataLoader(shard(Stream(6))), "c": numbers(1, 1)}, max_epochs=1)

    seen = [batch for rank in on_ranks(2, fit) for _, batch in rank]
    assert sorted(batch["b"][0] for batch in seen) == list(range(6))
    assert sorted(batch["a"][0] for batch in seen) == [0, 1, 2, 3, 4, 4]


def test_an_exception_at_any_step_resumes_with_the_same_batches():
    def loaders():
        return [numbers(13, shuffle=True), numbers(2, shuffle=True), DataLoader(Stream(5), batch_size=2)]

    expected, seen = record(loaders(), seed=3), []
    for step in [*range(1, 5), None]:
        module = Recorder(fail_at=step)
        fit = engine(max_epochs=2, seed=3, run_dir="run", logger=False, accumulate_grad_batches=3).fit
        if step is None:
            fit(module, loaders(), ckpt_path="auto")
        else:
            with pytest.raises(KeyError, match="mine"):
                fit(module, loaders(), ckpt_path="auto")
        seen += module.seen
    assert seen == expected


def train(run_dir, kill_at):
    module = Summing(dropout=0.2)
    loaders = {
        "long": DataLoader(Augmented(35), batch_size=4, shuffle=True),
        "short": DataLoader(Augmented(11), batch_size=4, shuffle=True),
    }
    engine(max_epochs=2, run_dir=run_dir, callbacks=dying_at(kill_at)).fit(module, loaders, ckpt_path="auto")
    return weights(module)


@pytest.mark.parametrize(("ranks", "kills"), [(1, (4, 14)), (2, (5,))])
def test_a_killed_run_ends_as_the_uninterrupted_one(ranks, kills):
    expected = on_ranks(ranks, partial(train, "whole", None))[0]
    for found in killed_and_resumed(ranks, train, *kills):
        assert_same(found, expected)


class Once:
    def __init__(self):
        self.batches = iter([torch.ones(1)])

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("loaders", "message"),
    [
        ({"x": numbers(4), "y": points(3)}, r"loader \['y'\] is a TensorDataset.*Wrap it in a DataLoader"),
        ([points(3), points(4)], r"loader \[0\] is a TensorDataset"),
        ([numbers(4), None], r"loader \[1\] is a NoneType"),
        ({"x": numbers(4), "y": numbers(0)}, r"loader \['y'\] is empty"),
        ({"x": numbers(4), "y": Once()}, r"loader \['y'\] is empty when read again"),
    ],
)
def test_a_bad_part_is_named(loaders, message):
    with pytest.raises(ConfigurationError, match=message):
        record(loaders)
