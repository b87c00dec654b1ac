"""The process-wide settings that change results, which a fresh worker would otherwise lose."""

from typing import Any

import torch

from structlit import rng

_CUDNN = ("enabled", "benchmark", "deterministic")


def capture() -> dict[str, Any]:
    return {
        "dtype": torch.get_default_dtype(),
        "matmul": torch.get_float32_matmul_precision(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "anomalies": torch.is_anomaly_enabled(),
        "cudnn": {name: getattr(torch.backends.cudnn, name) for name in (*_CUDNN, "allow_tf32")},
        "rng": rng.get_state(),
    }


def apply(settings: dict[str, Any]) -> None:
    torch.set_default_dtype(settings["dtype"])
    torch.set_float32_matmul_precision(settings["matmul"])
    if settings["deterministic"]:
        torch.use_deterministic_algorithms(True, warn_only=settings["warn_only"])
    torch.set_anomaly_enabled(settings["anomalies"])
    for name, value in settings["cudnn"].items():
        setattr(torch.backends.cudnn, name, value)
    rng.set_state(settings["rng"])
