"""Loading a checkpoint, with every byte verified and no code run."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch

from structlit.checkpoint import folder as folders
from structlit.checkpoint.manifest import MANIFEST, Manifest, read_manifest
from structlit.checkpoint.plain import decode
from structlit.checkpoint.shards import Assembly, Template
from structlit.checkpoint.snapshot import OWN_FILES, STATE, shard_file
from structlit.errors import CheckpointError, DamagedCheckpointError
from structlit.storage import Location, retrying


@dataclass
class Checkpoint:
    folder: Location
    manifest: Manifest
    _plain: dict[str, Any]

    def state(self) -> dict[str, Any]:
        """The checkpoint as hooks see it. Each call gives containers of its own, which the caller may change."""
        state: dict[str, Any] = decode(self._plain)
        return state


def read_checkpoint(
    folder: Location,
    *,
    weights_only: bool = False,
    patience: float | None = 30,
    template: Template | None = None,
    only_rank: int | None = None,
) -> Checkpoint:
    """Read a checkpoint, or with `weights_only` all but its optimizers and per-rank state.

    Sharded tensors come back whole unless `template` says how to split them. `only_rank` promises that this
    rank's own shard files hold all that it needs.
    """
    if folder.name == MANIFEST:
        folder = folder.parent
    manifest = open_manifest(folder, patience)

    def load(name: str) -> Any:
        data = retrying(lambda: folders.read_file(folder, manifest, name), "read", folder / name, patience)
        try:
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise CheckpointError(f"{folder / name} holds objects that only running code could load.") from error

    plain, assembly = load(STATE), Assembly(template)
    for key, name in OWN_FILES.items():
        if name in manifest.files and (key == "state_dict" or not weights_only):
            plain[key] = load(name)
    assembly.split_whole(plain)
    for rank in range(manifest.world_size) if only_rank is None else [only_rank]:
        for name in (shard_file(rank, True), shard_file(rank, False)):
            for piece in load(name) if name in manifest.files else ():
                if not weights_only or piece["path"][0] != "optimizer_states":
                    assembly.add(piece)
    assembly.put_into(plain)
    return Checkpoint(folder, manifest, plain)


def open_manifest(folder: Location, patience: float | None) -> Manifest:
    try:
        return retrying(lambda: read_manifest(folder), "read", folder, patience)
    except DamagedCheckpointError:
        if folder.url.startswith("http"):
            raise
        names = retrying(folder.names, "list", folder, patience)
        if "checkpoints" in names:
            raise CheckpointError(
                f"{folder} is a run folder, not a checkpoint. Name a folder in its checkpoints/, or pass it as "
                'run_dir with ckpt_path="last".'
            ) from None
        if not names:
            raise DamagedCheckpointError(f"There is no checkpoint at {folder}: it has no {MANIFEST}.") from None
        raise
