"""Each private name of torch's that data, devices or distributed uses may go, and the public path takes over."""

import multiprocessing
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from structlit.data import shard
from structlit.data.feed import FeedContext
from structlit.data.open import open_feed
from structlit.devices.accelerator import Accelerator
from structlit.distributed import World
from structlit.distributed.dtensor import local
from structlit.utils.weights import weights_of
from tests.support.processes import Child

CPU = torch.device("cpu")


@pytest.mark.parametrize("dataset", [range(64), shard(range(64))], ids=["indexed", "streamed"])
def test_loader_workers_end_without_shutdown_workers(dataset, monkeypatch):
    # Torch calls the method itself, so it is hidden behind a generator and not deleted.
    iterate = DataLoader.__iter__
    monkeypatch.setattr(DataLoader, "__iter__", lambda loader: (batch for batch in iterate(loader)))
    before = set(multiprocessing.active_children())
    feed = open_feed(DataLoader(dataset, 2, num_workers=1), FeedContext(World(CPU), 0, "loader", training=True))
    feed.start(0)
    assert feed.take(1).fetch()[0].tolist() == [0, 1]
    assert len(set(multiprocessing.active_children()) - before) == 1
    feed.close()
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("name", ["_dispatch_key_for_device", "_dispatch_has_kernel_for_dispatch_key"])
def test_only_cuda_fuses_without_the_dispatchers_answer(name, monkeypatch):
    monkeypatch.delattr(torch._C, name)
    cuda, other = Accelerator(torch.device("cuda", 0)), Accelerator(torch.device("xpu", 0))
    assert cuda.fuses(torch.float32) and not cuda.fuses(torch.int64) and not other.fuses(torch.float32)


def test_a_shard_is_found_without_local_tensor(monkeypatch):
    rows = torch.ones(2, requires_grad=True)

    class DTensor:
        def to_local(self):
            return rows.view(2).clone() if torch.is_grad_enabled() else rows

    monkeypatch.setitem(sys.modules, "torch.distributed.tensor", SimpleNamespace(DTensor=DTensor))
    assert local(DTensor()) is rows and local(rows) is rows


def test_weights_load_without_metadata():
    source, target = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    source(torch.randn(4, 2))
    state = OrderedDict(source.state_dict())
    source.state_dict = lambda: state
    assert not hasattr(state, "_metadata")
    target.load_state_dict(weights_of(source))
    torch.testing.assert_close(target.state_dict(), state, rtol=0, atol=0)


def test_tensors_are_broadcast_without_broadcast_coalesced(tmp_path):
    def receive(rank):
        del dist._broadcast_coalesced
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        tensors = [nn.Parameter(torch.full((2,), float(rank))), (torch.arange(6).view(2, 3) * rank).t()]
        World(CPU, rank, 2).broadcast_tensors(tensors, "weights", source=1)
        dist.barrier()
        return [tensor.tolist() for tensor in tensors]

    ranks = [Child(lambda rank=rank: receive(rank)) for rank in range(2)]
    assert [rank.result() for rank in ranks] == [[[1, 1], [[0, 3], [1, 4], [2, 5]]]] * 2


def test_another_thread_may_issue_a_collective_only_in_a_backward_pass():
    world, weight = World(CPU, size=2), torch.ones((), requires_grad=True)

    def collective(_=None):
        with world.collective("sum"):
            pass

    weight.register_hook(collective)
    with ThreadPoolExecutor(1) as thread:
        thread.submit((weight * 2).backward).result()
        with pytest.raises(RuntimeError, match="background thread"):
            thread.submit(collective).result()
    assert world.pulse.collectives == 1
