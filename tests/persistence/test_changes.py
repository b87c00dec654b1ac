"""Settings that were edited between a checkpoint and its resume."""

import pytest
import torch
from torch.optim import lr_scheduler

from structlit import Callback
from structlit.errors import CheckpointError, StructlitWarning
from tests.support.saving import At, train
from tests.support.tasks import Classifier, assert_same

SCHEDULES = {
    "none": None,
    "step": lambda optimizer, lr: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "cosine": lambda optimizer, lr: lr_scheduler.CosineAnnealingLR(optimizer, 20),
    "warmup": lambda optimizer, lr: lr_scheduler.LambdaLR(optimizer, lambda step: step / 10),
    "one cycle": lambda optimizer, lr: lr_scheduler.OneCycleLR(optimizer, lr, total_steps=20),
    "sequence": lambda optimizer, lr: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)], [5]
    ),
}


class Scheduled(Classifier):
    def __init__(self, lr, kind="none", optimizer=torch.optim.Adam):
        super().__init__(lr)
        self.hparams.clear()
        self.lr, self.kind, self.optimizer, self.rates = lr, kind, optimizer, []

    def on_before_optimizer_step(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters(), lr=self.lr)
        if SCHEDULES[self.kind] is None:
            return optimizer
        return [optimizer], [{"scheduler": SCHEDULES[self.kind](optimizer, self.lr), "interval": "step"}]


def test_reported_a_changed_rate_is_reported_and_the_stored_one_applies():
    train(module=Classifier(lr=0.1), steps=3)
    module = Classifier(lr=0.01)
    with pytest.warns(StructlitWarning, match=r': lr was 0\.1 and is now 0\.01\. The stored.*resume_with="new"'):
        resumed, _ = train(module=module, steps=6)
    assert module.hparams.lr == 0.1
    assert_same(resumed, train("whole", module=Classifier(lr=0.1), steps=6)[0])


def test_reported_the_new_rate_wins_when_asked_with_weights_and_moments_kept():
    train(module=Classifier(lr=0.1), steps=3)
    with pytest.warns(StructlitWarning, match="The new values apply"):
        train(module=Classifier(lr=0.01), steps=5, resume_with="new")
    # From here on the new rate is the stored one.
    resumed, _ = train(module=Classifier(lr=0.01), steps=6)
    by_hand = At(3, lambda trainer: trainer.optimizers[0].param_groups[0].update(lr=0.01))
    assert_same(resumed, train("whole", by_hand, module=Classifier(lr=0.1), steps=6)[0])


@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_new_rate_keeps_its_place_in_the_schedule(kind):
    train(module=Scheduled(0.1, kind), steps=3)
    resumed, whole = Scheduled(0.01, kind), Scheduled(0.01, kind)
    with pytest.warns(StructlitWarning, match=r"lr was 0\.1 and is now 0\.01"):
        train(module=resumed, steps=9, resume_with="new")
    train("whole", module=whole, steps=9)
    assert resumed.rates == pytest.approx(whole.rates[3:])


def test_a_hyperparameter_that_training_changed_is_restored_without_a_warning():
    train("run", At(1, lambda trainer: trainer.lightning_module.hparams.update(lr=7.0)), steps=2)
    module = Classifier(dropout=0.3, schedule=True)
    train(module=module, steps=3)
    assert module.hparams.lr == 7.0


def test_another_optimizer_is_refused_with_the_way_out():
    train(module=Scheduled(0.1), steps=1)
    with pytest.raises(CheckpointError, match=r"Adam.*SGD.*load_weights"):
        train(module=Scheduled(0.1, optimizer=torch.optim.SGD))


def test_a_callback_that_was_dropped_is_reported():
    class Counting(Callback):
        def state_dict(self):
            return {"count": 1}

    train("run", Counting(), steps=1)
    with pytest.warns(StructlitWarning, match="Counting, but this Engine has no such callback"):
        train(steps=2)
