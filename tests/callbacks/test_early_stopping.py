import math
import random

import pytest
import torch

from structlit import Callback, EarlyStopping, ModelCheckpoint
from structlit.errors import ConfigurationError, StructlitWarning
from tests.callbacks.support import ONE_BATCH, Climber
from tests.support.processes import on_ranks
from tests.support.tasks import checkpoint_names, engine, rows


class Scripted(Climber):
    """Its validation loss after step n is `scores[n - 1]`. The sanity check's is the best there could be."""

    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float(self.scores[self.global_step - 1]) if self.global_step else -1e9)


def fit(scores, *callbacks, batches=1, ckpt_path=None, **options):
    options = {"max_epochs": len(scores) // batches, "callbacks": callbacks} | options
    return engine(**options).fit(Scripted(scores), ONE_BATCH * batches, ONE_BATCH, ckpt_path=ckpt_path)


QUICK = {"enable_checkpointing": False, "logger": False}


@pytest.mark.parametrize("seed", range(12))
def test_it_stops_where_a_plain_loop_does(seed):
    draw = random.Random(seed)
    scores = [draw.randint(0, 20) / 4 - step / 4 for step in range(12)]
    patience, delta, sign = draw.randint(0, 4), draw.choice([0, 0.25, 1]), draw.choice([1, -1])
    best, misses, steps = math.inf, 0, 0
    for score in scores:
        steps += 1
        best, misses = (score, 0) if best - score > delta else (best, misses + 1)
        if misses and misses >= patience:
            break

    stopper = EarlyStopping("val_loss", delta, patience, mode="min" if sign == 1 else "max")
    period = draw.choice([{}, {"batches": 4, "val_check_interval": 1}])
    result = fit([sign * score for score in scores], stopper, **period, **QUICK)
    assert (result.steps, stopper.best_score, stopper.wait_count) == (steps, sign * best, misses)


@pytest.mark.parametrize(
    ("options", "scores", "steps"),
    [
        ({"stopping_threshold": 2.0}, [4, 2, 1, 0], 3),
        ({"stopping_threshold": 2.0, "mode": "max"}, [0, 2, 3, 4], 3),
        ({"divergence_threshold": 5.0}, [4, 5, 6, 0], 3),
        ({"divergence_threshold": 1.0, "mode": "max"}, [4, 0, 6, 7], 2),
        ({}, [4, math.nan, 2, 1], 2),
        ({"check_finite": False}, [4, math.nan, 2, 1], 4),
    ],
)
def test_thresholds(options, scores, steps):
    assert fit(scores, EarlyStopping("val_loss", **options), **QUICK).steps == steps


def test_an_epoch_without_validation_is_no_check():
    assert fit([1] * 20, EarlyStopping("val_loss", patience=2), check_val_every_n_epoch=3, **QUICK).epochs == 9


def test_check_on_train_epoch_end_passes_over_the_validations_between():
    stopper = EarlyStopping("val_loss", patience=1, check_on_train_epoch_end=True)
    assert fit([9, 3, 9, 2, 0, 2, 0, 0], stopper, batches=2, val_check_interval=1, **QUICK).steps == 6


def test_a_training_metric_is_judged_by_its_epoch_mean():
    class Task(Climber):
        def training_step(self, batch, batch_idx):
            self.log("loss", [4.0, 0.0, 1.0, 1.0, 2.0, 0.0, 0.0, 0.0][self.global_step], on_step=True, on_epoch=True)
            return -self.weight

    stopper = EarlyStopping("loss", patience=1)
    result = engine(max_epochs=4, callbacks=stopper, **QUICK).fit(Task(), ONE_BATCH * 2, ONE_BATCH)
    assert (result.epochs, stopper.best_score) == (3, 1.0)


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_validation_end", "on_train_epoch_end"])
def test_a_value_from_an_end_hook_is_counted_once(hook):
    task = type("Task", (Climber,), {hook: lambda self: self.log("late", 1.0)})()
    result = engine(max_epochs=9, callbacks=EarlyStopping("late", patience=2), **QUICK).fit(task, ONE_BATCH, ONE_BATCH)
    assert (result.epochs, result.stop_reason) == (3, "should_stop")


def test_best_is_tested_after_a_stop():
    stopper = EarlyStopping("val_loss", patience=3, mode="max")
    trainer, task = engine(max_epochs=9, callbacks=stopper), Scripted([1, 5, 2, 3, 4, 9, 9, 9, 9])
    result = trainer.fit(task, ONE_BATCH, ONE_BATCH)
    assert (result.best_step, task.weight.item()) == (2, 5)
    assert trainer.test(task, ONE_BATCH, ckpt_path="best") == {"weight": 2}
    assert (stopper.stopped_epoch, stopper.wait_count) == (4, 3)


@pytest.mark.parametrize("by_hand", [False, True])
def test_reported_resume_keeps_the_history(by_hand):
    class Save(Callback):
        def on_validation_end(self, trainer, module):
            if by_hand and trainer.global_step == 3:
                trainer.save_checkpoint("third")

    class Look(Callback):
        def on_train_start(self, trainer, module):
            self.seen = stopper.best_score, stopper.wait_count

    scores, options = [1, 2, 2, 2, 2, 2, 2], {"batches": 7, "val_check_interval": 1, "run_dir": "run"}
    fit(scores, EarlyStopping("val_loss", patience=3), Save(), max_steps=3, **options)
    stopper, look = EarlyStopping("val_loss", patience=3), Look()
    result = fit(scores, stopper, look, ckpt_path="third" if by_hand else "auto", **options)
    assert (look.seen, result.steps, result.stop_reason) == ((1, 2), 4, "should_stop")


@pytest.mark.parametrize("period", [{}, {"batches": 8, "val_check_interval": 1}])
def test_a_stopped_run_stays_stopped_unless_it_gets_more_patience(period):
    def run(patience):
        return fit([1] * 8, EarlyStopping("val_loss", patience=patience), run_dir="run", ckpt_path="auto", **period)

    assert run(2).steps == 3
    before = rows("run"), checkpoint_names("run")
    assert run(2).steps == 3
    assert (rows("run"), checkpoint_names("run")) == before
    assert run(4).steps == 5


def test_the_validation_that_closes_a_short_run_is_no_check():
    options = {"batches": 2, "check_val_every_n_epoch": 2, "run_dir": "run", "ckpt_path": "auto"}
    scores = [0, 9, 9, 5, 9, 9, 9, 4, 9, 9, 9, 4, 9, 9, 9, 9]
    fit(scores, EarlyStopping("val_loss", patience=1), max_steps=1, **options)
    assert fit(scores, EarlyStopping("val_loss", patience=1), **options).steps == 12


@pytest.mark.parametrize(("period", "steps"), [({"batches": 2}, 2), ({"batches": 8, "val_check_interval": 3}, 3)])
def test_a_typo_is_raised_at_the_first_check_and_costs_no_training(period, steps):
    with pytest.raises(ConfigurationError, match=r"EarlyStopping monitors 'val_los'.*Did you mean 'val_loss'"):
        fit([1] * 8, EarlyStopping("val_los"), run_dir="run", **period)
    task = Climber()
    assert engine(run_dir="run").test(task, ONE_BATCH, ckpt_path="last") == {"weight": steps}
    assert fit([1] * 8, EarlyStopping("val_loss", patience=9), run_dir="run", ckpt_path="auto", **period).steps == 8


def test_without_strict_a_missing_monitor_warns_once():
    with pytest.warns(StructlitWarning, match="never logged") as caught:
        assert fit([1] * 4, EarlyStopping("other", strict=False), ModelCheckpoint()).steps == 4
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "maximum"}, "Did you mean 'max'"),
        ({"patience": -1}, "patience=-1"),
        ({"min_delta": -0.1}, "Use 0.1"),
        ({"stopping_threshold": "0.8"}, "must be a number"),
        ({"monitor": None}, "Name a logged value"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ConfigurationError, match=message):
        EarlyStopping(**{"monitor": "val_loss"} | options)


def test_reported_ranks_decide_on_the_global_value():
    class Task(Climber):
        def validation_step(self, batch, batch_idx):
            self.log("accuracy", batch.mean() + (0.1 if self.current_epoch >= 2 else 0))

    def train():
        stopper = EarlyStopping("accuracy", mode="max", patience=9, stopping_threshold=0.8)
        shards = [torch.tensor([0.9]), torch.tensor([0.6])]
        result = engine(max_epochs=9, callbacks=stopper, run_dir="run").fit(Task(), ONE_BATCH * 2, shards)
        return result.epochs, [round(row["accuracy"], 4) for row in rows("run") if "accuracy" in row]

    assert on_ranks(2, train) == [(3, [0.75, 0.75, 0.85])] * 2
