"""Counting and aborting an accelerator's collectives, on a torch that has lost one of its private names."""

import pytest
import torch
import torch.distributed as dist

from structlit.launch import backends
from tests.simulator import with_simulator
from tests.support.processes import Child


def start_group(backend, device):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1, device=device))


def remove(name):
    owners = (type(dist.distributed_c10d._world), dist.ProcessGroup, torch._C._distributed_c10d.Backend)
    found = [each for each in owners if name in vars(each)]
    assert found
    for owner in found:
        delattr(owner, name)


@pytest.mark.parametrize("name", ["pg_names", "_device_types", "_get_backend", "_get_sequence_number_for_group"])
def test_the_default_group_is_still_aborted(name):
    def work():
        start_group("simccl", "simu")
        before = backends.issued()
        remove(name)
        after = backends.issued()
        backends.abort()
        return before, after, backends.is_aborted()

    before, after, aborted = Child(with_simulator(work)).result()
    assert before and aborted and after in (before, {})


def test_a_group_on_the_cpu_is_still_left_alone(monkeypatch):
    def work():
        start_group("gloo", "cpu")
        remove("_device_types")
        backends.abort()
        return backends.issued(), backends.is_aborted()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert Child(work).result() == ({}, False)
