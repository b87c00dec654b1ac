import dataclasses
import random
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from structlit import TaskModule
from structlit.devices import device_for
from structlit.utils.tree import fingerprint, leaves, map_tensors, sample_count
from tests.support.tasks import engine

Pair = namedtuple("Pair", "a b")
META = torch.device("meta")


@dataclasses.dataclass(frozen=True)
class Frozen:
    a: object
    b: object


@dataclasses.dataclass
class Both(Mapping):
    first: object = None
    second: object = None

    def __getitem__(self, key):
        return getattr(self, key)

    def __iter__(self):
        return iter(["first", "second"])

    def __len__(self):
        return 2


CONTAINERS = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    Pair,
    Frozen,
    Both,
    lambda a, b: {"a": a, "b": b},
    lambda a, b: OrderedDict(a=a, b=b),
    lambda a, b: defaultdict(list, a=a, b=b),
    lambda a, b: UserDict(a=a, b=b),
    lambda a, b: MappingProxyType({"a": a, "b": b}),
    lambda a, b: SimpleNamespace(a=a, b=b),
]


def nested(generator, depth, leaf):
    if depth == 0:
        return generator.choice([leaf, leaf, None, "text", 3])
    return generator.choice(CONTAINERS)(nested(generator, depth - 1, leaf), nested(generator, depth - 1, leaf))


@pytest.mark.parametrize("seed", range(40))
def test_any_nesting_keeps_its_types_and_leaves_the_original_alone(seed):
    batch, twin = (nested(random.Random(seed), 3, torch.ones(2)) for _ in range(2))
    expected = nested(random.Random(seed), 3, torch.ones(2, device=META))
    assert repr(device_for(META).send(batch)) == repr(expected)
    assert repr(batch) == repr(twin)


def test_reported_namedtuple_and_dataclass_mapping():
    moved = device_for(META).send(Pair(torch.ones(1), torch.ones(1)))
    assert type(moved) is Pair and moved.a.is_meta and moved.b.is_meta
    doubled = map_tensors(Both(None, torch.ones(2)), lambda tensor: tensor * 2)
    assert type(doubled) is Both and doubled.first is None and doubled.second.tolist() == [2, 2]


def test_reported_batch_types_reach_the_step():
    class Looking(TaskModule):
        def predict_step(self, batch):
            return type(batch).__name__, [getattr(leaf, "dtype", None) for leaf in leaves(batch)]

    batches = [Pair(torch.ones(1), torch.ones(1)), Both(None, torch.ones(2))]
    assert engine(precision="64-true").predict(Looking(), batches) == [
        ("Pair", [torch.float64] * 2),
        ("Both", [None, torch.float64]),
    ]
    assert device_for(META).send(batches[1]).second.is_meta and device_for(META).send(batches[1]).first is None


def test_packed_sequences_deques_and_objects_with_a_to_method():
    class Graph:
        def to(self, device):
            return ("moved", device)

    packed, queue, graph = device_for(META).send([pack_sequence([torch.ones(2)]), deque([torch.ones(1)], 5), Graph()])
    assert packed.data.is_meta and packed.batch_sizes.is_cpu
    assert queue.maxlen == 5 and queue[0].is_meta
    assert graph == ("moved", META)


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        (torch.ones(5, 2), 5),
        ({"id": 7, "x": np.ones((3, 2))}, 3),
        ((["a", "b", "c", "d"], torch.ones(4)), 4),
        (Both(None, torch.ones(6)), 6),
        (pack_sequence([torch.ones(3), torch.ones(1)]), 2),
        (torch.tensor(1.0), 1),
        (object(), 1),
    ],
)
def test_sample_count(batch, count):
    assert sample_count(batch) == count


def test_fingerprints_follow_values():
    assert fingerprint({"x": torch.ones(2).bfloat16()}) == fingerprint({"x": torch.ones(2).bfloat16()})
    assert fingerprint([torch.ones(2)]) != fingerprint([torch.zeros(2)])
    assert fingerprint(object()) is None
    assert list(leaves({"a": [1, 2]})) == [[1, 2]]
