"""MultiDataModule: what each step draws, and that it draws the same on any ranks and after any stop."""

import random
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, f1_score, log_loss
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split
from torchmetrics.classification import MulticlassF1Score

from structlit import DataModule, TaskModule
from structlit.data import MultiDataModule
from structlit.errors import ConfigurationError, StructlitWarning
from tests.data.support import Watcher, quiet
from tests.support.killing import dying_at, killed_and_resumed
from tests.support.processes import on_ranks
from tests.support.tasks import Augmented, assert_same, engine, network, points, weights

SIZES = {"a": 23, "b": 9, "c": 3}


class Recorder(Watcher):
    def note(self, batch, batch_idx):
        return (self.current_epoch, self.global_step, self.trainer.dataset_name, batch.tolist(), batch_idx)

    def validation_step(self, batch, batch_idx):
        self.seen.append((self.trainer.dataset_name, batch.tolist()))

    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()

    def names(self, epoch=None):
        return list({step: name for e, step, name, *_ in self.seen if epoch in (e, None)}.values())

    def items(self, wanted, epoch=None):
        return [item for e, _, name, batch, _ in self.seen if name == wanted and epoch in (e, None) for item in batch]


class Counting(IterableDataset):
    """A stream without a length, whose items tell the pass."""

    def __init__(self, count):
        self.count, self.epoch = count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(100 * self.epoch, 100 * self.epoch + self.count))


def numbers(*args, sizes=SIZES, batch_size=2, **options):
    parts = {name: DataModule.from_datasets(range(size), batch_size=batch_size) for name, size in sizes.items()}
    return MultiDataModule(parts, *args, **options)


def record(data, **options):
    module = Recorder()
    result = quiet(**{"max_epochs": 2, **options}).fit(module, data)
    assert module.estimate == result.steps
    return module


@pytest.mark.parametrize("accumulate", [1, 2, 5])
def test_size_proportional_gives_every_sample_once_an_epoch_in_a_new_order(accumulate):
    module = record(numbers(), accumulate_grad_batches=accumulate)
    for epoch in range(2):
        for name, size in SIZES.items():
            assert sorted(module.items(name, epoch)) == list(range(size))
        assert [entry[4] for entry in module.seen if entry[0] == epoch] == list(range(12 + 5 + 2))
    assert module.items("a", 0) != module.items("a", 1)
    assert len({(step, name) for _, step, name, *_ in module.seen}) == module.global_step


def test_size_proportional_spreads_a_small_set_over_the_epoch_and_follows_the_seed():
    data = numbers(sizes={"a": 300, "b": 100}, batch_size=1)
    module = record(data, seed=1)
    assert 35 < module.names(0)[:200].count("b") < 65
    assert module.names(0) != module.names(1)
    assert record(data, seed=1).seen == module.seen
    assert record(data, seed=2, max_epochs=1).names() != module.names(0)


def test_round_robin_cycles_small_sets_and_carries_large_ones_across_epochs():
    module = record(numbers("round_robin"), max_epochs=3)
    assert module.names() == list("abc") * 19
    for name, size in SIZES.items():
        items = module.items(name)
        passes = [items[first : first + size] for first in range(0, len(items) - size + 1, size)]
        assert passes and all(sorted(each) == list(range(size)) for each in passes)
    assert len({tuple(module.items("b")[first : first + 9]) for first in (0, 9, 18)}) == 3


@pytest.mark.parametrize(
    ("mixing", "options", "shares"),
    [
        ("random", {}, {"a": 1 / 3, "b": 1 / 3, "c": 1 / 3}),
        ("ratios", {"ratios": {"c": 3, "b": 0, "a": 1}}, {"a": 0.25, "c": 0.75}),
        ("size_proportional", {}, {"a": 12 / 19, "b": 5 / 19, "c": 2 / 19}),
        ("constant", {"dataset": "b"}, {"b": 1}),
        (lambda epoch, step: random.choice("aab"), {}, {"a": 2 / 3, "b": 1 / 3}),
    ],
)
def test_each_rule_draws_its_shares(mixing, options, shares):
    names = record(numbers(mixing, steps_per_epoch=500, **options), max_epochs=1).names()
    assert {name: count / 500 for name, count in Counter(names).items()} == pytest.approx(shares, abs=0.07)


def test_a_constant_epoch_is_that_set_once():
    module = record(numbers("constant", dataset="b"))
    assert [sorted(module.items("b", epoch)) for epoch in range(2)] == [list(range(9))] * 2


def test_a_function_gets_the_epoch_and_the_step_within_it():
    module = record(numbers(lambda epoch, step: "abc"[epoch + step % 2], steps_per_epoch=3))
    assert module.names() == list("ababcb")


def test_limits_and_the_step_estimate_agree_for_any_sizes():
    draw = random.Random(0)
    for _ in range(25):
        sizes = {name: draw.randint(3, 14) for name in "abc"}
        accumulate, limit = draw.randint(1, 3), draw.choice([None, 1, 4, 7, 100, 0.5])
        data = numbers(draw.choice(["size_proportional", "round_robin", "random"]), sizes=sizes)
        module = record(data, accumulate_grad_batches=accumulate, limit_train_batches=limit)
        steps = sum(-(-size // (2 * accumulate)) for size in sizes.values())
        most = int(steps * accumulate * limit) if limit == 0.5 else limit or 100
        assert len(module.names(0)) == len(module.names(1)) == min(steps, -(-most // accumulate))
        assert sum(entry[0] == 0 for entry in module.seen) <= most


def with_stream(*args, **options):
    parts = {"s": DataModule.from_datasets(Counting(5), batch_size=2), "b": DataModule.from_datasets(range(3))}
    return MultiDataModule(parts, *args, **options)


def test_a_stream_cycles_once_the_epoch_has_a_length():
    module = record(with_stream("round_robin", steps_per_epoch=7))
    assert module.items("s") == [0, 1, 2, 3, 4, 100, 101, 102, 103, 104, 200, 201]
    with pytest.raises(ConfigurationError, match=r"loader 's' has no length.*steps_per_epoch"):
        record(with_stream("random"))
    with pytest.raises(ConfigurationError, match=r'no length.*"ratios"'):
        record(with_stream(steps_per_epoch=3))


def nested():
    class Paired(DataModule):
        def train_dataloader(self):
            return [DataLoader(range(3), shuffle=True), DataLoader(range(2), shuffle=True)]

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return torch.cat(batch)

    return MultiDataModule({"p": Paired(), "b": DataModule.from_datasets(range(2))}, "round_robin")


@pytest.mark.parametrize(
    "make",
    [
        partial(numbers, sizes={"a": 5, "b": 3}),
        partial(numbers, "random", sizes={"a": 5, "b": 3}),
        partial(with_stream, "round_robin", steps_per_epoch=5),
        nested,
    ],
    ids=["once", "cycling", "stream", "combined child"],
)
def test_an_exception_at_any_step_resumes_with_the_same_batches(make):
    expected = record(make(), seed=3).seen
    seen = []
    for step in [*range(1, len(expected)), None]:
        module, fit = Recorder(fail_at=step), engine(max_epochs=2, seed=3, run_dir="run", logger=False).fit
        if step is None:
            fit(module, make(), ckpt_path="auto")
        else:
            with pytest.raises(KeyError, match="mine"):
                fit(module, make(), ckpt_path="auto")
        seen += module.seen
    assert seen == expected


def test_a_data_set_added_on_resume_is_reported_and_the_others_go_on():
    first, second = Recorder(), Recorder()
    engine(max_steps=3, run_dir="run").fit(first, numbers(sizes={"a": 12}))
    with pytest.warns(StructlitWarning, match=r"\['a'\], but they are now \['a', 'b'\]"):
        engine(max_epochs=1, run_dir="run").fit(second, numbers(sizes={"a": 12, "b": 4}), ckpt_path="auto")
    assert sorted(first.items("a") + second.items("a")) == list(range(12))
    assert sorted(second.items("b")) == list(range(4))


class Heads(TaskModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.trunk = network(dropout)
        self.heads = nn.ModuleDict({name: nn.Linear(3, 3) for name in SIZES})
        for number, head in enumerate(self.heads.values()):
            head.load_state_dict({"weight": torch.eye(3).roll(number, 0), "bias": torch.zeros(3)})
        self.f1, self.steps = MulticlassF1Score(3), []

    def forward(self, x, name):
        return self.heads[name](self.trunk(x))

    def training_step(self, batch, batch_idx):
        name = self.trainer.dataset_name
        self.steps.append((self.global_step, name, batch))
        loss = F.cross_entropy(self(batch[0], name), batch[1])
        self.log(f"loss/{name}", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0], self.trainer.dataset_name)
        self.f1.update(logits, batch[1])
        accuracy = (logits.argmax(1) == batch[1]).float().mean()
        self.log_dict({"val": F.cross_entropy(logits, batch[1]), "accuracy": accuracy, "f1": self.f1})

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, weight_decay=0.5)


def labelled(batch_size, *args, train=points, workers=0, **options):
    parts = {
        name: DataModule.from_datasets(
            train(size), points(size, size), batch_size=batch_size, num_workers=workers * (name == "b")
        )
        for name, size in SIZES.items()
    }
    return MultiDataModule(parts, *args, **options)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_training_equals_a_plain_loop_over_the_same_batches(accumulate):
    module, expected = Heads(), Heads()
    quiet(max_epochs=2, accumulate_grad_batches=accumulate).fit(module, labelled(1, "random"))
    optimizer = expected.configure_optimizers()
    for step in range(module.global_step):
        window = [entry[1:] for entry in module.steps if entry[0] == step]
        optimizer.zero_grad()
        for name, (x, y) in window:
            (F.cross_entropy(expected(x, name), y) / len(window)).backward()
        optimizer.step()
    assert_same(module, expected)


@pytest.mark.parametrize("ranks", [1, 3])
def test_evaluation_gives_scikit_learns_scores_per_data_set_and_overall(ranks):
    pairs = {name: points(size, size).tensors for name, size in SIZES.items()}
    scored = {f"/{name}": (y, Heads()(x, name).double().softmax(1).detach()) for name, (x, y) in pairs.items()}
    scored[""] = tuple(map(torch.cat, zip(*scored.values(), strict=True)))
    expected = {}
    for suffix, (y, found) in scored.items():
        expected["val" + suffix] = log_loss(y, found, labels=[0, 1, 2])
        expected["accuracy" + suffix] = accuracy_score(y, found.argmax(1))
        expected["f1" + suffix] = f1_score(y, found.argmax(1), average="macro")
    for metrics in on_ranks(ranks, lambda: quiet().validate(Heads(), labelled(4))):
        assert metrics == pytest.approx(expected, abs=1e-6)


def test_heads_with_different_classes_log_metric_objects_under_their_own_names():
    class Unlike(Heads):
        def __init__(self):
            super().__init__()
            self.scores = nn.ModuleDict({name: MulticlassF1Score(3 + i) for i, name in enumerate(SIZES)})

        def validation_step(self, batch, batch_idx):
            name = self.trainer.dataset_name
            self.scores[name].update(self(batch[0], name).argmax(1), batch[1])
            self.log(f"f1/{name}", self.scores[name], add_dataloader_idx=False)

    expected = quiet().validate(Heads(), labelled(4))
    assert quiet().validate(Unlike(), labelled(4)) == pytest.approx({f"f1/{n}": expected[f"f1/{n}"] for n in SIZES})


def fit_cases(batch_size):
    found = []
    for mixing, accumulate in [("size_proportional", 1), ("random", 2), (lambda *_: random.choice("abc"), 1)]:
        module = Heads()
        result = quiet(max_epochs=2, accumulate_grad_batches=accumulate).fit(module, labelled(batch_size, mixing))
        found.append((weights(module), result.metrics))
    return found


def test_two_processes_follow_one_with_unused_heads_and_idle_ranks():
    expected = on_ranks(1, partial(fit_cases, 8))[0]
    first, second = on_ranks(2, partial(fit_cases, 4))
    assert_same(first, second)
    assert_same(first, expected, 1e-5)


def test_a_function_that_differs_by_rank_is_refused():
    def fit():
        module = Recorder()
        quiet().fit(module, numbers(lambda *_: "ab"[module.global_rank]))

    with pytest.raises(ConfigurationError, match=r"chose \['a', 'b'\] on different ranks"):
        on_ranks(2, fit)


def train(mixing, workers, run_dir, kill_at):
    module = Heads(dropout=0.2)
    result = engine(max_epochs=2, run_dir=run_dir, callbacks=dying_at(kill_at), accumulate_grad_batches=2).fit(
        module, labelled(2, mixing, train=Augmented, workers=workers), ckpt_path="auto"
    )
    return weights(module), result.metrics


@pytest.mark.parametrize(
    ("ranks", "mixing", "workers", "kills"),
    [(1, "random", 1, (4, 11)), (2, "round_robin", 0, (9,)), (2, "size_proportional", 0, (4,))],
)
def test_a_killed_run_ends_as_the_uninterrupted_one(ranks, mixing, workers, kills):
    fit = partial(train, mixing, workers)
    expected, expected_metrics = on_ranks(ranks, partial(fit, "whole", None))[0]
    for found, metrics in killed_and_resumed(ranks, fit, *kills):
        assert_same(found, expected)
        assert metrics == expected_metrics


def test_an_epoch_begun_on_two_processes_is_completed_by_one():
    def fit(**options):
        module = Recorder()
        engine(run_dir="run", **options).fit(module, numbers(), ckpt_path="auto")
        return {name: module.items(name) for name in SIZES}

    parts = [*on_ranks(2, partial(fit, max_steps=5)), fit(max_epochs=1)]
    for name, size in SIZES.items():
        assert sorted(item for part in parts for item in part[name]) == list(range(size))


class Traced(DataModule):
    def __init__(self, offset, calls):
        self.save_hyperparameters("offset")
        self.calls, self.count = calls, 0

    def prepare_data(self):
        self.calls.append("prepare")

    def setup(self, stage):
        self.calls.append((stage, self.trainer.world_size))
        self.split = random_split(TensorDataset(torch.arange(20)), [10, 10])[0].indices

    def teardown(self, stage):
        self.calls.append("teardown")

    def train_dataloader(self):
        return [torch.zeros(1)]

    def val_dataloader(self):
        return [DataLoader([0]), DataLoader([0])]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.count += 1
        return batch + self.hparams.offset + dataloader_idx

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.calls.append(state)


def test_children_get_their_hooks_their_own_loader_index_and_their_state():
    class Negating(Recorder):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return -batch

    def fit(calls, epochs):
        module = Negating()
        parts = {"x": Traced(10, []), "plain": DataModule.from_datasets(None, [7]), "y": Traced(20, calls)}
        data = MultiDataModule(parts, "round_robin")
        engine(max_epochs=epochs, run_dir="run", num_sanity_val_steps=0).fit(module, data, ckpt_path="auto")
        assert data.hparams == {"mixing": "round_robin", "x/offset": 10, "y/offset": 20}
        assert parts["y"].trainer is None
        return module.seen

    first, second = [], []
    training = [(0, 0, "x", [10], 0), (0, 1, "y", [20], 1)]
    assert fit(first, 1) == [*training, ("x", [10]), ("x", [11]), ("plain", [-7]), ("y", [20]), ("y", [21])]
    assert first == ["prepare", ("fit", 1), "teardown"]
    fit(second, 2)
    assert {"count": 3} in second


def test_a_childs_random_split_is_the_one_it_makes_alone():
    alone, among = Traced(0, []), Traced(0, [])
    quiet(seed=4).validate(Recorder(), alone)
    quiet(seed=4).validate(Recorder(), MultiDataModule({"first": Traced(0, []), "second": among}))
    assert among.split == alone.split


def test_every_child_is_torn_down_although_one_fails():
    class Failing(Traced):
        def teardown(self, stage):
            raise KeyError("mine")

    calls = []
    data = MultiDataModule({"x": Traced(0, calls), "y": Failing(0, []), "z": Traced(0, calls)})
    with pytest.raises(KeyError, match="mine"):
        quiet().fit(Recorder(), data)
    assert calls.count("teardown") == 2


def with_untrained(*args, **options):
    parts = {"a": DataModule.from_datasets(range(2)), "b": DataModule.from_datasets(None, range(2))}
    return MultiDataModule(parts, *args, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(numbers, "ratios", ratios={"aa": 1}), "'aa', which names no data set. Did you mean 'a'"),
        (partial(numbers, "ratios", ratios={"a": 1, "b": 1}), "no entry for 'c'"),
        (partial(numbers, "ratios", ratios={"a": -1}), "must be a number, 0 or more"),
        (partial(numbers, "ratios", ratios={"a": float("nan")}), "must be a number"),
        (partial(numbers, "ratios", ratios={"a": "1"}), "must be a number"),
        (partial(numbers, "ratios", ratios={"a": 0}), "nothing to train on"),
        (partial(numbers, "ratios", ratios=[1, 2, 3]), "needs a ratio by name"),
        (partial(numbers, "ratios"), "needs a ratio by name"),
        (partial(numbers, ratios={"a": 1}), 'Use mixing="ratios"'),
        (partial(numbers, dataset="a"), 'Use mixing="constant"'),
        (partial(numbers, "constant"), "needs dataset=.*Choose from 'a', 'b', 'c'"),
        (partial(numbers, "round-robin"), "Did you mean 'round_robin'"),
        (partial(numbers, steps_per_epoch=0), "steps_per_epoch"),
        (partial(numbers, lambda *_: "d"), "returned 'd', which names no training data set"),
        (partial(with_untrained, "constant", dataset="b"), "'b', which has no training loader"),
        (partial(MultiDataModule, {}), "an empty one"),
        (partial(MultiDataModule, [DataModule()]), "by name.*got a list"),
        (partial(MultiDataModule, {0: DataModule()}), "the name 0"),
        (partial(MultiDataModule, {"a": DataModule}), "the class DataModule as 'a'"),
        (partial(MultiDataModule, {"a": DataLoader([0])}), "a DataLoader as 'a'.*from_datasets"),
        (lambda: MultiDataModule({"a": numbers()}), "itself a MultiDataModule"),
        (partial(MultiDataModule, {"a": DataModule()}), "no training data"),
    ],
)
def test_bad_input_is_refused_with_the_fix(make, message):
    with pytest.raises(ConfigurationError, match=message):
        record(make())
