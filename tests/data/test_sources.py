"""Sources that keep generators or buffers of their own."""

import random
from collections import defaultdict
from itertools import count

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Sampler, get_worker_info

from structlit.data import shard
from tests.data.support import Watcher, quiet
from tests.support.processes import on_ranks
from tests.support.sources import OwnGenerator, Stream
from tests.support.tasks import engine


class Lists(Watcher):
    def note(self, batch, batch_idx):
        return torch.as_tensor(batch["x"] if isinstance(batch, dict) else batch).flatten().tolist()

    def validation_step(self, batch, batch_idx):
        self.log("first", batch[0].item())


def seen(data, **options):
    module = Lists()
    quiet(run_dir="run", **options).fit(module, data)
    return module.seen


def assert_resumes(make, stop, make_val=lambda: None, **options):
    """Returns the batches of the uninterrupted run."""
    whole, before, after = Lists(), Lists(), Lists()
    options |= {"seed": 0, "logger": False}
    expected = engine(max_epochs=3, run_dir="whole", **options).fit(whole, make(), make_val())
    engine(run_dir="parts", **stop, **options).fit(before, make(), make_val())
    result = engine(max_epochs=3, run_dir="parts", **options).fit(after, make(), make_val(), ckpt_path="auto")
    assert before.seen + after.seen == whole.seen
    assert result.metrics == expected.metrics
    return whole.seen


class Noise(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.generator.integers(2**40)


def seed_noise(worker):
    assert get_worker_info().seed == torch.initial_seed()
    get_worker_info().dataset.generator = np.random.default_rng(get_worker_info().seed)


def noise():
    return DataLoader(Noise(), num_workers=1, worker_init_fn=seed_noise)


def test_worker_seeds_differ_by_seed_epoch_and_rank_and_repeat_in_a_rerun():
    runs = np.array(on_ranks(2, lambda: [seen(noise(), seed=seed, max_epochs=2) for seed in (0, 1, 0)]))
    assert len(np.unique(runs[:, :2])) == 2 * 2 * 2
    assert (runs[:, 0] == runs[:, 2]).all()


def test_a_generator_seeded_in_a_worker_resumes_at_an_epochs_end():
    assert_resumes(noise, {"max_epochs": 1})


@pytest.mark.parametrize("stop", [{"max_epochs": 2}, {"max_steps": 3}, {"max_steps": 4}], ids=str)
@pytest.mark.parametrize("batch_size", [2, 40_000])
def test_a_limited_epoch_of_a_long_sampler_is_replayed_as_far_as_it_was_read(batch_size, stop):
    def make():
        data = range(140_000)
        sampler = torch.utils.data.RandomSampler(data, replacement=True, generator=torch.Generator().manual_seed(1))
        return DataLoader(data, batch_size, sampler=sampler, collate_fn=lambda items: items[:3])

    assert_resumes(make, stop, limit_train_batches=2)


class Unsized:
    def __init__(self, batches):
        self.generator, self.batches = random.Random(1), batches

    def __iter__(self):
        return (self.generator.sample(range(99), 3) for _ in self.batches())


@pytest.mark.parametrize("batches", [lambda: range(2), count], ids=["finite", "endless"])
def test_a_seeded_batch_sampler_without_a_length_is_replayed(batches):
    def make():
        return DataLoader(range(99), batch_sampler=Unsized(batches))

    assert len(set(map(tuple, assert_resumes(make, {"max_epochs": 2}, limit_train_batches=2)))) == 6


class ShufflesInPlace(Sampler):
    def __init__(self, count):
        self.groups, self.passes = defaultdict(list, all=list(range(count))), 0

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.groups["all"])
        return iter(self.groups["all"])


@pytest.mark.parametrize("sampler", [OwnGenerator, ShufflesInPlace])
def test_every_evaluation_reads_its_samplers_first_pass(sampler):
    def make_val():
        return DataLoader(range(99), 99, sampler=sampler(99))

    assert_resumes(lambda: [torch.ones(1)], {"max_epochs": 2}, make_val)
    data = make_val()
    assert [quiet().validate(Lists(), data)["first"] for _ in range(2)] == [next(iter(sampler(99)))] * 2


class Refills:
    """Yields 0 to 4 in one buffer."""

    def __init__(self, buffer):
        self.buffer = buffer

    def __iter__(self):
        for number in range(5):
            self.buffer[0] = number
            yield self.buffer


@pytest.mark.parametrize(
    "make",
    [
        lambda: Refills(torch.zeros(1)),
        lambda: Refills(np.zeros(1)),
        lambda: Refills([0]),
        lambda: DataLoader(Stream(Refills(torch.zeros(1))), batch_size=None),
        lambda: shard(Refills(torch.zeros(1))),
        lambda: {"x": Refills(torch.zeros(1)), "y": DataLoader(range(5))},
        lambda: {"x": DataLoader(range(5), collate_fn=lambda i, out=torch.zeros(1): out.fill_(i[0]))},  # noqa: B008
    ],
)
def test_a_source_may_reuse_its_buffer_under_accumulation(make):
    assert seen(make(), accumulate_grad_batches=3) == [[0], [1], [2], [3], [4]]


def test_a_batch_weighs_its_collated_items_unless_the_step_or_the_loader_says_otherwise():
    class Rows(Lists):
        def validation_step(self, batch, batch_idx):
            self.log("items", batch.mean())
            self.log("rows", batch.mean(), batch_size=len(batch))

    items = [torch.zeros(2), torch.ones(18)]
    assert quiet().validate(Rows(), DataLoader(items, collate_fn=torch.cat)) == {"items": 0.5, "rows": 0.9}
    assert quiet().validate(Rows(), DataLoader(items, batch_size=None)) == {"items": 0.9, "rows": 0.9}
