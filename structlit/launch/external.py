"""Running a call as one rank of a job that another launcher has started."""

import atexit
import itertools
import os

import torch.distributed as dist

from structlit.errors import warn
from structlit.launch import backends, process_group
from structlit.launch.job import Job, Result
from structlit.launch.launchers import Launch, master_address
from structlit.launch.store import (
    REJOIN_TIMEOUT,
    STARTUP_TIMEOUT,
    default_store,
    is_loopback,
    new_connection,
    persistent_store,
    wait_limit,
)
from structlit.launch.watchdog import RankWatchdog

_calls = itertools.count()
_group_is_ours = False


def run_as_rank(job: Job[Result], launch: Launch) -> Result:
    settings = job.settings
    if settings.max_restarts and launch.rank == 0:
        warn(
            f"max_restarts={settings.max_restarts} has no effect, because the processes belong to {launch.name}. Let "
            'that restart or requeue them, with ckpt_path="auto", or start the script once on each node.'
        )
    seconds = wait_limit(settings.timeout, REJOIN_TIMEOUT if dist.is_initialized() else STARTUP_TIMEOUT)
    store = _open_store(launch, wait_limit(settings.timeout, STARTUP_TIMEOUT))
    # torchrun's store outlives a restart, and the keys of the attempt before are still in it.
    prefix = f"structlit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_calls)}"
    watchdog_store = dist.PrefixStore(prefix, new_connection(store))
    watchdog = RankWatchdog(settings.timeout, launch.rank, launch.size, watchdog_store, dump_error=None)
    atexit.unregister(process_group.destroy)
    atexit.unregister(backends.abort)
    with watchdog.running():
        try:
            world = process_group.join(launch, settings, dist.PrefixStore(prefix, store), watchdog, seconds)
            result = job.execute(world)
            # Rank 0 may take the store with it when it leaves.
            world.barrier("end of the call")
        except BaseException as error:
            watchdog.report(error)
            watchdog.free_device()
            # A collective on a side stream can still be pending, and would keep the process from ending.
            atexit.register(backends.abort)
            if launch.rank == 0 and isinstance(error, Exception):
                watchdog.await_informed()
            if cause := watchdog.cause_of(error):
                raise cause from None
            raise
    if _group_is_ours:
        # Not after a failure, when it could wait for ranks that have gone.
        atexit.register(process_group.destroy)
    return result


def _open_store(launch: Launch, seconds: float) -> dist.Store:
    global _group_is_ours
    if dist.is_initialized():
        return default_store()
    _group_is_ours = True
    host, port = master_address(one_node=launch.nodes == 1)
    if is_loopback(host):
        process_group.bind_gloo_to_loopback()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return persistent_store(os.environ["MASTER_ADDR"], port, False, seconds)
    return persistent_store(host, port, launch.rank == 0, seconds)
