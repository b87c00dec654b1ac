"""`manifest.json`, whose arrival commits a checkpoint. Reading one needs no torch."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypedDict

from structlit.errors import CheckpointError, DamagedCheckpointError, too_new
from structlit.storage import Location
from structlit.storage.layout import json_number

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
UNFINISHED = "UNFINISHED"
"""A file, holding the run's id, that is in a folder while it is being written or deleted."""


class Receipt(TypedDict):
    """What was written to a file."""

    size: int
    sha256: str


@dataclass(kw_only=True)
class Manifest:
    run_id: str
    sequence: int
    """Counts up with each checkpoint of a run, across resumes. The highest is the newest."""
    step: int
    epoch: int
    seed: int
    created: str
    structlit_version: str
    world_size: int
    strategy: str
    weights_only: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    best: dict[str, Any] | None = None
    """The `monitor`, `score` and `sequence` of the run's best checkpoint when this one was written."""
    files: dict[str, Receipt] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        body = {"format_version": FORMAT_VERSION, **asdict(self)}
        body["metrics"] = {name: json_number(value) for name, value in self.metrics.items()}
        body["best"] = self.best and self.best | {"score": json_number(self.best["score"])}
        return json.dumps(body | {"sha256": _digest(body)}, indent=1).encode() + b"\n"


def read_manifest(folder: Location) -> Manifest:
    file = folder / MANIFEST
    try:
        body = json.loads(file.read())
        version = body["format_version"]
        checksum = body.pop("sha256", None)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise DamagedCheckpointError(f"{file} is missing, so the checkpoint is not a whole one.") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedCheckpointError(f"{file} is damaged: it is not a readable manifest ({error}).") from None
    # Before the checksum, which a later format may compute differently.
    if isinstance(version, int) and version > FORMAT_VERSION and not _is_flipped(version, body, checksum):
        writer = f"It was written by structlit {body.get('structlit_version')}."
        raise CheckpointError(f"{too_new(folder, 'checkpoint', version, FORMAT_VERSION)} {writer}")
    if checksum != _digest(body):
        raise DamagedCheckpointError(f"{file} is damaged: it does not match its own checksum.")
    if outside := [name for name in body["files"] if os.path.basename(name) != name]:
        raise DamagedCheckpointError(f"{file} lists {outside[0]!r}, which is not a file of that folder.")
    body["metrics"] = {name: float(value) for name, value in body["metrics"].items()}
    body["best"] = body["best"] and body["best"] | {"score": float(body["best"]["score"])}
    return Manifest(**{f.name: body[f.name] for f in fields(Manifest)})


def _is_flipped(version: int, body: dict[str, object], checksum: object) -> bool:
    """Whether the version is ours with one bit flipped, as the checksum proves."""
    one_bit = (version ^ FORMAT_VERSION).bit_count() == 1
    return one_bit and checksum == _digest(body | {"format_version": FORMAT_VERSION})


def _digest(body: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
