"""A module with everything that sharding could get wrong, and the plain loop that it is held to."""

import os

import torch
import torch.nn.functional as F
from torch import nn

from structlit import TaskModule
from structlit.distributed.dtensor import whole
from tests.support.processes import on_ranks
from tests.support.tasks import assert_same, engine, loader, points

BATCH = 12
"""The joint batch, which 1, 2, 3 and 4 ranks divide."""


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        # Seven rows split unevenly, and the gate's one row leaves ranks with none.
        self.inner, self.gate, self.dropout = nn.Linear(7, 7), nn.Linear(7, 1), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.inner(x).tanh()) * self.gate(x).sigmoid()


class Tower(TaskModule):
    """Units, weights outside them, and a tie between two layers of a container."""

    def __init__(self, dropout=0.0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            self.offset = nn.Parameter(torch.randn(6))
            self.stem = nn.Linear(6, 7)
            self.blocks = nn.Sequential(Block(dropout), nn.Linear(7, 7), Block(dropout), nn.Linear(7, 7))
            self.blocks[3].weight = self.blocks[1].weight
            self.head = nn.Linear(7, 3)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x + self.offset)))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.log("accuracy", (logits.argmax(1) == batch[1]).float().mean())
        self.log("count", len(logits), reduce_fx="sum")

    test_step = validation_step

    def optimizer(self):
        # A large eps, or Adam would turn the rounding of a gradient near zero into a whole step.
        return torch.optim.AdamW(self.parameters(), lr=0.02, eps=1e-4, weight_decay=0.1)

    def configure_optimizers(self):
        optimizer = self.optimizer()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def plain_loop(module, samples=49, epochs=2, accumulate=1, clip=None, loss_of=None, before_step=None):
    """The weights after training on joint batches. `loss_of` gets each step's sample indices, to leave some out."""
    configured, data, step = module.configure_optimizers(), points(samples), 0
    optimizer, scheduler = configured["optimizer"], configured["lr_scheduler"]["scheduler"]
    for _ in range(epochs):
        for indices in torch.arange(samples).split(BATCH * accumulate):
            if before_step:
                before_step(module, optimizer, step)
            optimizer.zero_grad()
            (loss_of(module, data, indices) if loss_of else module.loss(data[indices])).backward()
            if clip:
                nn.utils.clip_grad_norm_(module.parameters(), clip)
            optimizer.step()
            scheduler.step()
            step += 1
    return whole_weights(module)


def ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


def rank():
    return int(os.environ.get("RANK", 0))


def fit(module, strategy, samples=49, ckpt_path=None, val=None, shuffle=False, **options):
    """This rank's part in `plain_loop`'s training. The last batch has one sample, so all ranks but one are idle."""
    defaults = {"max_epochs": 2, "enable_checkpointing": "run_dir" in options, "logger": False}
    data = loader(samples, BATCH // ranks(), shuffle=shuffle)
    engine(strategy=strategy, **defaults | options).fit(module, data, val, ckpt_path=ckpt_path)
    return whole_weights(module)


def whole_weights(module):
    return {name: whole(tensor).detach().clone() for name, tensor in module.state_dict().items()}


def assert_follows(all_weights, expected, tolerance=1e-5):
    for weights in all_weights:
        assert_same(weights, expected, tolerance)
        assert_same(weights, all_weights[0])


def failure(function, *args, **kwargs):
    """The text of the exception that every rank raises."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


class Scenarios:
    """Functions that run one after another in a single job, because starting one costs more than they do."""

    def __init__(self):
        self._functions, self._results = [], {}

    def __call__(self, function):
        self._functions.append(function)
        return function

    def __contains__(self, function):
        return function in self._functions

    def results(self, function, count, *args, per_node=None):
        """What `function(*args)` returned on each rank."""
        key, functions = (count, args), self._functions
        if key not in self._results:
            try:
                self._results[key] = on_ranks(count, lambda: _run(functions, args), per_node, timeout=280)
            except Exception as error:
                self._results[key] = error
        if isinstance(self._results[key], Exception):
            raise self._results[key]
        return [results[function.__name__] for results in self._results[key]]


def _run(functions, args):
    results, home = {}, os.getcwd()
    for function in functions:
        print("Scenario", function.__name__, flush=True)
        folder = os.path.join(home, "-".join([function.__name__, *map(str, args)]))
        os.makedirs(folder, exist_ok=True)
        os.chdir(folder)
        results[function.__name__] = function(*args)
    return results
