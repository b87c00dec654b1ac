"""Saving when the ModelCheckpoints ask for it: one snapshot for all of them, written behind the loop."""

import math
import os
import time
from typing import TYPE_CHECKING, Any

from structlit._version import __version__
from structlit.callbacks.checkpoint import Kept, ModelCheckpoint
from structlit.checkpoint import folder as folders
from structlit.checkpoint.manifest import MANIFEST, Manifest
from structlit.checkpoint.plain import Path, encode
from structlit.checkpoint.snapshot import Snapshots
from structlit.checkpoint.writer import Job, Writer
from structlit.errors import ConfigurationError, never_logged, warn
from structlit.run import publish, state
from structlit.run.folder import CHECKPOINTS, now
from structlit.run.gather import refuse_after_failure
from structlit.storage import Location, retrying
from structlit.task.loading import clean_name

if TYPE_CHECKING:
    from structlit.run.run import Run

STEP, EPOCH, END, EMERGENCY = "step", "epoch", "end", "emergency"
"""The moments at which saving is considered. An emergency is a signal or an exception."""


class Checkpoints:
    """All ranks hold the same lists and come to the same decisions, from synced values alone."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.policies = [callback for callback in run.callbacks if isinstance(callback, ModelCheckpoint)]
        self.writer = Writer(run.world, run.settings.timeout)
        self.next_time = math.inf
        """When rank 0 should ask for a checkpoint."""
        self.broken = False
        """Whether saving itself has failed, so that trying again after the exception would be in vain."""
        self._snapshots = Snapshots()
        self._periods = [p.every_n_train_steps for p in self.policies if p.every_n_train_steps]
        self._due_at: dict[ModelCheckpoint, float] = {}
        self._sequence = 0
        self._taken: set[Location] = set()
        self._retiring: list[tuple[Location, int]] = []

    @property
    def primary(self) -> ModelCheckpoint | None:
        """The one whose best is the run's best."""
        return next((p for p in self.policies if p.monitor), self.policies[0] if self.policies else None)

    def place(self, run_dir: Location) -> list[Location]:
        """Tell each policy its folder, and return those that lie outside the default one."""
        options = self._run.settings.storage_options
        for policy in self.policies:
            policy._folder = run_dir / CHECKPOINTS if policy.dirpath is None else Location.of(policy.dirpath, options)
        return list({p._folder: None for p in self.policies if p._folder and p._folder != run_dir / CHECKPOINTS})

    def begin(self, listing: folders.Listing, resumed: dict[str, Any] | None) -> None:
        """Take up what the resumed checkpoint kept, and finish any deletion that a kill cut short."""
        run = self._run
        assert run.folder is not None
        present = {folder: manifest for folder, manifest in listing.committed if manifest.run_id == run.folder.run_id}
        for key, policy in state.keyed(run.callbacks).items():
            if isinstance(policy, ModelCheckpoint):
                policy.load_state_dict((resumed or {}).get("callbacks", {}).get(key, {"monitor": None, "kept": []}))
                there = {(folder, manifest.sequence) for folder, manifest in present.items()}
                policy._kept = [kept for kept in policy._kept if (_folder(policy, kept), kept.sequence) in there]
                self._due_at[policy] = time.perf_counter() + policy._seconds
        self.next_time = min(self._due_at.values(), default=math.inf)
        # A damaged manifest hides its number, and the next checkpoint must not be taken for that one.
        self._sequence = max((m.sequence for _, m in listing.committed), default=0) + len(listing.damaged)
        retired, held = (resumed or {}).get("retired", []), self._held()
        stale = listing.unfinished + [f for f, m in present.items() if m.sequence in retired and f not in held]

        def tidy() -> set[Location]:
            assert run.folder is not None
            run_id, patience = run.folder.run_id, run.settings.timeout
            for folder in stale:
                retrying(lambda: folders.delete(folder, run_id), "delete", folder, patience)  # noqa: B023
            parents = {policy._folder for policy in self.policies if policy._folder}
            return {parent / name for parent in parents for name in retrying(parent.names, "list", parent, patience)}

        self._taken = run.world.from_rank_zero(tidy, "checkpoint folders")

    def rehearse(self) -> None:
        """Find state that cannot be stored now, and not at the end of the first epoch."""
        run = self._run
        if self.policies:
            pieces = {key: callback.state_dict() for key, callback in state.keyed(run.callbacks).items()}
            encode({"callbacks": pieces, "datamodule": run.datamodule and run.datamodule.state_dict()})
            if (unsaved := state.storable(run.module.hparams)[1]) and run.world.rank == 0:
                warn(
                    f"Checkpoints will not hold the hyperparameters {unsaved}, which only running code could load. "
                    f"Pass them to load_from_checkpoint, and silence this with save_hyperparameters(ignore={unsaved})."
                )

    def save_if_due(self, moment: str) -> None:
        """Every rank must call it at the same points."""
        run, step = self._run, self._run.progress.step
        if self.writer.error is not None:
            self.broken = True
            self.writer.check()
        timed = run.votes.checkpoint_wanted
        if moment == STEP and not timed and run.progress.validated_step != step:
            for period in self._periods:
                if step % period == 0:
                    break
            else:
                return
        if self.policies and step > 0:
            began = time.perf_counter()
            self.broken = True
            self._save(moment, timed)
            self.broken = False
            run.timings.checkpoints += time.perf_counter() - began
            # After saving, so that a typo costs no training.
            if moment != EMERGENCY and run.all_metrics_seen(at_end=moment == END):
                self._check_names()

    def _check_names(self) -> None:
        logged = self._run.board.values
        for policy in self.policies:
            if policy.monitor is not None and policy.monitor not in logged and not policy._guesses:
                raise never_logged("ModelCheckpoint", policy.monitor, logged)
            for _, key, _, _ in policy._fields:
                if key not in (None, "epoch", "step", *logged):
                    raise never_logged("ModelCheckpoint's filename", str(key), logged)

    def _save(self, moment: str, timed: bool) -> None:
        run = self._run
        run.votes.checkpoint_wanted = False
        # Also the finite check, which no checkpoint may come before.
        publish.sync_step(run)
        overdue = [time.perf_counter() >= self._due_at[policy] for policy in self.policies]
        overdue = run.world.broadcast(overdue, "checkpoint timer") if timed else [False] * len(overdue)
        wishes = {}
        for policy, is_overdue in zip(self.policies, overdue, strict=True):
            if is_overdue:
                self._due_at[policy] = time.perf_counter() + policy._seconds
            if wish := self._wish(policy, moment, is_overdue):
                wishes[policy] = wish
        self.next_time = min(self._due_at.values())
        if not wishes:
            return
        lasting = moment in (END, EMERGENCY) or any(
            kept in p._select([*p._kept, kept])[1] for p, kept in wishes.items()
        )
        if run.world.max([float(not self.writer.wait(through_outage=lasting))], "checkpoint turn")[0]:
            # Storage is in trouble, and this one would only have been the newest for a while. Ask again soon.
            self._due_at |= dict.fromkeys(wishes, time.perf_counter() + 5)
            self.next_time = min(self._due_at.values())
            return
        self._taken -= {folder for folder, _ in self._retiring}
        self._sequence += 1
        before = self._held()
        targets: dict[Location, bool] = {}
        # Whole checkpoints first, so that one that wants only the weights can share a whole one's folder.
        for policy in sorted(wishes, key=lambda policy: (policy.save_weights_only, policy.filename is None)):
            kept = wishes[policy]
            target = next((folder for folder in targets if folder.parent == policy._folder), None)
            if target is None:
                target = self._free_name(_folder(policy, kept))
                targets[target] = policy.save_weights_only and moment != EMERGENCY
            kept.name, kept.sequence = target.name, self._sequence
            policy._kept = policy._select([*policy._kept, kept])[0]
            self._due_at[policy] = time.perf_counter() + policy._seconds
        self.next_time = min(self._due_at.values())
        after = self._held()
        self._retiring = [(folder, sequence) for folder, sequence in before.items() if folder not in after]
        self._submit(targets, self._retiring)

    def _wish(self, policy: ModelCheckpoint, moment: str, overdue: bool) -> Kept | None:
        """The entry that the policy would keep for the present state, if it wants one."""
        run, progress, board = self._run, self._run.progress, self._run.board
        at = [progress.step, progress.epoch, progress.validated_step, progress.scheduled_epoch]
        if policy._kept and policy._kept[-1].moment == at:
            return None
        if policy.monitor is None:
            policy.monitor = next((name for name in policy._guesses if name in board.summaries), None)
        monitor = policy.monitor or ""
        score = board.values[monitor] if board.steps.get(monitor) == progress.step else None
        if any(kept.step == progress.step and kept.score == score for kept in policy._kept):
            score = None  # It has been ranked already, with the same weights.

        epochs, steps = policy._epochs, policy.every_n_train_steps
        epoch_is_due = not epochs or (run.last_epoch + 1) % epochs == 0
        periodic = bool(steps and progress.step % steps == 0) or (moment == EPOCH and bool(epochs) and epoch_is_due)
        kept = Kept("", 0, progress.step, run.last_epoch, at, score, dict(board.values) if score is not None else {})
        keep, lasting = policy._select([*policy._kept, kept])
        improved = score is not None and policy.monitor in board.summaries and epoch_is_due and kept in lasting
        if not (kept in keep and (periodic or overdue or improved or moment in (END, EMERGENCY))):
            return None
        kept.name = policy._name(board.values | {"epoch": run.last_epoch, "step": progress.step})
        return kept

    def _held(self) -> dict[Location, int]:
        return {_folder(policy, kept): kept.sequence for policy in self.policies for kept in policy._kept}

    def _free_name(self, wanted: Location) -> Location:
        folder, version = wanted, 0
        while folder in self._taken:
            version += 1
            folder = wanted.parent / f"{wanted.name}-v{version}"
        self._taken.add(folder)
        return folder

    def _submit(self, targets: dict[Location, bool], retiring: list[tuple[Location, int]]) -> None:
        run, world, strategy = self._run, self._run.world, self._run.strategy
        publish.write_row(run)
        checkpoint = state.collect(run, weights_only=all(targets.values()))
        checkpoint["retired"] = [sequence for _, sequence in retiring]
        if world.rank > 0 and not strategy._sharded:
            return

        def is_own(path: Path) -> bool:
            return strategy._owns_optimizer_state and path[:1] + path[2:3] == ("optimizer_states", "state")

        manifest = Manifest(
            run_id=run.folder.run_id if run.folder else "",
            sequence=self._sequence,
            step=run.progress.step,
            epoch=run.last_epoch,
            seed=run.seed,
            created=now(),
            structlit_version=__version__,
            world_size=world.size,
            strategy=strategy._layout(),
            metrics=dict(run.board.values),
            best=self._best(),
        )
        self.writer.submit(
            Job(
                files=self._snapshots.take(checkpoint, world.rank, is_own),
                manifest=manifest,
                targets=list(targets.items()),
                trained={clean_name(name) for name, p in run.module.named_parameters() if p.requires_grad},
                writers=world.size if strategy._sharded else 1,
                before_commit=run.logs.flush,
                retire=[folder for folder, _ in retiring],
            )
        )

    def _best(self) -> dict[str, Any] | None:
        if self.primary is None or (best := self.primary._best()) is None:
            return None
        return {"monitor": self.primary.monitor, "score": best.score, "sequence": best.sequence}

    def save_as(self, url: str | os.PathLike[str], weights_only: bool) -> None:
        """A checkpoint that the user asks for by name. It is committed on return, and never pruned."""
        run, world = self._run, self._run.world
        refuse_after_failure(run, "save_checkpoint")
        world.meet("save_checkpoint", run.settings.timeout or math.inf)
        weights_only = weights_only or run.stage != "fit"
        if run.window is not None and run.meters is run.train_meters and not weights_only:
            raise ConfigurationError(
                "save_checkpoint was called in the middle of a step, which no run could resume from. Call it from "
                "on_train_batch_end at the end of a window or from an epoch hook, or pass weights_only=True."
            )
        folder = Location.of(world.broadcast(os.fspath(url), "checkpoint name"), run.settings.storage_options)
        publish.sync_step(run)
        self.finish()

        def choose() -> Location:
            names = retrying(folder.names, "list", folder, run.settings.timeout)
            if (names and MANIFEST not in names and folders.UNFINISHED not in names) or os.path.isfile(folder.url):
                raise ConfigurationError(
                    f"{folder} exists and is no checkpoint. A checkpoint needs a folder to itself."
                )
            return folder

        self._sequence += 1
        self._submit({world.from_rank_zero(choose, "checkpoint name"): weights_only}, [])
        self.finish()

    def finish(self) -> None:
        """Wait until the last checkpoint is committed. Every rank must call it."""
        began = time.perf_counter()
        self.broken = True
        self.writer.wait()
        self.broken = False
        self._run.world.barrier("last checkpoint")
        self._run.timings.checkpoints += time.perf_counter() - began

    def release(self) -> None:
        self._snapshots.release()


def _folder(policy: ModelCheckpoint, kept: Kept) -> Location:
    assert policy._folder is not None
    return policy._folder / kept.name
