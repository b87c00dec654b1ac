"""The run folder: whose it is, and whether all ranks can use it."""

import json
import time
import uuid
from dataclasses import dataclass
from datetime import datetime, timezone

from structlit.checkpoint.folder import Listing, list_checkpoints
from structlit.distributed import World
from structlit.errors import ConfigurationError, StorageError
from structlit.loggers.jsonl import METRICS
from structlit.storage import Location, read_appended, retrying

RUN_FORMAT_VERSION = 1
RUN_FILE = "run.json"
CHECKPOINTS = "checkpoints"
_FIRST_CONTACT = 15.0
"""Seconds to keep trying before a run has begun, when a failure is more likely a typo than an outage."""


@dataclass(frozen=True)
class RunFolder:
    location: Location
    run_id: str


@dataclass
class Survey:
    """What a run folder holds before a call."""

    run_id: str | None
    checkpoints: Listing
    has_metrics: bool

    @property
    def holds_a_run(self) -> bool:
        return bool(self.has_metrics or self.checkpoints.committed or self.checkpoints.damaged)


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def new_run_dir() -> str:
    stem = Location.of("runs") / time.strftime("%Y-%m-%d_%H-%M-%S")
    # The suffix keeps apart the jobs of a sweep that start in the same second.
    return f"{stem}_{uuid.uuid4().hex[:4]}"


def survey(location: Location, checkpoint_folders: list[Location]) -> Survey:
    def look() -> Survey:
        listing = list_checkpoints(location / CHECKPOINTS, *checkpoint_folders)
        run_id = _read_run_id(location)
        own = [m for folder, m in listing.committed if folder.parent == location / CHECKPOINTS]
        run_id = run_id or next((manifest.run_id for manifest in own), None)
        # A dirpath may be shared with other runs, whose checkpoints are none of this one's business.
        listing.committed = [(f, m) for f, m in listing.committed if m.run_id == run_id or m in own]
        listing.damaged = [d for d in listing.damaged if run_id or d[0].parent == location / CHECKPOINTS]
        metrics = location / METRICS
        return Survey(run_id, listing, metrics.exists() and bool(metrics.size() or read_appended(metrics)))

    return retrying(look, "read run_dir", location, _FIRST_CONTACT)


def _read_run_id(location: Location) -> str | None:
    file = location / RUN_FILE
    if not file.exists():
        return None
    try:
        record = json.loads(file.read())
        version, run_id = int(record["format_version"]), str(record["run_id"])
    except (ValueError, KeyError, TypeError):
        raise ConfigurationError(
            f"{file} is not one that structlit wrote. Delete it, or use another run_dir."
        ) from None
    if version > RUN_FORMAT_VERSION:
        raise ConfigurationError(
            f"{location} has run folder format version {version}, but this structlit reads up to version "
            f"{RUN_FORMAT_VERSION}. Upgrade structlit to open it."
        )
    return run_id


def claim(location: Location, run_id: str | None, seed: int) -> RunFolder:
    """Record that the folder belongs to this run: the one with `run_id`, or else a new one."""
    folder = RunFolder(location, run_id or uuid.uuid4().hex)
    record = {"format_version": RUN_FORMAT_VERSION, "run_id": folder.run_id, "seed": seed, "started": now()}
    _write(location, RUN_FILE, json.dumps(record, indent=1) + "\n", "run_dir")
    return folder


def _write(location: Location, name: str, text: str, what: str) -> None:
    try:
        retrying(lambda: (location / name).replace(text.encode()), f"write to {what}", location, _FIRST_CONTACT)
    except StorageError as error:
        fix = "Use a folder that you can write to." if location.is_local else "Check the bucket and storage_options."
        raise ConfigurationError(f"{error}. {fix}") from None


def check_shared(location: Location, world: World, what: str) -> None:
    """Check that rank 0 can write to a folder and that the other ranks see the same one. All must call it."""

    def leave_token() -> str:
        name = f"probe-{uuid.uuid4().hex}"
        _write(location, name, "", what)
        return name

    token = location / world.from_rank_zero(leave_token, f"check of {what}")
    # A network filesystem can take a moment to show another machine's file.
    deadline = time.monotonic() + 5
    while (
        not (seen := retrying(token.exists, f"read {what}", location, _FIRST_CONTACT)) and time.monotonic() < deadline
    ):
        time.sleep(0.2)
    blind = [rank for rank, sees in enumerate(world.all_gather(seen, f"check of {what}")) if not sees]
    if world.rank == 0:
        retrying(token.remove, f"delete from {what}", location, _FIRST_CONTACT)
    if blind:
        raise ConfigurationError(
            f"{what} {location} is not shared: rank {blind[0]} does not see what rank 0 writes there. "
            "Use a shared filesystem, or a bucket such as s3://bucket/run."
        )
