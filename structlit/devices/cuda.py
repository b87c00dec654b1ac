"""What is particular to CUDA and NCCL."""

import re

import torch

from structlit.devices.accelerator import Accelerator

LOST_PEER = re.compile(r"ncclRemoteError|NCCL communicator was aborted|(?s:NCCL.*Connection (closed|reset) by)")
"""What NCCL says when another rank has gone."""
MISUSE = re.compile(r"ncclInvalid(Usage|Argument)")
"""What it says of a set-up that cannot work, such as two ranks on one GPU."""


class Cuda(Accelerator):
    def replays_graphs(self, compile_mode: bool | str) -> bool:
        return compile_mode in ("reduce-overhead", "max-autotune")

    def start_graph_step(self) -> None:
        torch.compiler.cudagraph_mark_step_begin()


def toolkit_versions() -> dict[str, str | None]:
    return {"cuda": torch.version.cuda}
