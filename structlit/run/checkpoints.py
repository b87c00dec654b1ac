"""When the ModelCheckpoints save and what they keep: one snapshot serves all of them."""

import math
import time
from typing import TYPE_CHECKING, Any

from structlit.callbacks.checkpoint import Kept, ModelCheckpoint
from structlit.checkpoint import folder as folders
from structlit.checkpoint.plain import encode
from structlit.errors import never_logged, warn
from structlit.run import publish, state
from structlit.run.folder import folder_of
from structlit.run.saver import Saver
from structlit.run.shelves import Shelves, tidy
from structlit.storage import Location
from structlit.utils.weights import weights_of

if TYPE_CHECKING:
    from structlit.run.run import Run

STEP, EPOCH, END, EMERGENCY = "step", "epoch", "end", "emergency"
"""The moments at which saving is considered. An emergency is a signal or an exception."""


class Checkpoints:
    """All ranks hold the same lists and come to the same decisions, from synced values alone."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.policies = [callback for callback in run.callbacks if isinstance(callback, ModelCheckpoint)]
        self.writer = Saver(run, on_loss=self._forget)
        self.next_time = math.inf
        """When rank 0 should ask for a checkpoint."""
        self.broken = False
        """Whether the exception came from here, so that saving after it would be in vain, or has been done."""
        self._periods = [p.every_n_train_steps for p in self.policies if p.every_n_train_steps]
        self._due_at: dict[ModelCheckpoint, float] = {}
        self._shelves = Shelves()
        self._retiring: list[Location] = []

    @property
    def newest(self) -> str | None:
        """The path of the newest checkpoint that any policy keeps."""
        policy = max((p for p in self.policies if p._kept), key=lambda p: p._kept[-1].sequence, default=None)
        return policy.last_model_path if policy else None

    def place(self, run_dir: Location) -> list[Location]:
        """Tell each policy its folder, and return those that lie outside the default one."""
        places = [folder_of(policy, run_dir, self._run.settings) for policy in (None, *self.policies)]
        # Rank 0's, because a relative path means another folder on a rank with another working folder.
        own, *places = self._run.world.broadcast(places, "checkpoint folders")
        for policy, place in zip(self.policies, places, strict=True):
            policy._folder = place
        self._shelves.dirpaths = list({p._folder: None for p in self.policies if p._folder and p._folder != own})
        return self._shelves.dirpaths

    def begin(self, listing: folders.Listing, resumed: dict[str, Any] | None) -> None:
        """Take up what the resumed checkpoint kept, and finish any deletion that a kill cut short."""
        run = self._run
        assert run.folder is not None
        run_id = run.folder.run_id
        there = {(folder, manifest.sequence) for folder, manifest in listing.committed if manifest.run_id == run_id}
        unclaimed = self._take_up((resumed or {}).get("callbacks", {}))
        for policy in self.policies:
            policy._reconcile(lambda kept: (_folder(policy, kept), kept.sequence) in there)  # noqa: B023
            self._due_at[policy] = time.perf_counter() + policy._seconds
        for stored in unclaimed if self.policies else ():
            self._pin(stored, there)
        self.next_time = min(self._due_at.values(), default=math.inf)
        # A damaged manifest hides its number, and the next checkpoint must not be taken for that one.
        self.writer.sequence = max((m.sequence for _, m in listing.committed), default=0) + len(listing.damaged)
        retired = {_folder(policy, kept) for policy in self.policies for kept in policy._retired}
        retired -= self._held() | self._pinned()
        stale = [*listing.unfinished, *listing.empty, *retired]
        if run.world.rank == 0:
            newest = {_folder(policy, policy._kept[-1]) for policy in self.policies if policy._kept}
            with run.world.long_task():
                tidy(run_id, stale, newest, run.settings.timeout)
        parents = {policy._folder for policy in self.policies if policy._folder}
        self._shelves.open(run.world, run_id, parents, stale, run.settings.timeout)

    def _take_up(self, callbacks: dict[str, Any]) -> list[dict[str, Any]]:
        """Give each policy the stored state with its monitor and mode, under whatever key. Returns the others."""
        mine = {key: c for key, c in state.keyed(self._run.callbacks).items() if isinstance(c, ModelCheckpoint)}
        left = {key: s for key, s in callbacks.items() if key in mine or key.startswith("ModelCheckpoint")}
        unmatched = {}
        for key, policy in mine.items():
            fits = [(s.get("monitor") is None, k != key, k) for k, s in left.items() if policy._ranks_like(s)]
            if fits:
                policy.load_state_dict(left.pop(min(fits)[2]))
            else:
                unmatched[key] = policy
        for key, policy in unmatched.items():
            policy.load_state_dict(left.get(key, {}))
        return list(left.values())

    def _pin(self, stored: dict[str, Any], there: set[tuple[Location, int]]) -> None:
        """Keep for good what a monitor that is gone has scored, also where a present policy shares the folder."""
        scored = {(each["name"], each["sequence"]) for each in stored.get("kept", ()) if each["score"] is not None}
        for policy in self.policies:
            for kept in policy._kept + policy._retired:
                kept.pinned |= (kept.name, kept.sequence) in scored
        paths = sorted(str(folder) for folder, sequence in there if (folder.name, sequence) in scored)
        if paths and self._run.world.rank == 0:
            monitor, mode = stored["monitor"], stored["mode"]
            warn(
                f"The run ranked its checkpoints by {monitor}, but no ModelCheckpoint now has monitor={monitor!r} "
                f"and mode={mode!r}. Those with a score no longer count as the best, and will never be pruned: "
                f"{', '.join(paths)}."
            )

    def _pinned(self) -> set[Location]:
        return {_folder(p, kept) for p in self.policies for kept in p._kept + p._retired if kept.pinned}

    def rehearse(self) -> None:
        """Find state that cannot be stored now, and not at the end of the first epoch."""
        run = self._run
        if self.policies:
            pieces = {key: callback.state_dict() for key, callback in state.keyed(run.callbacks).items()}
            data = None if run.datamodule is None else run.datamodule.state_dict()
            encode({"callbacks": pieces, "datamodule": data, "state_dict": weights_of(run.module)})
            if (unsaved := state.storable(run.module.hparams)[1]) and run.world.rank == 0:
                warn(
                    f"Checkpoints will not hold the hyperparameters {unsaved}, which only running code could load. "
                    f"Pass them to load_from_checkpoint, and silence this with save_hyperparameters(ignore={unsaved})."
                )

    def save_if_due(self, moment: str) -> None:
        """Every rank must call it at the same points."""
        run, step = self._run, self._run.progress.step
        timed = run.votes.checkpoint_wanted
        if self.writer.failed:
            # Through the next vote, so that all ranks stop at one step, and that step's state can be rescued.
            self.next_time, timed = -math.inf, timed or run.world.size == 1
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
                self.broken = self._is_saved()
                self._check_names()
                self.broken = False

    def _check_names(self) -> None:
        logged = self._run.board.values
        for policy in self.policies:
            if policy.monitor not in (None, "epoch", "step", *logged) and not policy._guesses:
                raise never_logged("ModelCheckpoint", str(policy.monitor), logged)
            for _, key, _, _ in policy._fields:
                if key not in (None, "epoch", "step", *logged):
                    raise never_logged("ModelCheckpoint's filename", str(key), logged)

    def _save(self, moment: str, timed: bool) -> None:
        run = self._run
        run.votes.checkpoint_wanted = False
        # Also the finite check, which no checkpoint may come before.
        publish.sync_step(run)
        failed, overdue = False, [False] * len(self.policies)
        if timed:
            overdue = [time.perf_counter() >= self._due_at[policy] for policy in self.policies]
            failed, overdue = run.world.broadcast((self.writer.failed, overdue), "checkpoint timer")
        wishes = {}
        for policy, is_overdue in zip(self.policies, overdue, strict=True):
            if is_overdue:
                self._due_at[policy] = time.perf_counter() + policy._seconds
            if wish := self._wish(policy, moment, is_overdue):
                wishes[policy] = wish
        if moment == EMERGENCY and not wishes and not self._is_saved():
            # Even with save_last=False, or the stop would lose all since the best one.
            wishes[self.policies[0]] = self._entry(self.policies[0], None)
        self.next_time = min(self._due_at.values())
        if not wishes and not failed:
            return
        lasting = any(kept in policy._select([*policy._kept, kept])[1] for policy, kept in wishes.items())
        ready = self.writer.settle(through_outage=lasting or failed or moment in (END, EMERGENCY))
        # If storage is in trouble, this one would only have been the newest for a while. Ask again soon.
        self._due_at |= {policy: time.perf_counter() + (policy._seconds if ready else 5) for policy in wishes}
        self.next_time = min(self._due_at.values())
        if ready:
            self._keep(wishes, whole=moment == EMERGENCY)

    def _keep(self, wishes: dict[ModelCheckpoint, Kept], whole: bool) -> None:
        self._shelves.give_back(self._retiring)
        self.writer.sequence += 1
        before = self._held() - self._pinned()
        targets: dict[Location, bool] = {}
        for policy in self.policies:
            policy._retired = []
        # Whole checkpoints first, so that one that wants only the weights can share a whole one's folder.
        for policy in sorted(wishes, key=lambda policy: (policy.save_weights_only, policy.filename is None)):
            kept = wishes[policy]
            target = next((folder for folder in targets if folder.parent == policy._folder), None)
            if target is None:
                target = self._shelves.take(_folder(policy, kept))
                targets[target] = policy.save_weights_only and not whole
            kept.name, kept.sequence, kept.weights_only = target.name, self.writer.sequence, targets[target]
            policy._add(kept)
        self._retiring = sorted(before - self._held(), key=str)
        self.writer.submit(list(targets.items()), self._retiring, resumable=True)

    def _forget(self, lost: list[Location]) -> None:
        """These were never committed, so no path may name them."""
        for policy in self.policies:
            policy._reconcile(lambda kept: _folder(policy, kept) not in lost)  # noqa: B023

    def _now(self) -> list[int]:
        progress = self._run.progress
        return [progress.step, progress.epoch, progress.validated_step, progress.scheduled_epoch]

    def _is_saved(self) -> bool:
        return any(k.moment == self._now() and not k.weights_only for p in self.policies for k in p._kept[-1:])

    def _entry(self, policy: ModelCheckpoint, score: float | None) -> Kept:
        values, step, epoch = self._run.board.values, self._run.progress.step, self._run.last_epoch
        name = policy._name(values | {"epoch": epoch, "step": step})
        return Kept(name, 0, step, epoch, self._now(), score, {} if score is None else dict(values))

    def _wish(self, policy: ModelCheckpoint, moment: str, overdue: bool) -> Kept | None:
        """The entry that the policy would keep for the present state, if it wants one."""
        run, progress, board = self._run, self._run.progress, self._run.board
        if policy.monitor is None:
            policy.monitor = next((name for name in policy._guesses if name in board.summaries), None)
        monitor = policy.monitor or ""
        score = board.values[monitor] if board.steps.get(monitor) == progress.step else None
        score = {"step": float(progress.step), "epoch": float(run.last_epoch)}.get(monitor, score)
        # By repr, which is equal for two NaNs.
        if any(kept.step == progress.step and repr(kept.score) == repr(score) for kept in policy._kept):
            score = None  # It has been ranked already, with the same weights.
        if score is None and policy._kept and policy._kept[-1].moment == self._now():
            return None

        epochs, steps = policy._epochs, policy.every_n_train_steps
        epoch_is_due = not epochs or (run.last_epoch + 1) % epochs == 0
        periodic = bool(steps and progress.step % steps == 0) or (moment == EPOCH and bool(epochs) and epoch_is_due)
        kept = self._entry(policy, score)
        keep, lasting = policy._select([*policy._kept, kept])
        improved = score is not None and policy.monitor in board.summaries and epoch_is_due and kept in lasting
        return kept if kept in keep and (periodic or overdue or improved or moment in (END, EMERGENCY)) else None

    def _held(self) -> set[Location]:
        return {_folder(policy, kept) for policy in self.policies for kept in policy._kept}

    def finish(self, weights_only: bool = False) -> None:
        """Wait until the last checkpoint is committed. Every rank must call it."""
        began = time.perf_counter()
        self.broken = True
        self.writer.settle(weights_only=weights_only)
        self.broken = False
        self._run.timings.checkpoints += time.perf_counter() - began

    def release(self) -> None:
        self.writer.release()
        self._shelves.close()


def _folder(policy: ModelCheckpoint, kept: Kept) -> Location:
    assert policy._folder is not None
    return policy._folder / kept.name
