"""An optimizer's step without torch's wrapper for hooks and the profiler, while there are none.

On a small model the wrapper costs as much as the Engine's whole loop.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


def bare_step(optimizer: Optimizer) -> Callable[[], Any] | None:
    """A function that does what `optimizer.step()` does; None if anyone but torch has wrapped that."""
    wrapped: Any = type(optimizer).step
    patched = vars(optimizer).get("step")
    by_scheduler = hasattr(patched, "_wrapped_by_lr_sched") and getattr(patched, "__wrapped__", None) is wrapped
    if getattr(wrapped, "__code__", None) is not _WRAPPER or not (patched is None or by_scheduler):
        return None
    inner, own, profiler = wrapped.__wrapped__, vars(optimizer), torch.autograd.profiler

    def step() -> Any:
        if (
            own.get("_optimizer_step_pre_hooks", True)
            or own.get("_optimizer_step_post_hooks", True)
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or profiler._is_profiler_enabled
            or own.get("step") is not patched
        ):
            return optimizer.step()
        own["_opt_called"] = True  # As a scheduler's wrapper would.
        return inner(optimizer)

    return step
