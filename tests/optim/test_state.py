"""Optimizer state through a checkpoint, against the uninterrupted run."""

import pytest
import torch
from torch import nn

from structlit import TaskModule
from tests.support.tasks import assert_same, engine

IMAGES = list(torch.randn(6, 2, 3, 5, 5, generator=torch.Generator().manual_seed(0)))


class MasterWeights(torch.optim.Optimizer):
    """SGD on a float32 copy of each weight."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.float().clone())
            parameter.copy_(master.sub_(parameter.grad.float(), alpha=0.003))


class Convolution(TaskModule):
    def __init__(self, make=torch.optim.AdamW):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.make = nn.Conv2d(3, 4, 3), make

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        self.optimizer = self.make(self.parameters())
        return self.optimizer


def trained(module, run_dir, steps, **options):
    engine(max_steps=steps, run_dir=run_dir, **options).fit(module, IMAGES, ckpt_path="auto")
    return module


@pytest.mark.parametrize(
    ("before", "after"),
    [(torch.contiguous_format, torch.channels_last), (torch.channels_last, torch.contiguous_format)],
)
def test_a_resume_in_another_memory_format_keeps_each_moment_with_its_weight(before, after):
    trained(Convolution().to(memory_format=before), "run", 3)
    resumed = trained(Convolution().to(memory_format=after), "run", 12)
    assert_same(resumed, trained(Convolution(), "whole", 12), tolerance=1e-6)


@pytest.mark.parametrize("make", [MasterWeights, torch.optim.NAdam])
def test_float32_state_of_bfloat16_weights_is_not_rounded(make):
    trained(Convolution(make), "run", 3, precision="bf16-true")
    resumed, whole = (trained(Convolution(make), name, 12, precision="bf16-true") for name in ("run", "whole"))
    assert_same(resumed, whole)
    assert_same(resumed.optimizer.state_dict()["state"], whole.optimizer.state_dict()["state"])


def test_a_resume_in_another_precision_casts_the_moments():
    trained(Convolution(), "run", 3)
    resumed = trained(Convolution(), "run", 6, precision="64-true")
    assert resumed.optimizer.state[resumed.net.weight]["exp_avg"].dtype == torch.float64
    assert_same(resumed.float(), trained(Convolution(), "whole", 6), tolerance=1e-6)
