"""The program that each supervised rank runs."""

import gc
import os
import signal
import sys
from typing import Any

import torch.distributed as dist

from structlit.launch import group, numerics, payload, relay
from structlit.launch.handback import Ledger
from structlit.launch.launchers import Launch
from structlit.launch.signals import STOP_SIGNALS, StopSignals
from structlit.launch.store import START_UP, connect, is_loopback, patience
from structlit.launch.watchdog import RankWatchdog


def main(order: dict[str, Any]) -> None:
    gc.freeze()
    launch, timeout = Launch(**order["launch"]), order["timeout"]
    relay.send_warnings(order["warnings"])
    if is_loopback(order["host"]):
        group.keep_to_loopback()
    root, line = (connect(order["host"], order["port"]) for _ in range(2))
    store, line = (dist.PrefixStore(order["attempt"], each) for each in (root, line))
    ledger = Ledger([], [], replies=False)
    watchdog = RankWatchdog(timeout, launch.rank, launch.size, line, pack=lambda error: ledger.pack(error))
    with watchdog.running():
        try:
            (job, settings), shared = payload.receive(order["job"])
            gc.enable()
            ledger = Ledger(shared, job.changed(), replies=launch.local_rank == 0)
            numerics.apply(settings)
            world = group.join(launch, job.settings, store, watchdog, patience(timeout, START_UP))
            store.set("begun", "")
            world.notes = dist.PrefixStore(order["call"], root) if job.settings.max_restarts else None
            signal.signal(signal.SIGINT, signal.default_int_handler)
            StopSignals.supervised = True
            result = job.execute(world, hand_back=True)
            for number in STOP_SIGNALS:
                # The work is done, and only its result is left to lose.
                signal.signal(number, signal.SIG_IGN)
            if launch.local_rank == 0:
                with world.long_task(), open(order["reply"], "wb") as file:
                    ledger.reply(result, file)
            world.barrier("end of the call")
        except BaseException as error:
            watchdog.report(error)
            sys.stdout.flush()
            sys.stderr.flush()
            # Not sys.exit, which would wait for threads that are stuck in a collective.
            os._exit(1)
    store.set(f"accounted for/{launch.rank}", "")
    store.add("done", 1)
    group.leave()
