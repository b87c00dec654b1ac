"""What the tests of several data sets share."""

from functools import partial

import torch
from torch import nn

from structlit import TaskModule
from tests.support.tasks import engine

quiet = partial(engine, enable_checkpointing=False, logger=False, fuse_optimizer=False)


class Watcher(TaskModule):
    """Keeps in `seen` what a subclass's `note` makes of each training batch, and raises at step `fail_at`."""

    def __init__(self, fail_at=None):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))
        self.seen, self.fail_at = [], fail_at

    def training_step(self, batch, batch_idx):
        if self.global_step == self.fail_at:
            raise KeyError("mine")
        self.seen.append(self.note(batch, batch_idx))
        return self.w * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
