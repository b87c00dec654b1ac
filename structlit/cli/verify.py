"""`verify`."""

from functools import partial
from typing import Any

from structlit.checkpoint.folder import read_file
from structlit.checkpoint.manifest import MANIFEST, Manifest
from structlit.cli.run_folder import PATIENCE, open_source
from structlit.errors import DamagedCheckpointError
from structlit.storage import Location, retrying
from structlit.utils.text import memory, printable


def verify(url: str, options: dict[str, Any]) -> bool:
    """Whether there is a checkpoint, and every file of every checkpoint is as it was written."""
    source = open_source(url, options)
    listing = source.checkpoints
    whole, damaged = 0, len(listing.damaged)
    for folder, manifest in listing.committed:
        faults = [fault for name in manifest.files if (fault := _fault(folder, manifest, name))]
        if faults and not retrying((folder / MANIFEST).exists, "read", folder, PATIENCE):
            _say("gone", f"{folder.name} was deleted meanwhile, as a live run does with its older checkpoints.")
            continue
        for fault in faults:
            _say("DAMAGED", fault)
        if not faults:
            size = memory(sum(receipt["size"] for receipt in manifest.files.values()))
            _say("ok", f"{folder.name} ({len(manifest.files)} files, {size})")
        whole, damaged = whole + (not faults), damaged + bool(faults)
    for _, why in listing.damaged:
        _say("DAMAGED", why)
    for folder in listing.unfinished:
        _say("unfinished", f"{folder.name} is being written, or its write was cut short. It is never used.")
    print(f"{whole} whole, {damaged} damaged." if whole or damaged else f"{source.location} holds no checkpoint.")
    return whole > 0 and not damaged


def _fault(folder: Location, manifest: Manifest, name: str) -> str | None:
    try:
        retrying(partial(read_file, folder, manifest, name), "read", folder / name, PATIENCE)
    except DamagedCheckpointError as error:
        return str(error)
    return None


def _say(verdict: str, text: str) -> None:
    print(f"{verdict:<11}{printable(text)}", flush=True)
