"""A user's classes, as a config names them, and the plain loop that they are compared with."""

import enum
import os
import signal
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

from structlit import DataModule, TaskModule
from tests.support.tasks import loader

if TYPE_CHECKING:
    from decimal import Decimal

HERE = "tests.cli.project"
CONFIG = f"""\
seed_everything: 7
model:
  class_path: {HERE}.Net
  init_args:
    width: 8
data:
  class_path: {HERE}.Points
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 5e-2
    betas: [0.8, 0.99]
lr_scheduler:
  class_path: torch.optim.lr_scheduler.StepLR
  init_args: {{step_size: 1, gamma: 0.9}}
trainer:
  gpus: 0
  max_epochs: 4
  run_dir: run
  fuse_optimizer: false
  enable_progress_bar: false
  log_every_n_steps: 1
"""


class Net(TaskModule):
    def __init__(
        self, width: int = 16, fault: str = "", token: str | None = None, source: str = "https://a.invalid?dl=1"
    ):
        super().__init__()
        if fault == "killed" and "SPARE" not in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
        self.fault = fault
        self.net = nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 3))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        if self.fault == "raises":
            raise ValueError("the user's own")
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss * float("nan") if self.fault == "diverges" else loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.net = tied_network()


def tied_network():
    net = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 3))
    net[2].weight = net[0].weight
    return net


class Untested(TaskModule):
    def training_step(self, batch):
        raise AssertionError("It must not train.")


class Points(DataModule):
    def __init__(self, batch_size: int = 8, storage_options: dict | None = None):
        self.batch_size = batch_size

    def train_dataloader(self):
        return loader(32, self.batch_size)

    def val_dataloader(self):
        return loader(16, self.batch_size, seed=1)

    def test_dataloader(self):
        return loader(20, self.batch_size, seed=2)

    predict_dataloader = test_dataloader


def plain_loop(epochs=4, seed=7):
    """CONFIG by hand: the weights after each epoch."""
    torch.manual_seed(seed)
    model, history = Net(8), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, betas=(0.8, 0.99))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    for _ in range(epochs):
        for x, y in loader(32, 8):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        scheduler.step()
        history.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
    return history


class Colour(enum.Enum):
    red = 1
    green = 2


@dataclass
class Shape:
    depth: int = 2
    rate: float = 0.5


class Typed(TaskModule):
    def __init__(
        self,
        lr: float = 0.1,
        steps: int = 1,
        name: str = "a",
        flag: bool = False,
        limit: int | float | None = None,
        sizes: list[int] | None = None,
        pair: tuple[float, float] = (0.0, 1.0),
        weights: dict[int, float] | None = None,
        mode: Literal["mean", "sum"] = "mean",
        colour: Colour = Colour.red,
        folder: Path | None = None,
        shape: Shape | None = None,
        backbone: nn.Module | None = None,
        make: Callable[[Iterable], Optimizer] = torch.optim.SGD,
        activation: Callable[[torch.Tensor], torch.Tensor] = F.relu,
        untyped=None,
        unknown: "Decimal | None" = None,
        sloppy: int = None,  # noqa: RUF013
    ):
        super().__init__()
        self.save_hyperparameters()


class Forwarding(Typed):
    def __init__(self, depth: int, **kwargs):
        super().__init__(**kwargs)
