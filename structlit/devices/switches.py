"""The process-wide switches of torch's backends that change results."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch

Switches = dict[str, tuple[Callable[[], object], Callable[[Any], object]]]
"""How to read and how to set each."""

# In this order: the older switches for TF32 also set the newer `fp32_precision` ones.
_FLAGS = (
    *(f"cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(f"cuda.matmul.allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")),
    "cuda.matmul.allow_fp16_accumulation",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    *(f"{part}fp32_precision" for part in ("", "cudnn.", "cuda.matmul.", "cudnn.conv.", "cudnn.rnn.")),
    *(f"mkldnn.{part}.fp32_precision" for part in ("matmul", "conv", "rnn")),
)
_ATTENTION = ("flash", "mem_efficient", "math", "cudnn")


def backend_switches() -> Switches:
    cuda = torch.backends.cuda
    return {
        **{name: (getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp")) for name in _ATTENTION},
        **{flag: (partial(attrgetter(flag), torch.backends), partial(_set_flag, flag)) for flag in _FLAGS},
    }


def _set_flag(flag: str, value: object) -> None:
    owner, _, name = f"backends.{flag}".rpartition(".")
    setattr(attrgetter(owner)(torch), name, value)


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    strict, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(strict, warn_only=warns)
        torch.backends.cudnn.benchmark = benchmark
