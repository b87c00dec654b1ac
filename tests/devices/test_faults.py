"""Faults in a job whose collectives return at once, so that the healthy ranks block at their next read."""

import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from structlit.errors import HangError, RankError
from structlit.launch.faults import Fault
from structlit.launch.hangs import Status, describe
from tests.launch.support import At, LeavePid, die, fail, get_stuck, is_gone, noisy_fit, pids
from tests.simulator import environment, with_simulator
from tests.support.processes import Child, free_port, on_ranks, start_ranks
from tests.support.tasks import Classifier, assert_same, engine, loader

pytestmark = pytest.mark.slow

DUPLICATE = (
    "NCCL error in: NCCLUtils.cpp:94, invalid usage, NCCL version 2.27.3\n"
    "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\n"
    "Last error:\nDuplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000"
)


@pytest.mark.parametrize(
    ("text", "kind", "final"),
    [
        (DUPLICATE, "error", True),
        ("NCCL error: unhandled cuda error\nLast error:\nCuda failure 'out of memory'", "error", False),
        ("NCCL error: unhandled system error\nError while creating shared memory segment", "error", False),
        ("NCCL error: remote process exited or there was a network error\nncclRemoteError", "echo", False),
        ("NCCL error: internal error\nLast error:\nNet : Connection closed by remote peer node-1", "echo", False),
        ("NCCL communicator was aborted on rank 0.", "echo", False),
        ("The data server said: Connection reset by peer", "error", False),
    ],
)
def test_only_a_lost_peer_is_taken_for_another_ranks_death(text, kind, final):
    fault = Fault.of(dist.DistBackendError(text), rank=0, step=0)
    assert (fault.kind, fault.final) == (kind, final)


def test_two_ranks_on_one_device_are_reported_as_that_and_not_restarted():
    def refuse():
        with open("attempts", "a") as file:
            file.write("x")
        raise dist.DistBackendError(DUPLICATE)

    with pytest.raises(dist.DistBackendError, match="Duplicate GPU detected"):
        noisy_fit(processes=2, max_restarts=3, callbacks=At(1, refuse))
    assert Path("attempts").read_text() == "x"


class Reading(Classifier):
    """Reads each loss, as a step that prints it does. The read waits for the all-reduce of the step before."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        loss.item()
        return loss


class Summing(Reading):
    """Has a collective of its own, which rank 1 does not reach in the third step. The Engine knows nothing of it."""

    def training_step(self, batch, batch_idx):
        if (self.global_step, self.global_rank) == (2, 1):
            self.trouble()
        dist.all_reduce(total := batch[0].sum())
        total.item()
        return super().training_step(batch, batch_idx)


def summing_fit(trouble, gpus=2, **options):
    module = Summing()
    module.trouble = trouble
    engine(gpus=gpus, max_epochs=1, callbacks=LeavePid(), **options).fit(module, loader(96, 4))


def test_a_hang_is_blamed_on_the_rank_that_has_issued_the_fewest_collectives():
    children = start_ranks(3, with_simulator(partial(summing_fit, get_stuck, gpus=3, timeout=3)))
    for child in children:
        with pytest.raises(HangError, match=r"The others are waiting for rank 1\.") as caught:
            child.result()
        entries = re.findall(r"(Ranks? [\d, ]+): step.* (\d+) issued on its device, (.*)", str(caught.value))
        (culprit, fewer, its_state), (others, more, their_state) = entries
        assert (culprit, its_state, others, their_state) == ("Rank 1", "not waiting", "Ranks 0, 2", "waiting")
        assert int(more) == int(fewer) + 1 and "total.item()" in str(caught.value)


def test_a_rank_that_is_behind_in_any_one_group_is_blamed():
    def status(**issued):
        return Status(7, 20, "gradient sync", False, "  in item", issued)

    statuses = [status(a=5, world=9), status(a=5, world=9), status(b=4, world=9), status(b=3, world=8)]
    assert "The others are waiting for rank 3." in describe(statuses, 600)


@pytest.mark.parametrize(
    ("trouble", "kind", "message"),
    [
        (fail, KeyError, "no such column"),
        (die, RankError, "Rank 1 was killed by SIGKILL"),
        (get_stuck, HangError, "The others are waiting for rank 1"),
    ],
)
def test_the_engines_workers_all_end_although_a_collective_is_pending(trouble, kind, message):
    with pytest.raises(kind, match=message):
        Child(with_simulator(partial(summing_fit, trouble, timeout=6 if trouble is get_stuck else 600))).result()
    assert all(map(is_gone, pids(2)))


def test_after_an_abort_the_next_call_forms_new_groups():
    class Abandoning(Classifier):
        def on_train_end(self):
            torch.simu.stall(3)
            raise KeyError("on every rank")

    def job():
        with pytest.raises((KeyError, RankError)):
            engine(gpus=2, max_steps=2).fit(Abandoning(), loader(16, 4))
        aborted = dist.group.WORLD
        engine(gpus=2, max_steps=2).fit(module := Classifier(), loader(16, 4))
        return dist.group.WORLD is not aborted, module.net[0].weight.cpu()

    first, second = on_ranks(2, with_simulator(job))
    assert first[0] and second[0] and torch.equal(first[1], second[1])


SCRIPT = "from tests.devices import test_faults as t; t.summing_fit(t.{}, timeout=6)"


@pytest.mark.parametrize(
    ("trouble", "statuses", "message"),
    [("fail", [1, 1], "Rank 1 raised KeyError"), ("die", [1, -signal.SIGKILL], "rank 1")],
)
def test_a_launchers_ranks_all_exit_although_a_collective_is_pending(trouble, statuses, message):
    """In interpreters of their own, whose exit handlers run."""
    shared = os.environ | environment() | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    shared["MASTER_PORT"] = str(free_port())
    start = partial(subprocess.Popen, [sys.executable, "-c", SCRIPT.format(trouble)], stderr=subprocess.PIPE, text=True)
    ranks = [start(env=shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == statuses and message in errors[0]


def test_a_restart_after_a_death_ends_with_the_undisturbed_weights():
    options = {"gpus": [2, 3], "max_restarts": 1, "run_dir": "run", "callbacks": At(6, die, once="died")}
    restarted = Child(with_simulator(partial(noisy_fit, **options))).result()
    assert Path("died").exists()
    assert_same(restarted, on_ranks(2, with_simulator(partial(noisy_fit, gpus=2)))[0])
