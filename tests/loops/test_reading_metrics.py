"""`callback_metrics` in `on_train_batch_end`: this step's values however they are reached, and free if they are not."""

import warnings
from functools import partial
from operator import attrgetter

import pytest
import torch

from structlit import Callback, ModelCheckpoint
from structlit.errors import StructlitWarning
from structlit.loops.steps import batch_end
from structlit.metrics.tracker import MetricTracker
from tests.support.processes import on_ranks
from tests.support.tasks import Classifier, assert_same, engine, loader, rows, weights


def through_a_function(trainer):
    return trainer.callback_metrics


WAYS = {
    "function": through_a_function,
    "getattr": lambda trainer: getattr(trainer, "callback_" + "metrics"),
    "attrgetter": attrgetter("logged_metrics"),
    "module": lambda trainer: trainer.lightning_module.trainer.callback_metrics,
}


class Reader(Callback):
    def __init__(self, way=through_a_function, steps=range(99), ranks=range(9), then=lambda trainer: None):
        self.way, self.steps, self.ranks, self.then, self.seen = way, steps, ranks, then, {}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.log("from_hook", float(batch[0].sum()), on_step=False, on_epoch=True)
        if trainer.global_step in self.steps and trainer.global_rank in self.ranks:
            self.seen[trainer.global_step] = self.way(trainer)["loss_step"].item()
        self.then(trainer)


def fit(reader, run_dir, batch=4, **options):
    options = {"max_epochs": 1, "run_dir": run_dir, "callbacks": reader} | options
    result = engine(**options).fit(module := Classifier(), loader(46, batch), ckpt_path="auto")
    return weights(module), result.metrics


def logged_losses(batch):
    """From a run that logs every step, and reads nothing."""
    fit(None, "logged", batch, log_every_n_steps=1)
    return {row["step"]: row["loss_step"] for row in rows("logged") if "loss_step" in row}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("steps", [range(1, 13), [7, 11]], ids=["always", "late"])
def test_a_read_gives_the_steps_own_value_and_changes_no_result(way, steps):
    (trained, metrics), expected = fit(reader := Reader(WAYS[way], steps), "read"), logged_losses(4)
    assert reader.seen == {step: expected[step] for step in steps}
    unread = fit(Reader(steps=()), "unread")
    assert_same(trained, unread[0])
    assert metrics == unread[1]


def test_a_hook_that_reads_nothing_causes_no_sync(monkeypatch):
    syncs, sync = [], MetricTracker.sync_step
    monkeypatch.setattr(MetricTracker, "sync_step", lambda *args, **options: syncs.append(1) or sync(*args, **options))
    fit(None, "none")
    without = len(syncs)
    fit(Reader(steps=()), "silent")
    fit(Reader(steps=(), then=lambda trainer: trainer.strategy.barrier()), "meeting")
    assert len(syncs) == 3 * without < 18


CASES = {
    "all ranks": {},
    "first rank": {"ranks": [0]},
    "last rank, late": {"ranks": [1], "steps": [3, 5]},
    "late, before a barrier": {"ranks": [0], "steps": [3], "then": lambda trainer: trainer.strategy.barrier()},
    "late, before a broadcast": {"ranks": [1], "steps": [4], "then": lambda trainer: trainer.strategy.broadcast(1)},
    "late, before a gather": {"ranks": [0], "steps": [3], "then": lambda trainer: trainer.model.all_gather(1.0)},
    "before torch's own barrier": {"ranks": [0], "then": lambda trainer: torch.distributed.barrier()},
}


def test_any_of_the_ranks_may_read():
    def job():
        readers = {name: Reader(**options) for name, options in CASES.items()}
        metrics = [fit(reader, f"run-{place}")[1] for place, reader in enumerate(readers.values())]
        return {name: reader.seen for name, reader in readers.items()}, metrics, fit(Reader(steps=()), "unread")[1]

    expected = logged_losses(8)
    for rank, (seen, metrics, unread) in enumerate(on_ranks(2, job)):
        assert metrics == [unread] * len(CASES)
        for name, options in CASES.items():
            steps = options.get("steps", expected) if rank in options.get("ranks", [rank]) else ()
            assert seen[name] == pytest.approx({step: expected[step] for step in steps}, abs=1e-6), name


def test_a_late_read_that_the_others_cannot_join_warns_once_and_does_not_hang():
    def job():
        batch_end._PATIENCE = 0.5
        reader = Reader(ranks=[0], steps=[3, 5], then=lambda trainer: torch.distributed.barrier())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", StructlitWarning)
            fit(reader, "run")
        return reader.seen, [str(each.message) for each in caught if each.category is StructlitWarning]

    (seen, messages), _ = on_ranks(2, job)
    expected = logged_losses(8)
    assert seen == pytest.approx({3: expected[1], 5: expected[5]}, abs=1e-6)
    assert len(messages) == 1 and "an earlier step's values" in messages[0]


class Steered(Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.trainer.callback_metrics.get("loss_step", 2.0)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        pass


def test_a_step_that_steers_by_the_latest_sync_resumes_exactly_on_two_ranks():
    def train(run_dir, steps):
        runner = engine(max_steps=steps, run_dir=run_dir, callbacks=ModelCheckpoint(every_n_train_steps=3))
        runner.fit(module := Steered(), loader(64, 4), ckpt_path="auto")
        return weights(module)

    whole, _, resumed = on_ranks(2, lambda: [train("whole", 6), train("resumed", 3), train("resumed", 6)])[0]
    assert_same(resumed, whole)


class MidWindow(Callback):
    """Reads after the first batch of every third window, where it gets the values of the step before."""

    def __init__(self):
        self.seen = {}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx % 6 == 0:
            self.seen[batch_idx] = float(through_a_function(trainer).get("loss_step", -1))


def test_a_resumed_run_reads_what_the_uninterrupted_one_did():
    train = partial(fit, batch=2, accumulate_grad_batches=2)
    train([whole := MidWindow(), ModelCheckpoint()], "whole")
    train([MidWindow(), ModelCheckpoint()], "resumed", max_steps=4)
    train([resumed := MidWindow(), ModelCheckpoint()], "resumed")
    assert resumed.seen == {12: whole.seen[12], 18: whole.seen[18]}
