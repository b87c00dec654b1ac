"""Running a job in worker processes that this process starts, watches and ends."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from structlit.errors import RankError
from structlit.launch import numerics, payload
from structlit.launch.job import Job
from structlit.launch.placement import Placement, local_processes
from structlit.launch.signals import StopSignals

_WORKER = "import json, sys; from structlit.launch.worker import main; main(json.loads(sys.argv[1]))"
_GRACE = 3.0
"""Seconds that the ranks get for their clean-up once one has failed."""


class RemoteTraceback(Exception):
    """The traceback of an exception as it was raised in a worker."""


def supervise(job: Job) -> Any:
    """Returns what the job returns on rank 0, or raises what the first rank to fail raised."""
    count = local_processes(job.settings)
    with tempfile.TemporaryDirectory(prefix="structlit-") as name:
        folder = Path(name)
        shared = payload.send((job, numerics.capture()), job.parts(), job.shared(), str(folder / "job"))
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        workers: list[subprocess.Popen[bytes]] = []
        try:
            with StopSignals(lambda number: _signal(workers, number)).handled():
                for rank in range(count):
                    workers.append(_start(Placement(rank, count, rank, count), folder, store.port))
                _watch(workers, folder, shared)
        finally:
            for worker in workers:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)
                worker.communicate()
        return payload.take_reply(str(folder / "reply"), shared)


def _start(placement: Placement, folder: Path, port: int) -> "subprocess.Popen[bytes]":
    order = {"folder": str(folder), "placement": asdict(placement), "host": "127.0.0.1", "port": port, "argv": sys.argv}
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),
        "PYTHONUNBUFFERED": "1",
        "RANK": str(placement.rank),
        "WORLD_SIZE": str(placement.size),
        "LOCAL_RANK": str(placement.local_rank),
        "LOCAL_WORLD_SIZE": str(placement.local_size),
    }
    environment.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // placement.local_size, 1)))
    # A session of its own, so that Ctrl-C reaches each rank once, through the supervisor.
    return subprocess.Popen(
        [sys.executable, "-c", _WORKER, json.dumps(order)],
        env=environment,
        stdin=subprocess.PIPE,
        start_new_session=True,
    )


def _signal(workers: "list[subprocess.Popen[bytes]]", number: int) -> None:
    for worker in workers:
        worker.send_signal(number)


def _watch(workers: "list[subprocess.Popen[bytes]]", folder: Path, shared: list[Any]) -> None:
    faults = [folder / f"fault-{rank}" for rank in range(len(workers))]
    while any(codes := [worker.poll() != 0 for worker in workers]):
        if any(worker.returncode for worker in workers) or any(fault.exists() for fault in faults):
            break
        time.sleep(0.02)
    if not any(codes):
        return
    deadline = time.monotonic() + _GRACE
    while time.monotonic() < deadline and any(worker.poll() is None for worker in workers):
        time.sleep(0.02)
    for rank, worker in enumerate(workers):
        # A death comes first: the survivors' exceptions are only their broken connections to it.
        if worker.returncode and not faults[rank].exists():
            code = worker.returncode
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise RankError(f"Rank {rank} {how}.")
    reports = {rank: json.loads(fault.read_text()) for rank, fault in enumerate(faults) if fault.exists()}
    rank = min(reports, key=lambda rank: reports[rank]["time"])
    remote = RemoteTraceback(f"on rank {rank}:\n\n{reports[rank]['traceback']}")
    try:
        error = payload.take_reply(f"{faults[rank]}.error", shared)
    except Exception:
        error = RankError(f"Rank {rank} raised {reports[rank]['traceback'].strip().splitlines()[-1]}")
    raise error from remote
