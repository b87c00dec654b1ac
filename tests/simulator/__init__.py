"""A simulated accelerator, so that the code for accelerators runs on a machine that has none.

It is a device of torch's, `torch.device("simu", n)`, registered as a vendor's would be. structlit does not know of it.
Its memory is the host's and its kernels are the CPU's, but like a real device it:

- refuses an operation that mixes devices, a host tensor in a collective, and any use in a forked child;
- has its own generator, streams, events and pinned memory, and a capacity past which it runs out of memory;
- does its work in a queue while the host runs ahead, and counts each wait for that queue in `torch.simu.waits`;
- returns from a collective at once, and then blocks every read, deaf to signals, until all ranks have issued it.

All streams share that one queue, so it cannot show a race between streams. Nor does it say anything about real
kernels, device graphs or speed. It has no sparse tensors and no Inductor.

torch cannot forget a device, so it is installed only in processes that a test starts.
"""

import functools
import os
import sys

import pytest
import torch
from packaging.version import Version

from tests.simulator.build import built
from tests.support.processes import Child


def environment(devices=8):
    """The variables with which any new Python finds the simulator when it imports torch."""
    if Version(torch.__version__).release < (2, 13):
        pytest.skip("the simulator is written for torch 2.13 and newer")
    path = os.pathsep.join([str(built()), os.environ["PYTHONPATH"]])
    return {"PYTHONPATH": path, "SIMULATED_DEVICES": str(devices), "OMP_NUM_THREADS": "1"}


def with_simulator(function, devices=8):
    """`function`, for a `Child` to run on a machine with so many devices. The workers that it starts have them too."""
    return functools.partial(_install_and_run, function, environment(devices), str(built()))


def simulated(test):
    """Runs a test's body in a process that has the simulator."""

    @functools.wraps(test)
    def in_child(**arguments):
        Child(with_simulator(functools.partial(test, **arguments))).result()

    return in_child


def _install_and_run(function, variables, folder):
    os.environ.update(variables)
    sys.path.append(folder)
    from tests.simulator.backend import install

    install()
    return function()
