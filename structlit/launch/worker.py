"""The program that each supervised rank runs."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from structlit.launch import group, numerics, payload
from structlit.launch.placement import Placement, device_of


def main(order: dict[str, Any]) -> None:
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    folder, placement = Path(order["folder"]), Placement(**order["placement"])
    sys.argv = order["argv"]
    shared: list[Any] = []

    def report(error: BaseException) -> None:
        """Before any clean-up, which may take long or fail in its turn."""
        fault = folder / f"fault-{placement.rank}"
        if not fault.exists():
            text = "".join(traceback.format_exception(error))
            if payload.can_send(error, shared):
                payload.reply(error, shared, f"{fault}.error")
            Path(f"{fault}.draft").write_text(json.dumps({"time": time.time(), "traceback": text}))
            os.replace(f"{fault}.draft", fault)

    try:
        (job, settings), shared = payload.receive(str(folder / "job"))
        numerics.apply(settings)
        store = dist.TCPStore(order["host"], order["port"], timeout=timedelta(minutes=30))
        world = group.join(placement, device_of(job.settings, placement.local_rank), store)
        world.on_fault = report
        result = job.execute(world, hand_back=True)
        if placement.local_rank == 0:
            with world.long_task():
                payload.reply(result, shared, str(folder / "reply"), job.changed())
        world.barrier("end of the call")
        dist.destroy_process_group()
    except BaseException as error:
        report(error)
        sys.stdout.flush()
        sys.stderr.flush()
        # Not sys.exit, which would wait for threads that are stuck in a collective.
        os._exit(1)


def _die_with_supervisor() -> None:
    """The supervisor holds the other end of standard input, which closes however it dies."""
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)
