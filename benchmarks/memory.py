"""Memory per rank under each strategy, on 1, 2 and 4 CPU ranks.

Bytes are those of the fullest rank. The peak is the most resident memory that the rank had during the call, above
what it had before, so it includes activations and communication buffers. It is read from Linux's /proc.
"""

import ctypes
import os
import re
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import nn

from structlit import Engine, TaskModule
from structlit.strategies import HSDPStrategy
from tests.support.processes import on_ranks

WIDTH, DEPTH, MIB = 768, 12, 2**20
_MMAP_THRESHOLD = -3
JOBS = {1: ["single"], 2: ["ddp", "zero", "fsdp"], 4: ["ddp", "zero", "fsdp", "hsdp"]}


class Stack(TaskModule):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.width, self.depth = width, depth

    def configure_model(self) -> None:
        with torch.device("meta"):
            blocks = [nn.Sequential(nn.Linear(self.width, self.width), nn.GELU()) for _ in range(self.depth)]
            self.blocks = nn.Sequential(*blocks)

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return (self.blocks(batch) - batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def on_train_end(self) -> None:
        state = [tensor for own in self.optimizers().state.values() for tensor in own.values()]
        self.held = [held(self.parameters()), held(p.grad for p in self.parameters()), held(state)]


def held(tensors) -> int:
    """The bytes of the storages behind the tensors, padding included."""
    storages = [getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name: str) -> list[int]:
    # glibc would otherwise keep freed tensors' pages, which a GPU's allocator would reuse.
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**16)
    strategy = HSDPStrategy(shard_size=2) if name == "hsdp" else name
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    for width, depth in ((8, 2), (WIDTH, DEPTH)):  # The first loads the code, which is not what is measured.
        Path("/proc/self/clear_refs").write_text("5")
        before, module = resident("VmRSS"), Stack(width, depth)
        Engine(gpus=0, strategy=strategy, max_steps=2, **quiet).fit(module, [torch.randn(8, width)] * 12)
    return [*module.held, resident("VmHWM") - before]


def main() -> None:
    print(
        "| strategy | ranks | weights | gradients | optimizer | their sum, against one rank | peak | against one rank |"
    )
    print("| --- |" + " ---: |" * 7)
    alone = None
    for ranks, names in JOBS.items():
        for name in names:
            *parts, peak = map(max, zip(*on_ranks(ranks, partial(measure, name)), strict=True))
            alone = alone or (sum(parts), peak)
            sizes = " | ".join(f"{part / MIB:.1f} MiB" for part in parts)
            label = "hsdp, 2 copies" if name == "hsdp" else name
            print(
                f"| {label} | {ranks} | {sizes} | {sum(parts) / alone[0]:.3f} | {peak / MIB:.0f} MiB "
                f"| {peak / alone[1]:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
