import copy
import os
import signal
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torchmetrics import MaxMetric

from structlit import Callback, DataModule, EarlyStopping, ModelCheckpoint
from structlit.callbacks import Evaluator
from structlit.errors import ConfigurationError
from tests.callbacks.support import ONE_BATCH, Climber, Normed, loss_over
from tests.support.processes import on_ranks
from tests.support.tasks import Classifier, assert_same, engine, loader, rows


@contextmanager
def narrow(module):
    """Half of the hidden units. It has no `finally`, on purpose."""
    head = module.net[-1].weight
    kept = head.clone()
    head[:, 8:] = 0
    yield
    head.copy_(kept)


def steps_with(name, run_dir="run"):
    return [row["step"] for row in rows(run_dir) if name in row]


class Count(Callback):
    def __init__(self):
        self.steps, self.calls = [], []

    def setup(self, trainer, module, stage):
        self.calls.append("setup")

    def teardown(self, trainer, module, stage):
        self.calls.append("teardown")

    def on_validation_epoch_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.steps.append(trainer.global_step)
            module.log("count", len(self.steps))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_scores_the_changed_model_on_its_own_data(ranks):
    other = loader(9, 2, seed=2)

    def train():
        module, evaluator = Classifier(), Evaluator(other, prefix="narrow", context=narrow)
        result = engine(max_epochs=2, callbacks=evaluator).fit(module, loader(12, 4), loader(5, 2, seed=1))
        return module, result.metrics

    for module, metrics in on_ranks(ranks, train):
        assert metrics["val_loss"] == pytest.approx(loss_over(module, loader(5, 2, seed=1)), abs=1e-6)
        with torch.no_grad(), narrow(module):
            assert metrics["narrow/val_loss"] == pytest.approx(loss_over(module, other), abs=1e-6)


def test_training_is_the_same_with_and_without_it():
    class Task(Normed):
        def __init__(self):
            super().__init__(dropout=0.3)
            self.worst = MaxMetric()

        def on_validation_epoch_end(self):
            self.worst.update(self.net[1].running_mean.sum())
            self.log("worst", self.worst.compute())

    @contextmanager
    def recalibrated(module):
        module.train()(torch.randn(8, 6) + 9)
        yield

    found = []
    for callbacks in ([], [Evaluator(prefix="bn/", every_n_train_steps=2, context=recalibrated)]):
        module = Task()
        result = engine(max_epochs=2, seed=1, callbacks=callbacks).fit(module, loader(12, 4), loader(5, 2))
        found.append((module, result.metrics["val_loss"], result.metrics["worst"]))
    assert_same(found[0][0], found[1][0])
    assert found[0][1:] == found[1][1:]


@pytest.mark.parametrize(
    ("period", "length", "expected"),
    [
        ({}, {"max_epochs": 3}, [3, 6, 9]),
        ({"every_n_epochs": 2}, {"max_epochs": 5}, [6, 12, 15]),
        ({"every_n_train_steps": 2}, {"max_steps": 7}, [2, 4, 6, 7]),
        ({"every_n_train_steps": 2, "every_n_epochs": 1}, {"max_epochs": 2}, [2, 3, 4, 6]),
    ],
)
def test_periods_and_callbacks_of_its_own(period, length, expected):
    inner, outer = Count(), Count()
    callbacks = [Evaluator(ONE_BATCH, prefix="extra/", callbacks=inner, **period), outer]
    engine(run_dir="run", accumulate_grad_batches=2, callbacks=callbacks, **length).fit(Climber(), ONE_BATCH * 6)
    assert steps_with("extra/weight") == steps_with("extra/count") == inner.steps == expected
    assert (inner.calls, outer.steps) == (["setup", "teardown"], [])


class Valley(Climber):
    def validation_step(self, batch, batch_idx):
        self.log("loss", (self.weight - 4).abs())


@pytest.mark.parametrize(("period", "batches"), [({"every_n_train_steps": 2}, 50), ({"every_n_epochs": 2}, 1)])
def test_its_metrics_serve_as_monitors(period, batches):
    callbacks = [EarlyStopping("extra/loss", patience=2), Evaluator(ONE_BATCH, prefix="extra/", **period)]
    result = engine(max_epochs=50, callbacks=callbacks).fit(Valley(), ONE_BATCH * batches)
    assert (result.steps, result.best_step, result.best_metrics["extra/loss"]) == (8, 4, 0)


@pytest.mark.parametrize("period", [{"every_n_train_steps": 4}, {"every_n_epochs": 1}])
@pytest.mark.parametrize("fault", ["signal", "exception"])
def test_one_that_is_cut_short_is_repeated_once_and_ranked(period, fault):
    class Interrupt(Callback):
        def on_validation_batch_end(self, trainer, *args):
            if trainer.global_step == 4 and fault == "signal":
                os.kill(os.getpid(), signal.SIGTERM)
            elif trainer.global_step == 4:
                raise KeyError

    def train(*inner):
        evaluator = Evaluator(ONE_BATCH * 3, prefix="extra/", callbacks=inner, **period)
        callbacks = [evaluator, ModelCheckpoint(monitor="extra/loss")]
        data = ONE_BATCH * (4 if "every_n_epochs" in period else 12)
        return engine(max_steps=12, run_dir="run", callbacks=callbacks).fit(Valley(), data, ckpt_path="auto")

    with pytest.raises(SystemExit if fault == "signal" else KeyError):
        train(Count(), Interrupt())
    count = Count()
    assert train(count).best_step == 4
    assert steps_with("extra/loss") == count.steps == [4, 8, 12]
    train(count)
    assert steps_with("extra/loss") == [4, 8, 12]


def test_the_model_is_restored_after_an_exception_which_the_sanity_check_finds():
    class Fail(Callback):
        def on_validation_batch_end(self, *args):
            raise KeyError("mine")

    module = Classifier()
    before = copy.deepcopy(module)
    evaluator = Evaluator(loader(4, 2), prefix="narrow/", every_n_epochs=50, context=narrow, callbacks=Fail())
    with pytest.raises(KeyError, match="mine"):
        engine(max_epochs=99, callbacks=evaluator).fit(module, loader(4, 2))
    assert_same(module, before)
    assert module.training


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": ""}, "would replace others"),
        ({"every_n_epochs": 0}, "every_n_epochs=0"),
        ({"context": nullcontext()}, "a function that takes the module"),
        ({"context": lambda module: None}, "contextlib.contextmanager"),
        ({"callbacks": [EarlyStopping("loss")]}, "Give it to the Engine"),
        ({"dataloaders": None}, "no validation data"),
        ({"dataloaders": DataModule()}, "Give it a loader"),
        ({"dataloaders": iter(ONE_BATCH)}, "'extra/' Evaluator's loader.*only once"),
        ({"prefix": "taken"}, "Two Evaluators"),
    ],
)
def test_bad_input_is_found_before_the_first_step(options, message):
    module = Climber()
    with pytest.raises(ConfigurationError, match=message):
        evaluator = Evaluator(**{"dataloaders": ONE_BATCH, "prefix": "extra/"} | options)
        engine(callbacks=[evaluator, Evaluator(ONE_BATCH, prefix="taken/")]).fit(module, ONE_BATCH)
    assert module.weight.item() == 0
