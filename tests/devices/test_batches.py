"""How batches reach the device."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from structlit import DataModule
from structlit.devices import device_for
from tests.data.support import Watcher
from tests.simulator import simulated
from tests.support.sources import Stream
from tests.support.tasks import engine

Pair = namedtuple("Pair", "x y")


@dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor


class Graph:
    """Its `to` takes nothing but the device, converts one tensor, and keeps another on the host."""

    def __init__(self, x, y):
        self.x, self.y, self.sizes = x, y, torch.tensor([len(x)])

    def to(self, device):
        self.x, self.y = self.x.to(device=str(device), dtype=torch.float32), self.y.to(device, torch.int64)
        self.sizes = self.sizes.to("cpu")
        return self


def encoding(x, y):
    from transformers import BatchEncoding

    return BatchEncoding({"x": x, "y": y})


def packed(x, y):
    return pack_sequence(list(x[:, None]), enforce_sorted=False), y


def fields(batch):
    return batch.x, batch.y


CONTAINERS = {
    "tuple": (lambda x, y: (x, y), tuple),
    "nested": (lambda x, y: {"in": [x, "text"], "out": {"y": y}}, lambda b: (b["in"][0], b["out"]["y"])),
    "namedtuple": (Pair, fields),
    "dataclass": (Record, fields),
    "namespace": (lambda x, y: SimpleNamespace(x=x, y=y), fields),
    "expanded": (lambda x, y: (x[:1].expand_as(x), y), tuple),
    "own to": (lambda x, y: Graph(x.double(), y.int()), fields),
    "BatchEncoding": (encoding, fields),
    "PackedSequence": (packed, lambda b: (b[0].data, b[1])),
}
"""How to put inputs and labels into each kind of batch, and how to get them out."""


@simulated
def test_every_container_arrives_whole_without_a_wait_while_the_device_is_busy():
    x, y, place = torch.randn(4, 6), torch.arange(4), torch.device("simu", 1)
    for name, (pack, unpack) in CONTAINERS.items():
        expected, batch = unpack(device_for(torch.device("cpu")).send(pack(x, y))), pack(x, y)
        torch.simu.stall(0.05)
        torch.simu.waits.clear()
        moved = device_for(place).send(batch)
        assert not torch.simu.waits, name
        assert type(moved) is type(batch) and {part.device for part in unpack(moved)} == {place}
        torch.testing.assert_close([part.cpu() for part in unpack(moved)], expected, rtol=0, atol=0)
    assert device_for(place).send(Graph(x, y)).sizes.is_cpu


@simulated
def test_the_default_transfer_takes_any_device_and_leaves_the_current_one_and_its_stream():
    torch.accelerator.set_device_index(2)
    stream, transfer = torch.accelerator.current_stream(), DataModule().transfer_batch_to_device
    moved = [transfer(torch.ones(1), torch.device(name), 0).device for name in ("simu:3", "simu", "cpu")]
    assert list(map(str, moved)) == ["simu:3", "simu:2", "cpu"]
    assert (torch.accelerator.current_device_index(), torch.accelerator.current_stream()) == (2, stream)


class Keeps(Watcher):
    def note(self, batch, batch_idx):
        torch.simu.stall(0.02)
        return batch


@pytest.mark.parametrize("indexed", [False, True])
@simulated
def test_a_source_may_write_over_its_pinned_buffer_while_the_device_is_behind(indexed):
    buffer = torch.zeros(1).pin_memory()
    data = DataLoader(range(5) if indexed else Stream(range(5)), collate_fn=lambda items: buffer.fill_(items[0]))
    engine(gpus=1, max_epochs=1).fit(module := Keeps(), data)
    assert torch.cat(module.seen).tolist() == [0, 1, 2, 3, 4]
