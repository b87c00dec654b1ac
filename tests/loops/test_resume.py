"""Promise 2: a killed run ends as the uninterrupted one does."""

import signal
from functools import partial

import pytest
from torch.utils.data import DataLoader

from structlit import ModelCheckpoint
from tests.support.processes import Child, on_ranks, start_ranks
from tests.support.tasks import Augmented, Classifier, KillAt, assert_same, engine, loader, rows, weights


def train(run_dir, kill_at=None):
    module = Classifier(dropout=0.3, schedule=True)
    callbacks = [ModelCheckpoint(every_n_train_steps=2), KillAt(kill_at)]
    result = engine(max_epochs=3, run_dir=run_dir, log_every_n_steps=1, callbacks=callbacks).fit(
        module, DataLoader(Augmented(101), batch_size=4, shuffle=True), loader(11, 4), ckpt_path="auto"
    )
    return weights(module), result.metrics


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_sigkill_mid_epoch_then_auto_is_bit_identical(ranks):
    expected_weights, expected_metrics = on_ranks(ranks, partial(train, "whole"))[0]

    doomed = partial(train, "killed", kill_at=15)
    children = start_ranks(ranks, doomed) if ranks > 1 else [Child(doomed)]
    assert children[0].wait() == -signal.SIGKILL
    for child in children:
        child.kill()
    assert rows("killed")[-1]["step"] == 14

    for resumed_weights, metrics in on_ranks(ranks, partial(train, "killed")):
        assert_same(resumed_weights, expected_weights)
        assert metrics == expected_metrics
    assert rows("killed") == rows("whole")
