"""From `ckpt_path` to a loaded checkpoint that all ranks agree on."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from structlit.checkpoint.lightning import LIGHTNING, is_lightning, stand_in_manifest
from structlit.checkpoint.manifest import MANIFEST, Manifest
from structlit.checkpoint.plain import Path
from structlit.checkpoint.read import Checkpoint, open_manifest, read_checkpoint
from structlit.checkpoint.shards import Template
from structlit.distributed.dtensor import is_distributed
from structlit.errors import CheckpointError, ConfigurationError, DamagedCheckpointError, warn
from structlit.run.adopt import adopt
from structlit.run.folder import Survey
from structlit.settings import locate
from structlit.storage import Location
from structlit.utils.weights import clean_name

if TYPE_CHECKING:
    from structlit.run.run import Run

CkptPath = str | os.PathLike[str] | None


@dataclass
class Candidates:
    """The checkpoints to try, in order. None means a fresh start."""

    options: list[tuple[Location, Manifest]] = field(default_factory=list)
    may_fall_back: bool = False


def find_candidates(run: "Run", ckpt_path: CkptPath, location: Location | None, survey: Survey | None) -> Candidates:
    """Runs on rank 0, and reads manifests only."""
    fitting = run.stage == "fit"
    if ckpt_path not in (None, "auto", "last", "best"):
        if not isinstance(ckpt_path, str | os.PathLike) or ckpt_path == "":
            raise ConfigurationError(f'ckpt_path={ckpt_path!r}, but it must be "auto", "last", "best" or a URL.')
        folder = locate(ckpt_path, run.settings)
        folder = folder.parent if folder.name == MANIFEST else folder
        if is_lightning(folder):
            found = Candidates([(folder, stand_in_manifest(run.settings.seed))])
        else:
            found = Candidates([(folder, open_manifest(folder))])
    elif ckpt_path is None:
        found = Candidates()
    elif survey is None:
        raise ConfigurationError(f'ckpt_path="{ckpt_path}" looks in run_dir, but the Engine has none. Set run_dir.')
    else:
        found = _in_run_folder(str(ckpt_path), location, survey, fitting)
    if not fitting:
        return found
    resumed_id = found.options[0][1].run_id if found.options else ""
    if survey and survey.holds_a_run and ckpt_path not in ("auto", "last", "best") and resumed_id != survey.run_id:
        raise ConfigurationError(
            f'run_dir {location} holds another run. Resume that one with ckpt_path="auto", or use a new run_dir.'
        )
    if found.options and found.options[0][1].weights_only:
        raise CheckpointError(
            f"{found.options[0][0]} holds weights only, so training cannot go on from it exactly. Start a new run "
            "from it with module.load_weights(url), and keep a ModelCheckpoint without save_weights_only."
        )
    return found


def _in_run_folder(choice: str, location: Location | None, survey: Survey, fitting: bool) -> Candidates:
    listing = survey.checkpoints
    for folder in listing.unfinished:
        warn(f"{folder} was never finished: it has no whole {MANIFEST}. It is not used.")
    if not listing.committed:
        if listing.damaged:
            raise all_damaged(location, [why for _, why in listing.damaged])
        if survey.lost_from is not None:
            raise CheckpointError(
                f'ckpt_path="{choice}", but {location} holds no checkpoint, although its run has saved to '
                f"{survey.lost_from}. Make that folder available and give the same dirpath, or pass a checkpoint's "
                "URL. To start afresh, use a new run_dir."
            )
        if choice == "auto" and fitting:
            return Candidates()
        raise CheckpointError(
            f'ckpt_path="{choice}", but {location} holds no checkpoint. Check run_dir and dirpath'
            + (', or use "auto" to start afresh when there is none.' if fitting else ".")
        )
    for _, why in listing.damaged:
        warn(f"{why} That checkpoint is not used.")
    best = listing.committed[0][1].best
    if choice == "best" and best is not None:
        options = [entry for entry in listing.committed if entry[1].sequence == best["sequence"]]
        if not options:
            raise CheckpointError(
                f"The checkpoint with the best {best['monitor']} is missing from {location}, or damaged. If it is in "
                'a dirpath, give this Engine the same ModelCheckpoint. Otherwise use "last" or a URL.'
            )
        return Candidates(sorted(options, key=lambda entry: entry[1].weights_only)[:1])
    if choice == "best":
        warn('ckpt_path="best" takes the newest checkpoint, as none has a score. Use ModelCheckpoint(monitor=...).')
    whole = [entry for entry in listing.committed if not (fitting and entry[1].weights_only)]
    return Candidates(whole or listing.committed, may_fall_back=True)


def all_damaged(location: object, reasons: list[str]) -> CheckpointError:
    return CheckpointError(
        f"Every checkpoint in {location} is damaged, so the run cannot go on. {' '.join(reasons)} "
        "Restore one from a backup, or use a new run_dir to start afresh."
    )


def load(run: "Run", candidates: Candidates) -> Checkpoint | None:
    """The first candidate that is whole for every rank. Every rank must call it."""
    world, reasons = run.world, []
    for folder, manifest in candidates.options:
        same_layout = (manifest.world_size, manifest.strategy) == (world.size, run.strategy._layout())
        checkpoint, damage = None, None
        try:
            with world.long_task():
                checkpoint = read_checkpoint(
                    folder,
                    weights_only=run.stage != "fit",
                    patience=run.settings.timeout,
                    template=_template(run),
                    only_rank=run.strategy._own_shard() if same_layout else None,
                )
        except DamagedCheckpointError as error:
            damage = str(error)
        damage = next(filter(None, world.all_gather(damage, "checkpoint check")), None)
        if damage is None:
            assert checkpoint is not None
            return adopt(run, checkpoint, _template(run)) if manifest.strategy == LIGHTNING else checkpoint
        if not candidates.may_fall_back:
            raise DamagedCheckpointError(f'{damage} Use another checkpoint, or "auto" for the newest good one.')
        reasons.append(damage)
        if world.rank == 0 and len(reasons) < len(candidates.options):
            warn(f"{damage} Going on from the checkpoint before it.")
    if reasons:
        raise all_damaged(candidates.options[0][0].parent, reasons)
    return None


def _template(run: "Run") -> Template | None:
    """Anything stored under a sharded parameter's name, in its shape, is split as that parameter is."""
    named = run.module.named_parameters(remove_duplicate=False)
    sharded = {clean_name(name): parameter for name, parameter in named if is_distributed(parameter)}

    def template(path: Path, shape: tuple[int, ...]) -> Any:
        return next((sharded[key] for key in path if key in sharded and sharded[key].shape == shape), None)

    return template if sharded else None
