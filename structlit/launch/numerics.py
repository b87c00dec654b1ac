"""The process-wide settings that change results, which a fresh worker would otherwise lose."""

import multiprocessing
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from structlit import rng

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


def _switches() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """How to read and how to set each."""
    cuda, sharing = torch.backends.cuda, torch.multiprocessing
    return {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        # Torch has no getter for it, but it holds for Python's own arithmetic too.
        "flush_denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        "recursion": (sys.getrecursionlimit, sys.setrecursionlimit),
        "sharing": (sharing.get_sharing_strategy, sharing.set_sharing_strategy),
        "start_method": (partial(multiprocessing.get_start_method, True), multiprocessing.set_start_method),
        **{name: (getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp")) for name in _ATTENTION},
        **{flag: (partial(attrgetter(flag), torch.backends), partial(_set_flag, flag)) for flag in _FLAGS},
    }


def _set_flag(flag: str, value: Any) -> None:
    owner, _, name = f"backends.{flag}".rpartition(".")
    setattr(attrgetter(owner)(torch), name, value)


def _read() -> dict[str, Any]:
    values = {}
    for name, (get, _) in _switches().items():
        # Older versions lack some, and torch refuses to read an old switch once a new one contradicts it.
        with suppress(AttributeError, RuntimeError):
            values[name] = get()
    return values


def capture() -> dict[str, Any]:
    return {"switches": _read(), "seed": torch.initial_seed(), "rng": rng.get_state()}


def apply(settings: dict[str, Any]) -> None:
    switches = _switches()
    for name, value in settings["switches"].items():
        if _read().get(name) != value:
            switches[name][1](value)
    # For the GPU's generator, whose state the caller cannot read without initialising CUDA.
    torch.manual_seed(settings["seed"])
    rng.set_state(settings["rng"])
