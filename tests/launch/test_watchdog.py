"""Hangs in a run of one process, and who is blamed in a job."""

import ctypes
import io
import pdb
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from structlit.errors import HangError
from structlit.launch import watchdog
from structlit.launch.hangs import Status, describe
from structlit.launch.watchdog import Watchdog
from tests.launch.support import At, get_stuck, until
from tests.support.processes import Child
from tests.support.tasks import Classifier, checkpoint_names, engine, loader


def test_a_stuck_run_raises_with_its_step_and_stack_and_saves():
    with pytest.raises(HangError, match=r"(?s)No progress for 2 s.*After step 3.*in get_stuck"):
        engine(timeout=2, run_dir="run", callbacks=At(3, get_stuck, rank=0)).fit(Classifier(), loader(32, 4))
    assert len(checkpoint_names("run")) == 1


def test_an_engine_inside_a_hook_is_no_hang():
    class Slow(Classifier):
        def on_train_batch_end(self, *args):
            time.sleep(0.5)

    def probe():
        engine(max_steps=6).fit(Slow(), loader(32, 4))

    assert engine(timeout=2, max_steps=2, callbacks=At(1, probe, rank=0)).fit(Classifier(), loader(8, 4)).steps == 2


def test_a_run_in_another_thread_is_ended_too(capsys):
    def spin():
        with Watchdog(0.3).running():
            until(lambda: False, 60)

    with ThreadPoolExecutor() as pool, pytest.raises(HangError):
        pool.submit(spin).result()
    assert "in spin" in capsys.readouterr().err


@pytest.mark.parametrize("notebook", [False, True])
def test_a_call_that_no_exception_reaches_ends_a_script_but_no_kernel(notebook):
    def stuck():
        watchdog.GRACE = 0.2
        sys.modules.pop("ipykernel", None)
        sys.modules.update({"ipykernel": types.ModuleType("ipykernel")} if notebook else {})
        mutex, lock = ctypes.create_string_buffer(64), ctypes.CDLL(None).pthread_mutex_lock
        with Watchdog(0.5).running():
            lock(mutex), lock(mutex)

    child = Child(stuck)
    try:
        until(lambda: child.output.count("HangError: No progress") > notebook)
        assert child.process.is_alive() if notebook else child.wait() == 1
    finally:
        child.kill()


def test_compiling_and_a_debuggers_prompt_are_no_hang():
    def slow_backend(graph, inputs):
        time.sleep(2)
        return graph

    class SlowTypist(io.StringIO):
        def readline(self):
            time.sleep(2)
            return "continue\n"

    def work():
        compiled = torch.compile(lambda x: x + 1, backend=slow_backend)
        with Watchdog(1).running():
            result = compiled(torch.ones(())).item()
            pdb.Pdb(stdin=SlowTypist(), stdout=io.StringIO(), readrc=False).set_trace()
            return result

    assert Child(work).result() == 2


@pytest.mark.parametrize(
    ("ranks", "verdict"),
    [
        ([(5, True), (4, False), (5, True)], "waiting for rank 1."),
        ([(5, True), (5, False), None], "waiting for rank 2."),
        ([(4, True), (4, True), (5, True)], "waiting for ranks 0-1."),
        ([(5, True), (5, True)], "All ranks are waiting"),
        ([(5, False), (5, False)], "each is stuck by itself"),
    ],
)
def test_blame(ranks, verdict):
    assert verdict in describe([rank and Status(1, rank[0], "sum", rank[1], "stack") for rank in ranks], 5)


def test_the_report_on_1024_ranks_is_short():
    report = describe([Status(7, 9, "sum", rank != 700, "stack") for rank in range(1024)], 600)
    assert "Ranks 0-699, 701-1023: step 7" in report
    assert len(report) < 500
