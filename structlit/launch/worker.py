"""The program that each supervised rank runs."""

import gc
import os
import signal
import sys
from typing import Any

import torch.distributed as dist

from structlit.launch import global_state, output, pickling, process_group
from structlit.launch.copy_back import ChangeTracker
from structlit.launch.launchers import Launch
from structlit.launch.signals import STOP_SIGNALS, StopSignals
from structlit.launch.store import STARTUP_TIMEOUT, connect, is_loopback, wait_limit
from structlit.launch.watchdog import RankWatchdog


def main(spec: dict[str, Any]) -> None:
    gc.freeze()
    launch, timeout = Launch(**spec["launch"]), spec["timeout"]
    output.send_warnings(spec["warnings"])
    if is_loopback(spec["host"]):
        process_group.bind_gloo_to_loopback()
    root, watchdog_store = (connect(spec["host"], spec["port"]) for _ in range(2))
    store, watchdog_store = (dist.PrefixStore(spec["attempt"], each) for each in (root, watchdog_store))
    changes = ChangeTracker([], [], replies=False)
    watchdog = RankWatchdog(
        timeout, launch.rank, launch.size, watchdog_store, dump_error=lambda error: changes.dump_error(error)
    )
    with watchdog.running():
        try:
            (job, settings), shared = pickling.receive_job(spec["job"])
            gc.enable()
            changes = ChangeTracker(shared, job.changed(), replies=launch.local_rank == 0)
            global_state.apply(settings)
            world = process_group.join(launch, job.settings, store, watchdog, wait_limit(timeout, STARTUP_TIMEOUT))
            store.set("begun", "")
            world.notes = dist.PrefixStore(spec["call"], root) if job.settings.max_restarts else None
            signal.signal(signal.SIGINT, signal.default_int_handler)
            StopSignals.supervised = True
            result = job.execute(world, hand_back=True)
            for number in STOP_SIGNALS:
                # The work is done, and only its result is left to lose.
                signal.signal(number, signal.SIG_IGN)
            if launch.local_rank == 0:
                with world.long_task(), open(spec["reply"], "wb") as file:
                    changes.write_reply(result, file)
            world.barrier("end of the call")
        except BaseException as error:
            watchdog.report(error)
            sys.stdout.flush()
            sys.stderr.flush()
            # Not sys.exit, which would wait for threads that are stuck in a collective.
            os._exit(1)
    store.set(f"accounted for/{launch.rank}", "")
    store.add("done", 1)
    process_group.destroy()
