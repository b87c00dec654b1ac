"""What the tests of the callbacks share."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from structlit import TaskModule
from tests.support.killing import killed_and_resumed
from tests.support.processes import on_ranks
from tests.support.tasks import Classifier

ONE_BATCH = [torch.zeros(1)]


class Climber(TaskModule):
    """One weight that starts at 0 and grows by 1 at each step, so that it equals `global_step`."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return -self.weight

    def validation_step(self, batch, batch_idx):
        self.log("weight", self.weight)

    test_step = validation_step

    def predict_step(self, batch):
        return self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class Normed(Classifier):
    """A Classifier with running statistics."""

    def __init__(self, lr=0.01, dropout=0.0):
        super().__init__(lr, dropout)
        self.net.insert(1, nn.BatchNorm1d(16))


def loss_over(net, data):
    """The mean loss over a loader's whole data set, without the Engine."""
    x, y = data.dataset.tensors
    modes = {part: part.training for part in net.modules()}
    with torch.no_grad():
        loss = F.cross_entropy(net.eval()(x), y).item()
    for part, training in modes.items():
        part.training = training
    return loss


def plain_step(module, optimizer, batch):
    optimizer.zero_grad()
    F.cross_entropy(module(batch[0]), batch[1]).backward()
    optimizer.step()


def whole_and_resumed(ranks, train, kill_at):
    """Each rank's `train(run_dir, kill_at)`: uninterrupted, and resumed after a real SIGKILL."""
    whole = on_ranks(ranks, partial(train, "whole", None))
    return whole, killed_and_resumed(ranks, train, kill_at)
