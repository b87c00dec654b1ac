"""`compile=True`: compiling a module's networks in place, for the length of a call.

The steps themselves stay in Python, so `log`, `global_step` and hooks can neither break a graph nor cause a recompile.
"""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from structlit.devices import rng
from structlit.errors import warn
from structlit.metrics.objects import is_collection, is_metric
from structlit.utils.tree import leaves

_STATIC_SHAPES = 3
_SMALLEST_PIECE_MB = 1


@contextmanager
def compiled(module: nn.Module, choice: bool | str, bucket_mb: float | None) -> Iterator[None]:
    """Compile the module's own `forward`, and each outermost submodule that has weights and a `forward`.

    With `bucket_mb`, training graphs are cut into pieces that hold so many megabytes of weights.
    """
    parts = []
    if choice:
        found = [module] * _has_forward(module) + list(_networks(module))
        parts = [part for part in found if part._compiled_call_impl is None]
    for part in parts:
        # Where Module.compile puts its result: copies and checkpoints of the module do not see it.
        part._compiled_call_impl = _Compiled(part, None if choice is True else str(choice), bucket_mb)
    try:
        yield
    finally:
        for part in parts:
            part._compiled_call_impl = None


def _networks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if is_metric(child) or is_collection(child) or hasattr(child, "_orig_mod"):
            continue
        if not _has_forward(child):
            yield from _networks(child)
        elif next(child.parameters(), None) is not None:
            yield child


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


class _Compiled:
    """Gives the first few input shapes a graph each, and all others one dynamic graph.

    Left alone, torch turns dynamic at the first ragged batch and stays so. The two graphs round differently,
    so a run resumed in a later epoch would no longer equal the uninterrupted one.
    """

    def __init__(self, module: nn.Module, mode: str | None, bucket_mb: float | None) -> None:
        self._module, self._cutter = module, None if bucket_mb is None else _Cutter(bucket_mb)

        def call(*args: Any, **kwargs: Any) -> Any:
            return module._call_impl(*args, **kwargs)

        # torch counts recompiles for each code object, so each kind of network gets its own.
        call.__code__ = _code_for(type(module), call.__code__)
        self._static = torch.compile(call, mode=mode, dynamic=False)
        self._dynamic = torch.compile(call, mode=mode, dynamic=True)
        self._shapes: dict[bool, list[Any]] = {True: [], False: []}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._module._call_impl(*args, **kwargs)
        shape, known = (
            [getattr(leaf, "shape", None) for leaf in leaves((args, kwargs))],
            self._shapes[self._module.training],
        )
        if is_new := shape not in known:
            if len(known) == _STATIC_SHAPES:
                # Never cut, because torch fails on many a dynamic graph that passes sizes from piece to piece.
                return self._dynamic(*args, **kwargs)
            known.append(shape)
        if self._cutter is None or not torch.is_grad_enabled():
            return self._static(*args, **kwargs)
        if not is_new:
            return self._cutter.run(self._static, *args, **kwargs)
        return self._try_cutting(self._cutter, args, kwargs)

    def _try_cutting(self, cutter: "_Cutter", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torch cannot cut every graph: not one with a view and its base on either side of a cut, for example."""
        from torch._dynamo.exc import BackendCompilerFailed

        # With a graph break, a part of the forward pass has run by the time that the compiler fails.
        device = next(self._module.parameters(), torch.empty(0)).device
        generators, buffers = rng.get_state(device), [(each, each.clone()) for each in self._module.buffers()]
        try:
            return cutter.run(self._static, *args, **kwargs)
        except BackendCompilerFailed as error:
            reason = str(error.inner_exception).partition("\n")[0]
        rng.set_state(generators, device)
        with torch.no_grad():
            for buffer, before in buffers:
                buffer.copy_(before)
        self._cutter, result = None, self._static(*args, **kwargs)
        warn(
            f"torch could not cut the compiled {type(self._module).__name__} into pieces ({reason}). It is compiled "
            "whole, so its gradients are averaged only once its backward pass has ended."
        )
        return result


class _Cutter:
    """Has the compiler cut a graph at the size of a gradient bucket.

    A graph gives all its gradients at once, so no all-reduce could start before the backward pass has ended. The
    compiler cuts it only while a DDP module's forward pass is running, and this stands in for that module.
    """

    def __init__(self, bucket_mb: float) -> None:
        self._bytes = int(max(bucket_mb, _SMALLEST_PIECE_MB) * 2**20)
        self._paused_collector = False

    @property
    def bucket_bytes_cap(self) -> int:
        """The compiler reads this when it is about to compile, so here the garbage collector is paused.

        torch clears a flag in the finalizer of an object that it makes for each piece. Collected while a later piece
        is being compiled, that object makes torch run real kernels on fake tensors, and the compilation fails.
        """
        self._paused_collector |= gc.isenabled()
        gc.disable()
        return self._bytes

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        ddp: Any = DistributedDataParallel
        outer, ddp._active_ddp_module = ddp._active_ddp_module, self
        try:
            return function(*args, **kwargs)
        finally:
            ddp._active_ddp_module = outer
            if self._paused_collector:
                self._paused_collector = False
                gc.enable()


_CODES: dict[type, Any] = {}


def _code_for(kind: type, code: Any) -> Any:
    return _CODES.setdefault(kind, code.replace(co_name=f"call_{kind.__name__}"))


def keep_gradients(parameters: Iterable[torch.Tensor]) -> None:
    """A device graph's next replay overwrites the memory that it returned these in."""
    for parameter in parameters:
        parameter.grad = None if parameter.grad is None else parameter.grad.clone()
