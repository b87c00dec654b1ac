"""A `training_step` that yields a loss for each of several optimizers."""

from collections.abc import Iterator
from typing import Any

import torch

from structlit.errors import ConfigurationError, suggest
from structlit.loops.gradient import Gradient
from structlit.loops.output import for_hooks, read_loss
from structlit.loops.step import Gradients, record
from structlit.run.run import Run


def take_batch(run: Run, gradients: Gradients, batch: Any, index: int, samples: int, last: bool) -> dict[str, Any]:
    """Each loss is backpropagated before the step goes on, and in the window's last round applied too."""
    assert run.window is not None
    rounds, names = len(run.window.present), list(run.units)
    losses = _losses(run, batch, index, samples) if samples or batch is not None else iter(())
    outputs, applied = {}, set()
    mine = next(losses, None)
    while (name := _agree_on_next(run, names, mine and mine[0])) is not None:
        if name not in gradients or name in applied:
            spoilt = name in gradients and gradients[name].non_finite
            gradients[name] = Gradient(run, run.units[name], 1 if name in applied else rounds)
            gradients[name].non_finite = spoilt
        its_turn = mine is not None and mine[0] == name
        loss, weight = read_loss(mine[1] if mine and its_turn else None, samples)
        if mine and its_turn:
            outputs[name] = for_hooks(mine[1])
            record(run, loss, weight, samples)
        gradients[name].add(loss, weight, last)
        if last:
            gradients[name].apply()
            applied.add(name)
        if its_turn:
            mine = next(losses, None)
    record(run, None, samples, samples)
    for name in names if last else ():
        # Left out of the last round, but not of the whole window.
        if name in gradients and name not in applied:
            gradients[name].add(None, 0, last=True)
            gradients[name].apply()
    return outputs


def _losses(run: Run, batch: Any, index: int, samples: int) -> Iterator[tuple[str, Any]]:
    step = run.training_step(batch, index)
    while True:
        # Entered anew for each stretch, so that autocast's cached weights never outlive an update.
        with run.precision.context():
            item = next(step, step)
        if item is step:
            return
        if not (isinstance(item, tuple) and len(item) == 2 and not isinstance(item[0], torch.Tensor)):
            raise ConfigurationError(f'training_step yielded a {type(item).__name__}. Write `yield "name", loss`.')
        if str(item[0]) not in run.units:
            raise ConfigurationError(
                f"training_step yielded a loss for {item[0]!r}, but configure_optimizers returned no optimizer of "
                f"that name. {suggest(item[0], run.units)}"
            )
        if not torch.is_grad_enabled():
            raise ConfigurationError(f"training_step yielded {item[0]!r} inside no_grad. Yield after that block.")
        yield str(item[0]), item[1]


def _agree_on_next(run: Run, names: list[str], mine: str | None) -> str | None:
    """The optimizer whose turn it is. Ranks that have no loss for it join in with weight zero."""
    if run.world.size == 1:
        return mine
    wanted = run.world.sum([name == mine for name in names], "next optimizer")
    return next((name for name, count in zip(names, wanted, strict=True) if count), None)
