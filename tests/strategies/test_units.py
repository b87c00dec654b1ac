from torch import nn

from structlit.strategies.sharded.units import choose
from tests.strategies.jobs import Block, Tower


def names(module, policy=None):
    chosen = choose(module, policy)
    return [name for name, part in module.named_modules() if any(part is unit for unit in chosen)]


def test_layers_that_share_weights_with_the_outside_are_no_units():
    assert names(Tower()) == ["blocks.0", "blocks.2"]
    assert "blocks.1" not in names(Tower(), nn.Linear)


def test_a_block_that_is_used_twice_is_one_unit():
    block = Block()
    assert names(nn.Sequential(block, nn.ReLU(), block, Block())) == ["0", "3"]


def test_containers_that_cannot_be_called_are_looked_into():
    pairs = nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in range(2))
    assert names(nn.ModuleDict({"pairs": pairs})) == ["pairs.0.0", "pairs.0.1", "pairs.1.0", "pairs.1.1"]


def test_an_element_that_is_most_of_the_model_is_divided_further():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    assert names(nn.Sequential(nn.Linear(2, 8), encoder)) == ["0", "1", "1.layers.0", "1.layers.1"]
