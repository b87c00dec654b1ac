"""The time to import, and whether a long run grows in memory or slows down."""

import compileall
import os
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import structlit
from benchmarks import loops, works
from benchmarks.harness import ratio

_IMPORT = "from time import perf_counter as t; a = t(); import torch; b = t(); {}; print((t() - a) / (b - a))"


def imports() -> None:
    # As an installed copy has it, and as torch does.
    compileall.compile_dir(Path(structlit.__file__).parent, quiet=1)
    print("\n### Import time\n\n| statement | against `import torch` in the same process |\n| --- | --- |")
    for statement in ("from structlit import Engine, TaskModule", "from lightning import LightningModule, Trainer"):
        ratios = [float(subprocess.check_output([sys.executable, "-c", _IMPORT.format(statement)])) for _ in range(3)]
        print(f"| `{statement}` | {statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f}) |")
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "structlit", "--help"], check=True, capture_output=True)
        seconds.append(time.perf_counter() - began)
    print(f"\n`structlit --help` takes {statistics.median(seconds):.2f} s.")


def long_run() -> None:
    """One epoch of 100,000 steps. A fixed piece of work, timed every 100 steps, stands for the machine's speed."""
    x, y = works.mlp_samples(2**16)
    sampler = torch.utils.data.RandomSampler(x, replacement=True, num_samples=32 * 100_001)
    work = replace(works.mlp_work(256), batches=lambda: DataLoader(TensorDataset(x, y), 32, sampler=sampler))
    net, batch = work.build(), work.batches().dataset[:32]
    steps, began, relative, memory = 0, 0.0, [], {}

    def tick() -> None:
        nonlocal steps, began
        if steps % 100 == 0:
            ended = time.process_time()
            for _ in range(10):
                works.loss_of(net, batch).backward()
            relative.append((ended - began) / (time.process_time() - ended))
            if steps in (10_000, 100_000):
                memory[steps] = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            began = time.process_time()
        steps += 1

    torch.set_flush_denormal(True)
    loops.structlit(work, tick)
    torch.set_flush_denormal(False)
    print("\n### At 100,000 steps, against 10,000\n\n| what | ratio |\n| --- | --- |")
    print(f"| time per step | {ratio(relative[-80:], relative[20:100])} |")
    print(f"| resident memory ({memory[10_000] / 2**20:.0f} MB) | {memory[100_000] / memory[10_000]:.3f} |")
