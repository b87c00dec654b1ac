"""A run's whole state as a checkpoint, and back."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from structlit import rng
from structlit.callbacks import Callback, ModelCheckpoint
from structlit.checkpoint.plain import NotPlain, copy_to_host, encode
from structlit.errors import CheckpointError, warn
from structlit.metrics import objects
from structlit.optim.state import load_optimizer_state, optimizer_state
from structlit.run.hooks import call
from structlit.task.loading import set_weights
from structlit.weights import clean_name, weights_of

if TYPE_CHECKING:
    from structlit.run.run import Run


def collect(run: "Run", weights_only: bool) -> dict[str, Any]:
    """The checkpoint, sharing its tensors with the live run. Every rank must call it."""
    module = run.module
    hparams, unsaved = storable(module.hparams)
    checkpoint: dict[str, Any] = {
        "epoch": run.last_epoch,
        "global_step": run.progress.step,
        "state_dict": weights_of(module),
        "hyper_parameters": hparams,
        "unsaved_hyper_parameters": unsaved,
        "hparams_name": module._hparams_argument,
        "callbacks": {key: state for key, c in keyed(run.callbacks).items() if (state := c.state_dict())},
    }
    if not weights_only:
        checkpoint |= {
            "optimizer_states": {name: optimizer_state(module, unit.optimizer) for name, unit in run.units.items()},
            "lr_schedulers": [schedule.scheduler.state_dict() for schedule in run.schedules],
            "item_weights": {name: unit.item_weight for name, unit in run.units.items()},
            "scaler": run.numerics.state_dict(),
            "progress": run.progress.state_dict() | {"seconds": run.train_seconds},
            "metrics": run.board.state_dict(),
            "loggers": run.logs.state_dict(),
            "as_configured": run.as_configured,
            "switched": _switched(run),
            "manual": {} if run.manual is None else run.manual.state_dict(),
            "datamodule": {} if run.datamodule is None else run.datamodule.state_dict(),
            "datamodule_class": type(run.datamodule).__qualname__,
        }
        own = copy_to_host(_rank_state(run), ("ranks",))
        ranks = run.world.gather(own, "rank states")
    call(run.hooks.on_save_checkpoint, checkpoint)
    return checkpoint if weights_only else checkpoint | {"ranks": ranks}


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


def _rank_state(run: "Run") -> dict[str, Any]:
    metrics = objects.find_metrics(run.module)
    return {
        "rng": run.training_rng or rng.get_state(run.world.device),
        "data": run.feed.state_dict(),
        "meters": run.train_meters.state_dict(metrics),
        "metric_objects": objects.copy_state(metrics),
    }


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
    restore_weights(run, checkpoint, source)
    _restore_optimizers(run, checkpoint)
    run.numerics.load_state_dict(checkpoint["scaler"])
    run.progress.load_state_dict(checkpoint["progress"])
    run.board.load_state_dict(checkpoint["metrics"])
    if run.datamodule is not None and checkpoint["datamodule"]:
        run.datamodule.load_state_dict(checkpoint["datamodule"])
    parts, parameters = dict(run.module.named_modules()), dict(run.module.named_parameters())
    for owners, kind in ((parts, "training"), (parameters, "requires_grad")):
        for name, owner in owners.items():
            if (on := checkpoint["switched"][kind].get(clean_name(name))) is not None:
                setattr(owner, kind, on)
    if run.manual is not None and checkpoint["manual"]:
        run.manual.load_state_dict(checkpoint["manual"])

    world, ranks = run.world, checkpoint["ranks"]
    # On another number of ranks, each old rank's sums go to exactly one new rank.
    mine, metrics = ranks[world.rank :: world.size], objects.find_metrics(run.module)
    run.train_meters.load_state_dict([state["meters"] for state in mine], metrics)
    objects.set_merged(metrics, [state["metric_objects"] for state in mine])
    if mine:
        rng.set_state(mine[0]["rng"], world.device)
    else:
        rng.seed_everything(rng.derive(run.seed, "rank", world.rank, run.progress.step))


def _restore_optimizers(run: "Run", checkpoint: dict[str, Any]) -> None:
    optimizers, schedulers = checkpoint["optimizer_states"], checkpoint["lr_schedulers"]
    saved = checkpoint["as_configured"]["kinds"]
    if saved != run.as_configured["kinds"]:
        raise CheckpointError(
            f"The checkpoint has {saved}, but configure_optimizers now returns {run.as_configured['kinds']}. "
            "Restore the set-up, or start from the weights alone with module.load_weights(url)."
        )
    for name, unit in run.units.items():
        load_optimizer_state(run.module, unit.optimizer, optimizers[name], run.strategy._keeps_state_of)
        unit.item_weight = checkpoint["item_weights"][name]
        unit.optimizer._opt_called = True  # type: ignore[attr-defined]
    for schedule, state in zip(run.schedules, schedulers, strict=True):
        schedule.scheduler.load_state_dict(state)


def warn_of_lost_callbacks(run: "Run", checkpoint: dict[str, Any]) -> None:
    lost = [
        key for key in checkpoint["callbacks"].keys() - keyed(run.callbacks) if not key.startswith("ModelCheckpoint")
    ]
    if lost and run.world.rank == 0:
        warn(f"The checkpoint has state for {', '.join(sorted(lost))}, but this Engine has no such callback.")
