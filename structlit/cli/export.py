"""`export`."""

import safetensors.torch
import torch

from structlit.checkpoint.ema import use_average
from structlit.checkpoint.read import read_checkpoint
from structlit.cli.run_folder import PATIENCE, Source, open_source
from structlit.errors import CheckpointError, ConfigurationError, warn
from structlit.storage import Location, retrying
from structlit.utils.text import memory
from structlit.utils.types import StateDict


def export(url: str, output: str, choice: str | None, which: str | None, options: dict[str, object]) -> None:
    folder, file = _select_checkpoint(open_source(url, options), choice), Location.of(output, options)
    if not file.name.endswith(".safetensors"):
        raise ConfigurationError(f"export writes safetensors, but the output is {file}. End its name in .safetensors.")
    checkpoint = read_checkpoint(folder, weights_only=True)
    state = checkpoint.state()
    averaged = which != "raw" and use_average(state) is not None
    if which == "ema" and not averaged:
        raise ConfigurationError(f"{folder} holds no moving average. Train with the EMA callback, or drop --weights.")
    which = "ema" if averaged else "raw"
    tensors = _unshared_tensors(state["state_dict"])
    metadata = {"format": "pt", "step": str(checkpoint.manifest.step), "weights": which}
    data = safetensors.torch.save(tensors, metadata)
    retrying(lambda: file.replace(data), "write", file, PATIENCE)
    print(f"Wrote the {which} weights of {folder} to {file}: {len(tensors)} tensors, {memory(len(data))}.")


def _select_checkpoint(source: Source, choice: str | None) -> Location:
    listing = source.checkpoints
    damage = " ".join(why for _, why in listing.damaged)
    if not listing.committed:
        raise CheckpointError(f"{source.location} holds no whole checkpoint. {damage}".strip())
    newest, manifest = listing.committed[0]
    if newest == source.location:
        if choice:
            raise ConfigurationError(f"--ckpt_path chooses within a run folder, but {newest} is a checkpoint.")
        return newest
    if damage:
        warn(f"{damage} That checkpoint is not considered.")
    if choice == "last" or (choice is None and manifest.best is None):
        return newest
    if manifest.best is None:
        raise CheckpointError(f"No checkpoint in {source.location} has a score. Use --ckpt_path last.")
    for folder, each in listing.committed:
        if each.sequence == manifest.best["sequence"]:
            return folder
    raise CheckpointError(f"The checkpoint with the best {manifest.best['monitor']} is missing from {source.location}.")


def _unshared_tensors(weights: StateDict) -> dict[str, torch.Tensor]:
    """safetensors refuses shared memory, and a strict load needs every name, so a tied weight is written twice."""
    tensors, storages = {}, set()
    for name, value in weights.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_quantized:
            warn(f"{name} is no dense tensor, so safetensors cannot hold it. Load the file with strict=False.")
            continue
        storage = value.untyped_storage().data_ptr()
        tensors[name] = (value.clone() if storage in storages else value).detach().contiguous()
        storages.add(storage)
    return tensors
