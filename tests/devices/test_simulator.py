"""The simulated accelerator is as strict as a real one. Otherwise the tests that pass on it would show nothing."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.launch.support import until
from tests.simulator import simulated, with_simulator
from tests.support.processes import on_ranks
from tests.support.tasks import Classifier, engine, loader


@simulated
def test_an_operation_may_not_mix_devices():
    host, first, second = (torch.ones(2, 2, device=name) for name in ("cpu", "simu:0", "simu:1"))
    for operation in (torch.add, torch.mm, lambda *pair: torch.cat(pair), torch.Tensor.mul_):
        for pair in ((first, host), (host, first), (first, second)):
            with pytest.raises(RuntimeError, match="same device"):
                operation(*pair)
    assert (first * torch.tensor(3.0)).tolist() == [[3, 3], [3, 3]]
    with pytest.raises(TypeError):
        first.numpy()


@simulated
def test_each_device_has_a_generator_of_its_own():
    torch.manual_seed(0)
    host, state = torch.get_rng_state(), torch.simu.get_rng_state(0)
    drawn = [torch.rand(4, device=name).tolist() for name in ("simu:0", "simu:1", "simu:0")]
    assert drawn[0] == drawn[1] != drawn[2] and torch.equal(torch.get_rng_state(), host)
    torch.simu.set_rng_state(state, 0)
    assert torch.rand(4, device="simu:0").tolist() == drawn[0]


@simulated
def test_reads_and_copies_from_pageable_memory_count_as_waits_and_other_work_does_not():
    x, pinned = torch.ones(3, device="simu"), torch.ones(3).pin_memory()
    waiting = [x.sum().item, x.tolist, x.cpu, x.nonzero, lambda: x[x > 0], torch.accelerator.synchronize]
    waiting += [lambda: bool(x[0]), lambda: torch.ones(3).to("simu"), lambda: torch.tensor([1.0], device="simu")]
    passing = [lambda: x @ x, lambda: pinned.to("simu", non_blocking=True), lambda: pinned.copy_(x, non_blocking=True)]
    for action in waiting + passing:
        torch.simu.waits.clear()
        action()
        assert bool(torch.simu.waits) == (action in waiting), action


@simulated
def test_a_copy_to_the_host_has_landed_only_after_its_event():
    x, landing = torch.ones(3, device="simu"), torch.zeros(3).pin_memory()
    torch.simu.stall(1)
    landing.copy_(x, non_blocking=True)
    event = torch.accelerator.current_stream().record_event()
    assert not event.query() and landing.tolist() == [0, 0, 0]
    event.synchronize()
    assert event.query() and landing.tolist() == [1, 1, 1]


@simulated
def test_a_result_is_the_same_whether_the_device_is_busy_or_idle():
    def gradient():
        x = torch.tensor(0.7).to("simu", non_blocking=True).requires_grad_()
        return torch.autograd.grad(x / 3 * 0.1, x)[0], x.detach() / 3

    idle = gradient()
    torch.simu.stall(0.5)
    torch.testing.assert_close(gradient(), idle, rtol=0, atol=0)


@simulated
def test_a_device_runs_out_of_memory_and_recovers():
    torch.simu.set_capacity(2**20)
    held = torch.empty(700_000, dtype=torch.uint8, device="simu")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(held)
    assert torch.empty_like(held, device="simu:1").numel() == 700_000
    del held
    torch.empty(700_000, dtype=torch.uint8, device="simu")
    with pytest.raises(torch.OutOfMemoryError):
        engine(gpus=1, max_steps=1).fit(Classifier(), loader(20_000, 20_000))


@simulated
def test_a_forked_child_may_not_use_the_device():
    torch.ones(1, device="simu")
    workers = loader(4, 4, num_workers=1, collate_fn=lambda rows: torch.ones(1, device="simu"))
    with pytest.raises(RuntimeError, match="fork"):
        list(workers)


def late_sum():
    dist.init_process_group("simccl")
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    if os.environ["RANK"] == "1":
        until(Path("returned").exists)
        time.sleep(0.3)
        Path("arriving").touch()
    dist.all_reduce(x := torch.ones(1, device="simu"))
    Path("returned").touch()
    return (x * 2).item(), Path("arriving").exists()


def test_a_collective_returns_before_its_peers_arrive_and_the_next_read_waits_for_them():
    assert on_ranks(2, with_simulator(late_sum)) == [(4, True)] * 2
