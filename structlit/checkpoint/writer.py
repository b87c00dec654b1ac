"""Writing a snapshot behind the training loop."""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from structlit.checkpoint import folder as folders
from structlit.checkpoint.manifest import Manifest
from structlit.checkpoint.snapshot import MODEL, OPTIMIZERS, RANKS, shard_file
from structlit.distributed import World
from structlit.errors import NonFiniteError, StorageError, StructlitError, warn
from structlit.storage import Location, retrying


@dataclass
class Job:
    files: dict[str, Any]
    manifest: Manifest
    targets: list[tuple[Location, bool]]
    """Each folder to write, in order, and whether it gets the weights only."""
    trained: set[str]
    """The names of the weights that must be finite."""
    writers: int = 1
    """How many ranks have files to write."""
    key: str = ""
    """Where in the job's store they meet."""
    before_commit: Callable[[], None] = lambda: None
    retire: list[Location] = field(default_factory=list)
    """Checkpoints to delete once this one is committed."""


class _Dropped(StructlitError):
    """Ends a write that was given up, or whose failure another rank reports."""


class Write:
    """One rank's part of a job, on a thread. Ranks hand their checksums to rank 0 through the job's store."""

    def __init__(self, job: Job, world: World, patience: float | None) -> None:
        self.job, self._world, self._patience = job, world, patience
        self.error: BaseException | None = None
        self.failed = False
        """Whether it has failed, here or on a rank that told this one."""
        self.committed: list[Location] = []
        self.failing = False
        """Whether the newest attempt at storage has failed."""
        self.waiting_since: float | None = None
        """Since when rank 0 has been waiting for the other ranks' checksums."""
        self.started = self._moved = time.monotonic()
        self._given_up = False
        self._thread = threading.Thread(target=self._run, name="structlit-checkpoint", daemon=True)
        self._thread.start()

    def join(self, seconds: float) -> bool:
        """Returns whether it has ended."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    @property
    def stalled(self) -> float:
        """Seconds for which storage has taken nothing. A backend retries for a while before it reports anything."""
        remote = not all(folder.is_local for folder, _ in self.job.targets)
        return time.monotonic() - self._moved if self.failing or (remote and self.waiting_since is None) else 0.0

    def give_up(self) -> None:
        """It commits nothing that it has not wholly written by now, so the snapshot's buffers may be reused."""
        self._given_up = True

    def _run(self) -> None:
        job = self.job
        try:
            check_finite(job)
            for index, (folder, weights_only) in enumerate(job.targets):
                self._write(folder, weights_only, f"{job.key}/{index}")
                self.committed.append(folder)
        except _Dropped:
            self.failed = True
        except BaseException as error:
            self.error, self.failed = error, True
            if self._world.rank > 0:
                self._world.store.set(f"{job.key}/failed", "")
        else:
            self._prune()

    def _go_on(self) -> None:
        if self._given_up:
            raise _Dropped
        # A remote file takes chunks into its buffer even while storage is down.
        if not self.failing:
            self._moved = time.monotonic()

    def _try(self, action: Callable[[], Any], verb: str, where: Location) -> Any:
        def attempt() -> Any:
            self._go_on()
            return action()

        def on_failure(_: Exception) -> None:
            self.failing = True
            self._go_on()

        result = retrying(attempt, verb, where, self._patience, on_failure)
        self.failing = False
        return result

    def _write(self, folder: Location, weights_only: bool, key: str) -> None:
        job, world = self.job, self._world
        self._try(partial(folders.begin, folder, job.manifest.run_id), "write", folder)
        receipts = {}
        for name, content in job.files.items():
            if not (weights_only and name in (OPTIMIZERS, RANKS)):
                write = partial(folders.write_file, folder / name, partial(torch.save, content), self._go_on)
                receipts[name] = self._try(write, "write", folder / name)
        if world.rank > 0:
            self._go_on()
            world.store.set(f"{key}/{world.rank}", json.dumps(receipts))
            return
        self.waiting_since = time.monotonic()
        for rank in range(1, job.writers):
            receipts |= self._receipts_of(f"{key}/{rank}")
        self.waiting_since = None
        self._try(job.before_commit, "write the logs for", folder)
        manifest = replace(job.manifest, files=receipts, weights_only=weights_only)
        self._try(partial(folders.commit, folder, manifest), "commit", folder)

    def _receipts_of(self, key: str) -> dict[str, Any]:
        store = self._world.store
        # Polled, because a blocking get would hold up every other user of the connection.
        while not store.check([key]):
            if store.check([f"{self.job.key}/failed"]):
                raise _Dropped
            self._go_on()
            time.sleep(0.01)
        receipts: dict[str, Any] = json.loads(store.get(key))
        store.delete_key(key)
        return receipts

    def _prune(self) -> None:
        try:
            for folder in self.job.retire if self._world.rank == 0 else ():
                self._try(partial(folders.delete, folder, self.job.manifest.run_id), "delete", folder)
        except _Dropped:
            return
        except StorageError as error:
            warn(f"{error}. The old checkpoint stays, and training goes on.")


def check_finite(job: Job) -> None:
    """A finite loss can still have a non-finite gradient, which only the weights show."""
    weights = list(job.files.get(MODEL, {}).items())
    for rank in range(job.writers):
        weights += [(piece["path"][-1], piece["data"]) for piece in job.files.get(shard_file(rank, True), ())]
    for name, tensor in weights:
        if name in job.trained and tensor is not None and not all_finite(tensor):
            raise NonFiniteError(non_finite_weights(name, job.manifest.step))


def all_finite(tensor: torch.Tensor) -> bool:
    # A sum is finite only if every term is, and allocates nothing. It may overflow, so a failure is checked.
    return bool(tensor.sum().isfinite()) or bool(tensor.isfinite().all())


def non_finite_weights(name: str, step: int) -> str:
    return (
        f"{name} is non-finite (NaN or infinite) after step {step}, although the loss was finite, so a gradient was "
        'not. No checkpoint holds these weights. Look for a sqrt, log or division at 0, or use on_non_finite="skip".'
    )
