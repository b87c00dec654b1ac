"""Writing a snapshot behind the training loop."""

import json
import os
import tempfile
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
from structlit.errors import NonFiniteError, StorageError, warn
from structlit.storage import Location, retrying


@dataclass
class Job:
    files: dict[str, Any]
    manifest: Manifest
    targets: list[tuple[Location, bool]]
    """Each folder to write, and whether it gets the weights only."""
    trained: set[str]
    """The names of the weights that must be finite."""
    writers: int = 1
    """How many ranks have files to write."""
    before_commit: Callable[[], None] = lambda: None
    retire: list[Location] = field(default_factory=list)
    """Checkpoints to delete once this one is committed."""


class Writer:
    """Runs one job at a time on a thread. Ranks hand their checksums to rank 0 through the job's store."""

    def __init__(self, world: World, patience: float | None) -> None:
        self._world, self._patience = world, patience
        self._thread: threading.Thread | None = None
        self._started = self._usual = 0.0
        self._failing = False
        self._jobs = 0
        self.error: BaseException | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def submit(self, job: Job) -> None:
        self._started, self._failing = time.monotonic(), False
        self._jobs += 1
        self._thread = threading.Thread(target=self._run, args=(job,), name="structlit-checkpoint", daemon=True)
        self._thread.start()

    def wait(self, *, through_outage: bool = True) -> bool:
        """Wait for the job in hand and raise its error. Returns False on giving up because storage is in trouble."""
        with self._world.long_task():
            while self._thread is not None and self._thread.is_alive():
                # A backend retries by itself for a while before it reports anything.
                overdue = time.monotonic() - self._started > max(5.0, 4 * self._usual) and self._usual > 0
                if not through_outage and (self._failing or overdue):
                    return False
                self._thread.join(0.05)
        self.check()
        return True

    def check(self) -> None:
        if self.error is not None:
            error, self.error = self.error, None
            raise error

    def _run(self, job: Job) -> None:
        try:
            check_finite(job)
            for index, (folder, weights_only) in enumerate(job.targets):
                self._write(job, folder, weights_only, f"checkpoint/{self._jobs}/{index}")
            if not self._failing:
                self._usual = time.monotonic() - self._started
        except StorageError as error:
            self.error = StorageError(f"{error}. Earlier checkpoints are intact. {self._rescue(job)}")
            self._tell_rank_zero(job, self.error)
        except BaseException as error:
            self.error = error
            self._tell_rank_zero(job, error)
        else:
            self._prune(job)

    def _try(self, action: Callable[[], Any], verb: str, where: Location) -> Any:
        return retrying(action, verb, where, self._patience, on_failure=lambda: setattr(self, "_failing", True))

    def _write(self, job: Job, folder: Location, weights_only: bool, key: str) -> None:
        world = self._world
        self._try(partial(folders.begin, folder, job.manifest.run_id), "write", folder)
        receipts = {
            name: self._try(
                partial(folders.write_file, folder / name, partial(torch.save, content)), "write", folder / name
            )
            for name, content in job.files.items()
            if not (weights_only and name in (OPTIMIZERS, RANKS))
        }
        if world.rank > 0:
            world.store.set(f"{key}/{world.rank}", json.dumps(receipts))
            return
        for rank in range(1, job.writers):
            receipts |= self._receipts_of(f"{key}/{rank}")
        self._try(job.before_commit, "write the logs for", folder)
        manifest = replace(job.manifest, files=receipts, weights_only=weights_only)
        self._try(partial(folders.commit, folder, manifest), "commit", folder)

    def _receipts_of(self, key: str) -> dict[str, Any]:
        store, failed = self._world.store, f"checkpoint/{self._jobs}/failed"
        # Polled, because a blocking get would hold up every other user of the connection.
        while not store.check([key]):
            if store.check([failed]):
                raise StorageError(store.get(failed).decode())
            time.sleep(0.01)
        receipts: dict[str, Any] = json.loads(store.get(key))
        store.delete_key(key)
        return receipts

    def _tell_rank_zero(self, job: Job, error: BaseException) -> None:
        if self._world.rank > 0:
            self._world.store.set(f"checkpoint/{self._jobs}/failed", f"Rank {self._world.rank}: {error}")

    def _prune(self, job: Job) -> None:
        for folder in job.retire if self._world.rank == 0 else ():
            try:
                self._try(partial(folders.delete, folder, job.manifest.run_id), "delete", folder)
            except Exception as error:
                warn(f"{error}. The old checkpoint stays, and training goes on.")

    def _rescue(self, job: Job) -> str:
        """Write the state to this machine's disk, and say how that went."""
        for folder, _ in job.targets:
            if folder.is_local and job.writers == 1 and not (folder / "manifest.json").exists():
                # The part that was written holds the very space that is lacking.
                retrying(partial(folders.delete, folder, job.manifest.run_id), "delete", folder, 0)
        if job.writers > 1:
            return "The unsaved state is spread over the ranks, so it was not written to local disk."
        problems = []
        for parent in (os.getcwd(), tempfile.gettempdir()):
            folder = Location.of(parent) / f"structlit-rescue-{job.manifest.run_id[:8]}-{job.manifest.sequence}"
            try:
                receipts = {n: folders.write_file(folder / n, partial(torch.save, c)) for n, c in job.files.items()}
                folders.commit(folder, replace(job.manifest, files=receipts, weights_only=OPTIMIZERS not in job.files))
            except OSError as error:
                problems.append(f"{parent}: {error.strerror}")
                if os.path.isdir(folder.url):
                    folder.remove_folder()
            else:
                return f"The unsaved state of step {job.manifest.step} is in {folder}: pass that as ckpt_path."
        return f"The unsaved state could not be written to local disk either ({'; '.join(problems)})."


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
