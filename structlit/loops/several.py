"""A `training_step` that yields a loss for each of several optimizers."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch

from structlit.distributed.dtensor import local
from structlit.errors import ConfigurationError, suggest
from structlit.loops.gradient import Gradient
from structlit.loops.output import for_hooks, read_loss
from structlit.loops.step import Gradients, record
from structlit.metrics.meter import Weight
from structlit.optim.managed import ManagedOptimizer
from structlit.run.run import Run
from structlit.strategies.base import trainable


def take_batch(run: Run, gradients: Gradients, batch: Any, index: int, samples: int, last: bool) -> dict[str, Any]:
    """Each loss is backpropagated before the step goes on, and in the window's last round applied too."""
    outputs, seen = {}, set()
    with closing(_losses(run, batch, index, samples)) as losses:
        while True:
            mine, output = next(losses, (None, None))
            if (name := _agree_on_next(run, mine)) is None:
                break
            if name in seen:
                _check_repeat(run, name)
            loss, weight = read_loss(output, samples)
            if mine is not None:
                outputs[name] = for_hooks(output)
                record(run, loss, weight, samples)
            _take_turn(run, gradients, name, loss, weight, last)
            seen.add(name)
    record(run, None, samples, samples)
    for name, unit in run.units.items() if last else ():
        if name not in gradients:
            unit.skip()
        elif name not in seen:
            # Left out of the last round, but not of the whole window.
            _take_turn(run, gradients, name, None, 0, last)
    return outputs


class _Share(Gradient):
    """One optimizer's gradient among others', which may have parameters in common with it, and do share a scale."""

    __slots__ = ("applied", "parked", "unit")

    def __init__(self, run: Run, unit: ManagedOptimizer, rounds: int) -> None:
        super().__init__(run, unit, rounds)
        self.unit, self.applied = unit, False
        common = _in_common(run, unit) if rounds > 1 else ()
        self.parked: dict[torch.Tensor, torch.Tensor | None] = dict.fromkeys(common)
        """Its gradients for the parameters in common, between its turns."""

    def park(self) -> None:
        for parameter in self.parked:
            self.parked[parameter], parameter.grad = parameter.grad, None

    def unpark(self) -> None:
        for parameter, gradient in self.parked.items():
            parameter.grad = gradient

    def held(self) -> list[torch.Tensor]:
        found = (self.parked.get(parameter, parameter.grad) for parameter in self.unit.parameters())
        return [] if self.applied else [local(gradient) for gradient in found if gradient is not None]


def _in_common(run: Run, unit: ManagedOptimizer) -> list[torch.Tensor]:
    owners = Counter(parameter for each in run.units.values() for parameter in each.parameters())
    return [parameter for parameter in unit.parameters() if owners[parameter] > 1]


def _take_turn(run: Run, shares: Any, name: str, loss: torch.Tensor | None, weight: Weight, last: bool) -> None:
    assert run.window is not None
    unit, share = run.units[name], shares.get(name)
    if share is None or share.applied:
        shares[name] = _Share(run, unit, len(run.window.present))
        if share is not None:
            # The step must still learn of it if the earlier update was dropped, and the later one is judged anew.
            shares[f"{name} {len(shares)}"] = share
        share = shares[name]
    if loss is not None and not trainable(unit.optimizer):
        raise _no_gradient(name)
    share.unpark()
    with _explained(name):
        share.add(loss, weight, last)
    if not last:
        share.park()
        return
    if loss is not None and not unit.gradients():
        raise _no_gradient(name)
    share.applied = True
    with _following_the_scale(run, shares):
        share.apply()
    # In case the step yields inside an autocast block of its own, whose copies of the weights are now stale.
    torch.clear_autocast_cache()


@contextmanager
def _following_the_scale(run: Run, shares: dict[str, _Share]) -> Iterator[None]:
    """An update may change the fp16 loss scale while other optimizers hold gradients made with the old one."""
    scaler = run.numerics.scaler
    held = [] if scaler is None else [gradient for share in shares.values() for gradient in share.held()]
    if scaler is None or not held:
        yield
        return
    one = torch.ones((), dtype=torch.float32, device=run.world.device)
    before = scaler.scale(one)
    yield
    torch._foreach_mul_(held, scaler.scale(one) / before)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "through the graph a second time" not in str(error) and "by an inplace operation" not in str(error):
            raise
        raise RuntimeError(
            f"{error}\nThis is the loss yielded for {name!r}. Each yield frees its part of the graph and updates "
            "weights, so detach what this loss shares with an earlier one, or compute it again after that yield."
        ) from error


def _no_gradient(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"The loss yielded for {name!r} gives none of that optimizer's parameters a gradient: they are frozen, "
        "detached or not used. Check the name and any detach(), or leave this optimizer out of the step."
    )


def _check_repeat(run: Run, name: str) -> None:
    if run.settings.accumulate_grad_batches > 1:
        raise ConfigurationError(
            f"training_step yielded {name!r} twice, but with accumulate_grad_batches="
            f"{run.settings.accumulate_grad_batches} the second loss would not see the first one's update. Yield "
            "their sum, or update the other optimizers less often, with `if self.global_step % 5 == 0:`."
        )


def _losses(run: Run, batch: Any, index: int, samples: int) -> Generator[tuple[str, Any], None, None]:
    if batch is None and not samples:
        return
    device = run.world.device.type
    with closing(run.training_step(batch, index)) as step:
        while True:
            # Entered anew for each stretch, so that backward passes and updates run outside it.
            with run.numerics.context():
                autocast = torch.is_autocast_enabled(device)
                try:
                    item = next(step)
                except StopIteration as end:
                    returned = end.value
                    break
                if not torch.is_grad_enabled() or torch.is_autocast_enabled(device) != autocast:
                    block = "autocast" if torch.is_grad_enabled() else "no_grad"
                    step.close()
                    raise ConfigurationError(f"training_step yielded inside {block}. Yield after that block.")
            yield _read_item(run, item)
    if returned is not None:
        raise ConfigurationError(
            f'training_step yields, but also returns a {type(returned).__name__}. Write `yield "name", loss` for it.'
        )


def _read_item(run: Run, item: Any) -> tuple[str, Any]:
    if not (isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str | int)):
        raise ConfigurationError(f'training_step yielded a {type(item).__name__}. Write `yield "name", loss`.')
    name = item[0] if isinstance(item[0], str) else str(item[0])
    if name not in run.units:
        raise ConfigurationError(
            f"training_step yielded a loss for {name!r}, but configure_optimizers returned no optimizer of that name. "
            f"{suggest(name, run.units)}"
        )
    return name, item[1]


def _agree_on_next(run: Run, mine: str | None) -> str | None:
    """The optimizer whose turn it is. Ranks whose step is over, or that have no batch, join in with weight zero."""
    if run.world.size == 1:
        return mine
    counts = run.world.sum([name == mine for name in run.units], "next optimizer")
    wanted = [name for name, count in zip(run.units, counts, strict=True) if count]
    if len(wanted) > 1:
        raise ConfigurationError(
            f"training_step yielded {wanted[0]!r} on one rank and {wanted[1]!r} on another. All ranks must yield in "
            'one order: where only some have a loss, let the others `yield "name", None`.'
        )
    return wanted[0] if wanted else None
