import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop

from structlit import TaskModule
from structlit.optim.fusing import fuse
from tests.support.tasks import Classifier, assert_same, engine, loader


class Mine(AdamW):
    pass


@pytest.mark.parametrize(
    ("make", "fused"),
    [
        (Adam, True),
        (AdamW, True),
        (lambda p: SGD(p, momentum=0.9), True),
        (lambda p: SGD(p, momentum=0.9, dampening=0.1), False),
        (lambda p: AdamW(p, foreach=True), False),
        (lambda p: AdamW(p, fused=False), False),
        (Mine, False),
        (lambda p: Adam(nn.LazyLinear(2).parameters()), False),
        (RMSprop, False),
        (lambda p: Adam([nn.Parameter(torch.ones(2, dtype=torch.complex64))]), False),
        (lambda p: Adam([nn.Parameter(torch.ones(2, 3).T)]), False),
    ],
)
def test_only_open_and_safe_choices_are_fused(make, fused):
    optimizer = make(nn.Linear(2, 2).parameters())
    assert fuse(optimizer) == bool(optimizer.param_groups[0].get("fused")) == fused


class Momentum(Classifier):
    """Its first step overflows under fp16, and its last layer joins in late."""

    def training_step(self, batch, batch_idx):
        self.net[3].requires_grad_(self.global_step > 2)
        return F.cross_entropy(self(batch[0]), batch[1]) * (100 if self.global_step == 0 else 0.1)

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0.01, momentum=0.9, weight_decay=0.01)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_fused_sgd_follows_the_default_one(precision):
    fused, plain = Momentum(), Momentum()
    engine(precision=precision, max_epochs=2).fit(fused, loader(20, 4))
    engine(precision=precision, max_epochs=2, fuse_optimizer=False).fit(plain, loader(20, 4))
    assert_same(fused, plain, 1e-5)


def test_sparse_gradients_fall_back_and_can_be_clipped():
    class Lookup(TaskModule):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, sparse=True)

        def training_step(self, batch, batch_idx):
            return (self.table(batch) * torch.tensor([3.0, 4.0])).sum()

        def configure_optimizers(self):
            return SGD(self.parameters(), lr=1.0)

    module = Lookup()
    engine(gradient_clip_val=1.0).fit(module, [torch.tensor([1, 1])])
    torch.testing.assert_close(module.table.weight.data, torch.tensor([[0, 0], [-0.6, -0.8], [0, 0]]))


def test_hooks_and_patches_on_the_optimizer_still_run():
    calls = []

    class Hooked(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            optimizer = self.optimizers()
            if batch_idx == 1:
                self.handle = optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
            elif batch_idx == 2:
                self.handle.remove()
                optimizer.step = lambda: calls.append("patch")

    engine().fit(Hooked(), loader(12, 4))
    assert calls == ["hook", "patch"]


def test_a_group_that_is_added_later_works_under_the_scaler():
    class Growing(Classifier):
        def configure_optimizers(self):
            return AdamW(self.net[3].parameters())

        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.zero_grad()
                self.optimizers().add_param_group({"params": self.net[0].parameters()})

    fused, plain = Growing(), Growing()
    engine(precision="16-mixed", max_epochs=2).fit(fused, loader(20, 4))
    engine(precision="16-mixed", max_epochs=2, fuse_optimizer=False).fit(plain, loader(20, 4))
    assert_same(fused, plain, 1e-5)
