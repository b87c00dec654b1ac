"""Where a call's loaders come from, and how their batches are made ready for a step."""

from collections.abc import Callable
from typing import Any

from structlit.data.feed import FeedContext
from structlit.data.transfer import cast
from structlit.devices import device_for, rng
from structlit.run.hooks import defines
from structlit.run.run import Run

_LOADER_NAMES = {"train": "training", "val": "validation", "test": "test", "predict": "prediction"}


def loader_of(run: Run, given: Any, kind: str) -> Any:
    """The "train", "val", "test" or "predict" loader: as given, or else the data module's or the module's."""
    owners = [owner for owner in (run.datamodule, run.module) if owner is not None]
    owner = next((owner for owner in owners if defines(owner, f"{kind}_dataloader")), None)
    if given is None and owner is not None:
        with run.world.long_task(), rng.forked(run.world.device, seed=rng.derive(run.seed, "loader")):
            given = getattr(owner, f"{kind}_dataloader")()
    run.loaders[kind] = given
    return given


def feed_context(run: Run, kind: str) -> FeedContext:
    training = kind == "train"
    batch_hooks = bool(run.hooks.on_train_batch_start or run.hooks.on_train_batch_end)
    stand_ins = run.strategy.lockstep or (
        training and (batch_hooks or run.batchnorm is not None or not run.module.automatic_optimization)
    )
    return FeedContext(
        world=run.world,
        seed=run.seed,
        draws=run.draws,
        name=f"{_LOADER_NAMES[kind]} loader",
        training=training,
        limit=getattr(run.settings, f"limit_{kind}_batches"),
        lockstep=training or run.strategy.lockstep,
        stand_ins=stand_ins and run.world.size > 1,
    )


def batch_preparation(run: Run) -> Callable[[Any, int], Any] | None:
    def hook(name: str) -> Any:
        owners = (owner for owner in (run.datamodule, run.module) if owner is not None and defines(owner, name))
        return next((getattr(owner, name) for owner in owners), None)

    device, dtype = run.world.device, run.numerics.dtype
    before, transfer, after = map(
        hook, ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    )
    if device.type == "cpu" and not (dtype or before or transfer or after):
        return None

    target = device_for(device)
    graphs = target.replays_graphs(run.settings.compile)

    def prepare(batch: Any, loader_index: int) -> Any:
        if graphs:
            # Or, in evaluation, each compiled call of a step would overwrite the outputs of the one before.
            target.start_graph_step()
        if before:
            batch = before(batch, loader_index)
        if transfer:
            batch = transfer(batch, device, loader_index)
        elif device.type != "cpu":
            batch = target.send(batch)
        if dtype:
            batch = cast(batch, dtype)
        return after(batch, loader_index) if after else batch

    return prepare
