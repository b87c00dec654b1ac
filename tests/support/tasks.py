"""Small tasks and data that many tests share."""

import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from structlit import Callback, Engine, TaskModule
from structlit.distributed.dtensor import whole


def engine(**options):
    """An Engine on the CPU that shows no progress."""
    if "processes" not in options:
        options.setdefault("gpus", 0)
    return Engine(**{"enable_progress_bar": False, **options})


def points(count, seed=0):
    """`count` samples of 6 features and one of 3 classes."""
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(count, 6, generator=generator), torch.randint(3, (count,), generator=generator))


def loader(count, batch_size, seed=0, **options):
    return DataLoader(points(count, seed), batch_size=batch_size, **options)


def network(dropout=0.0):
    """Always the same weights, without touching the global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 3))


class Classifier(TaskModule):
    def __init__(self, lr=0.01, dropout=0.0, schedule=False):
        super().__init__()
        self.save_hyperparameters()
        self.net = network(dropout)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        if not self.hparams.schedule:
            return optimizer
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Augmented(Dataset):
    """`points`, with noise from torch, NumPy and `random`."""

    def __init__(self, count):
        self.points = points(count)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        x, y = self.points[index]
        return x + 0.1 * torch.randn(6) + 0.1 * float(np.random.randn()) + 0.1 * random.gauss(0, 1), y


class KillAt(Callback):
    """Sends this process a signal after a step, on one rank. It waits for nothing, a write in progress included."""

    def __init__(self, step, number=signal.SIGKILL, rank=0):
        self.step, self.number, self.rank = step, number, rank

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step == self.step and trainer.global_rank == self.rank:
            os.kill(os.getpid(), self.number)


def weights(module):
    return {name: whole(tensor).detach().cpu().clone() for name, tensor in module.state_dict().items()}


def assert_same(actual, expected, tolerance=0.0):
    """Modules or their `weights`; by default bit for bit."""
    actual, expected = (weights(item) if isinstance(item, nn.Module) else item for item in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def rows(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def checkpoint_names(run_dir):
    return sorted(path.name for path in (Path(run_dir) / "checkpoints").iterdir())
