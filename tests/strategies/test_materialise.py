import pytest
import torch
from torch import nn

from structlit.errors import ConfigurationError
from structlit.strategies.materialise import materialise
from tests.support.tasks import assert_same

CPU = torch.device("cpu")


class Constant(nn.Sequential):
    def reset_parameters(self):
        for parameter in self.parameters():
            parameter.fill_(7)


def test_weights_are_those_of_a_module_built_on_the_device():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LSTM(4, 2))

    expected = build()
    with torch.device("meta"):
        module = build()
    materialise(module, CPU)
    assert_same(module, expected)


def test_a_parent_initialises_its_children_unless_some_have_real_weights():
    pretrained = nn.Linear(2, 2)
    before = pretrained.weight.clone()
    with torch.device("meta"):
        module = Constant(Constant(nn.Linear(2, 2)), pretrained)
    materialise(module, CPU)
    assert module[0][0].weight.eq(7).all()
    assert_same(pretrained.weight, before)


def test_ties_and_frozen_flags_stay():
    with torch.device("meta"):
        module = nn.Sequential(nn.Embedding(5, 4).requires_grad_(False), nn.Linear(4, 5, bias=False))
    module[1].weight = module[0].weight
    materialise(module, CPU)
    assert module[1].weight is module[0].weight
    assert not (module[0].weight.is_meta or module[0].weight.requires_grad)


def test_a_tensor_that_nothing_fills_is_named():
    module = nn.Sequential(nn.Identity())
    module[0].register_buffer("mask", torch.ones(2, device="meta"))
    with pytest.raises(ConfigurationError, match=r"self\.0 \(Identity\).*reset_parameters"):
        materialise(module, CPU)
