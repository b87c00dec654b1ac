import argparse
import datetime
import enum
import io
import pathlib
from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch

from structlit.checkpoint.encoding import decode
from structlit.checkpoint.snapshot import Snapshots
from structlit.errors import CheckpointError


class Colour(enum.Enum):
    RED = 1


class Tagged(torch.Tensor):
    pass


def take(snapshots, value):
    return snapshots.take({"value": value}, 0, lambda path: False)["state.pt"]["value"]


def round_trip(value):
    file = io.BytesIO()
    torch.save(take(Snapshots(), value), file)
    return decode(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 2**130, -0.0, float("inf"), 1j, "é\ud800", b"", b"\xff", bytearray(b"a"), (), [(), [1, "a"]]),
        *({1, 2}, frozenset("a"), range(1, 9, 2), deque([1], 3), Counter("aab"), defaultdict(list, a=[1])),
        *({(1, 2): 3}, {"__structlit__": "set"}, Colour.RED, argparse.Namespace(a=1), pathlib.Path("a/b")),
        *(datetime.timedelta(1, 2, 3), datetime.datetime(2020, 1, 2, 3), datetime.date(2020, 1, 2)),
        *(np.float32(1.5), np.bool_(True), np.arange(6).reshape(2, 3).T, np.zeros((0, 2)), np.array(["ab"])),
        *(torch.bfloat16, torch.Size([2]), torch.device("cpu"), torch.ones(2).expand(3, 2), torch.zeros(0)),
        *(torch.arange(6.0).view(2, 3).t(), torch.ones(2, dtype=torch.bfloat16), torch.eye(2).to_sparse()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_as_it_was(value):
    assert repr(round_trip(value)) == repr(value)


def test_a_tensor_subclass_comes_back_as_a_tensor():
    assert round_trip(torch.ones(2).as_subclass(Tagged)).tolist() == [1, 1]
    assert round_trip(torch.nn.Parameter(torch.ones(2))).tolist() == [1, 1]


def test_an_object_is_refused_with_its_place():
    with pytest.raises(CheckpointError, match=r"\['value'\]\['a'\]\[1\] is a object"):
        round_trip({"a": [0, object()]})


def test_a_snapshot_is_a_copy_in_reused_buffers_and_keeps_ties():
    snapshots, weight = Snapshots(), torch.zeros(4)
    first, tied = take(snapshots, [weight, weight.detach()])
    weight += 1
    assert tied is first and first.tolist() == [0] * 4
    second, _ = take(snapshots, [weight, weight.detach()])
    assert second.data_ptr() == first.data_ptr() and second.tolist() == [1] * 4
