"""Compiling the simulator, once for each version of its source and of torch."""

import fcntl
import hashlib
import os
import subprocess
import sysconfig
from functools import cache
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
SOURCES = Path(__file__).parent / "csrc"


@cache
def built():
    """A folder that gives a Python the simulated accelerator, once it is on the path.

    It holds the compiled module, and the entry point by which `import torch` loads any vendor's device.
    """
    inputs = [torch.__version__, torch.__file__, *(file.read_text() for file in sorted(SOURCES.iterdir()))]
    folder = ROOT / "build" / "simulator" / hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
    package = folder / "simulator-0.dist-info"
    package.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (package / "entry_points.txt").exists():
            _compile(folder / "_simulator.so")
            (package / "METADATA").write_text("Name: simulator\nVersion: 0\n")
            (package / "entry_points.txt").write_text("[torch.backends]\nsimu = tests.simulator.backend:install\n")
    return folder


def _compile(target):
    home = Path(torch.__file__).parent
    headers = [home / "include", home / "include/torch/csrc/api/include", sysconfig.get_path("include")]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"]
    command += [f"-isystem{folder}" for folder in headers] + [SOURCES / "module.cpp", "-o", target]
    subprocess.run([*command, f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"], check=True)
