"""A run's whole state as a checkpoint, and back."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from structlit.callbacks import Callback, ModelCheckpoint
from structlit.checkpoint.plain import OF_RANKS, OWN, NotPlain, copy_to_host, encode
from structlit.devices import rng
from structlit.errors import CheckpointError, warn
from structlit.metrics import objects
from structlit.optim.state import load_optimizer_state, load_scheduler_state, optimizer_state, scheduler_state
from structlit.run.hooks import call
from structlit.task.loading import set_weights
from structlit.utils.weights import clean_name, weights_of

if TYPE_CHECKING:
    from structlit.run.run import Run


def collect(run: "Run", weights_only: bool) -> dict[str, Any]:
    """The checkpoint, sharing its tensors with the live run. Every rank must call it."""
    module = run.module
    hparams, unsaved = storable(module.hparams)
    own: dict[str, Any] = {"unsaved_hyper_parameters": unsaved}
    checkpoint: dict[str, Any] = {
        "epoch": run.last_epoch,
        "global_step": run.progress.step,
        "state_dict": weights_of(module),
        "hyper_parameters": hparams,
        "hparams_name": module._hparams_argument,
        "callbacks": {key: state for key, c in keyed(run.callbacks).items() if (state := c.state_dict())},
    }
    reserved: dict[str, Any] = {OWN: own}
    if not weights_only:
        checkpoint |= {
            "optimizer_states": {name: optimizer_state(module, unit.optimizer) for name, unit in run.units.items()},
            "lr_schedulers": [scheduler_state(schedule.scheduler) for schedule in run.schedules],
        }
        own |= {
            "item_weights": {name: unit.item_weight for name, unit in run.units.items()},
            "scaler": run.numerics.state_dict(),
            "strategy": run.strategy._state_dict(),
            "progress": run.progress.state_dict() | {"seconds": run.train_seconds},
            "metrics": run.board.state_dict(),
            "loggers": run.logs.state_dict(),
            "as_configured": run.as_configured,
            "switched": _switched(run),
            "manual": {} if run.manual is None else run.manual.state_dict(),
            "datamodule": {} if run.datamodule is None else run.datamodule.state_dict(),
            "datamodule_class": type(run.datamodule).__qualname__,
        }
        reserved[OF_RANKS] = run.world.gather(rank_state(run, own["datamodule"]), "rank states")
    call(run.hooks.on_save_checkpoint, checkpoint)
    if taken := checkpoint.keys() & {OWN, OF_RANKS}:
        raise CheckpointError(f"on_save_checkpoint added the key {taken.pop()!r}, which the Engine needs. Use another.")
    return checkpoint | reserved


def storable(hparams: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The hyperparameters that a checkpoint can hold, and the names of the others."""
    kept, left = {}, []
    for name, value in hparams.items():
        try:
            encode(value)
        except NotPlain:
            left.append(name)
        else:
            kept[name] = value
    return kept, left


def keyed(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    keys = [callback.state_key for callback in callbacks]
    return {
        key + (f"#{count}" if (count := keys[:index].count(key)) else ""): callbacks[index]
        for index, key in enumerate(keys)
    }


def rank_state(run: "Run", datamodule: dict[str, Any]) -> dict[str, Any]:
    """A copy, on the host, of what differs between ranks."""
    metrics = objects.find_metrics(run.module)
    state = {
        "rng": run.training_rng or rng.get_state(run.world.device),
        "data": run.feed.state_dict(),
        "meters": run.train_meters.state_dict(metrics),
        "metric_objects": objects.copy_state(metrics),
    }
    if run.world.rank > 0:
        state["datamodule"] = datamodule
    copied: dict[str, Any] = copy_to_host(state, (OF_RANKS,))
    return copied


def restore_datamodule(run: "Run", checkpoint: dict[str, Any]) -> None:
    """Before its loaders are asked for, since its state may hold the split or the shards that they read.

    On the same number of ranks, each gets its own state back. Otherwise all get rank 0's.
    """
    ranks = checkpoint.get(OF_RANKS, ())
    source = ranks[run.world.rank] if run.world.rank > 0 and len(ranks) == run.world.size else checkpoint[OWN]
    if run.datamodule is not None and source.get("datamodule"):
        run.datamodule.load_state_dict(source["datamodule"])


def switches(run: "Run") -> dict[str, dict[str, bool]]:
    return {
        "training": {name: part.training for name, part in run.module.named_modules()},
        "requires_grad": {name: parameter.requires_grad for name, parameter in run.module.named_parameters()},
    }


def _switched(run: "Run") -> dict[str, dict[str, bool]]:
    """The modes and frozen flags that hooks have changed, such as one that unfreezes a layer at epoch 3."""
    now, before = switches(run), run.first_switches
    if run.training_modes is not None:
        now["training"] = {name: run.training_modes.get(part, True) for name, part in run.module.named_modules()}
    return {
        kind: {clean_name(name): on for name, on in flags.items() if before[kind].get(name, on) != on}
        for kind, flags in now.items()
    }


def restore_weights(run: "Run", checkpoint: dict[str, Any], source: object) -> None:
    """What evaluation needs: the weights, the callbacks' states and the counters."""
    run.module.on_load_checkpoint(checkpoint)
    call(run.hooks.of(run.callbacks, "on_load_checkpoint"), checkpoint)
    set_weights(run.module, checkpoint["state_dict"], source)
    run.progress.step, run.progress.epoch = checkpoint["global_step"], checkpoint["epoch"]
    run.progress.epoch_steps = 1
    for key, callback in keyed(run.callbacks).items():
        # What ModelCheckpoint keeps is settled against the folder, and must survive the loading of an older one.
        if key in checkpoint["callbacks"] and not isinstance(callback, ModelCheckpoint):
            callback.load_state_dict(checkpoint["callbacks"][key])


def restore(run: "Run", checkpoint: dict[str, Any], source: object) -> None:
    """All that training needs, but for the data position, which is loaded once and by itself."""
    without_moments = {name: state | {"state": {}} for name, state in checkpoint["optimizer_states"].items()}
    restore_weights(run, checkpoint, source)
    if checkpoint.get("lr_schedulers") and not checkpoint.get("optimizer_states"):
        # Most schedulers work from the rate that they last set, so that must stay with them.
        checkpoint["optimizer_states"] = without_moments
    _restore_optimizers(run, checkpoint)
    own = checkpoint[OWN]
    run.numerics.load_state_dict(own["scaler"])
    run.strategy._load_state_dict(own.get("strategy", {}))
    run.progress.load_state_dict(own["progress"])
    run.board.load_state_dict(own["metrics"])
    restore_datamodule(run, checkpoint)
    parts, parameters = dict(run.module.named_modules()), dict(run.module.named_parameters())
    for owners, kind in ((parts, "training"), (parameters, "requires_grad")):
        for name, owner in owners.items():
            if (on := own["switched"][kind].get(clean_name(name))) is not None:
                setattr(owner, kind, on)
    if run.manual is not None and own["manual"]:
        run.manual.load_state_dict(own["manual"])

    world, ranks = run.world, checkpoint[OF_RANKS]
    # On another number of ranks, each old rank's sums go to exactly one new rank.
    mine, metrics = ranks[world.rank :: world.size], objects.find_metrics(run.module)
    run.train_meters.load_state_dict([state["meters"] for state in mine], metrics)
    objects.set_merged(metrics, [state["metric_objects"] for state in mine])
    if mine:
        rng.set_state(mine[0]["rng"], world.device)
    else:
        rng.seed_everything(rng.derive(run.seed, "rank", world.rank, run.progress.step))


def _restore_optimizers(run: "Run", checkpoint: dict[str, Any]) -> None:
    """An `on_load_checkpoint` that empties the optimizers' or the schedulers' entry asks for fresh ones."""
    optimizers, schedulers = checkpoint.get("optimizer_states"), checkpoint.get("lr_schedulers")
    saved = checkpoint[OWN]["as_configured"]["kinds"]
    if saved != run.as_configured["kinds"]:
        raise CheckpointError(
            f"The checkpoint has {saved}, but configure_optimizers now returns {run.as_configured['kinds']}. "
            "Restore the set-up, or start from the weights alone with module.load_weights(url)."
        )
    for name, unit in run.units.items():
        if optimizers:
            keeps = run.strategy._keeps_state_of
            load_optimizer_state(run.module, unit.optimizer, optimizers[name], keeps, checkpoint["state_dict"])
        unit.item_weight = checkpoint[OWN]["item_weights"][name]
        unit.optimizer._opt_called = True  # type: ignore[attr-defined]
    for schedule, state in zip(run.schedules, schedulers, strict=True) if schedulers else ():
        load_scheduler_state(schedule.scheduler, state)


def warn_of_lost_callbacks(run: "Run", checkpoint: dict[str, Any]) -> None:
    lost = [
        key for key in checkpoint["callbacks"].keys() - keyed(run.callbacks) if not key.startswith("ModelCheckpoint")
    ]
    if lost and run.world.rank == 0:
        warn(f"The checkpoint has state for {', '.join(sorted(lost))}, but this Engine has no such callback.")
