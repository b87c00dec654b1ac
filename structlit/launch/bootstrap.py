"""A worker's first moments, before it has imported torch."""

import faulthandler
import gc
import os
import signal
import sys
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from structlit.launch.worker import WorkerSpec


def main(spec: "WorkerSpec") -> None:
    threading.Thread(target=_die_with_supervisor, args=(spec["lifeline"],), daemon=True).start()
    # Ctrl-C during the imports is to end the worker without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    sys.argv = spec["argv"]
    # The imports make a million objects and no garbage, which the collector would go through again and again.
    gc.disable()
    from structlit.launch import worker

    worker.main(spec)


def _die_with_supervisor(lifeline: int) -> None:
    """The supervisor holds the pipe's other end, which closes however it dies."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)
