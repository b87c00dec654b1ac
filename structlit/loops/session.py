"""What every call does before and after its loop."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from structlit.devices import rng
from structlit.devices.switches import deterministic_kernels
from structlit.errors import warn
from structlit.loops.failure import finishing
from structlit.loops.loaders import batch_preparation
from structlit.loops.records import recording
from structlit.metrics.objects import safe_syncing
from structlit.run import folder, restart
from structlit.run.hooks import Hook, call
from structlit.run.lock import locked
from structlit.run.resume import Candidates, CkptPath
from structlit.run.run import Run
from structlit.storage import Location
from structlit.strategies.batchnorm import SyncedBatchNorm
from structlit.strategies.compiling import compiled
from structlit.task import TaskModule


@dataclass
class Start:
    """What a call found in storage."""

    candidates: Candidates
    survey: folder.Survey | None


@contextmanager
def session(run: Run, ckpt_path: CkptPath) -> Iterator[Start]:
    """Find the run folder and checkpoint, run `setup`, and place the module. Undo it all whatever happens."""
    run.strategy._bind(run.world, run.numerics)
    with ExitStack() as stack:
        start = _open_folder(run, ckpt_path, stack)
        _seed(run)
        stack.enter_context(_attached(run))
        _attach_parts(run, stack)
        stack.enter_context(recording(run, start.survey))
        if run.settings.deterministic:
            stack.enter_context(deterministic_kernels())
        stack.enter_context(
            finishing(run, lambda: (run.strategy.teardown, run.checkpoints.release, partial(_close, run)))
        )
        _prepare_data(run)
        stack.enter_context(finishing(run, lambda: _data_hooks(run, "teardown")))
        with run.world.long_task():
            # The same draws on every rank, after a resume and in a later test, so that a random split stays one split.
            with rng.forked(run.world.device, seed=rng.derive(run.seed, "setup")):
                call(_data_hooks(run, "setup"))
            run.module._configure_model_once()
            _attach_parts(run, stack)
            run.numerics.convert(run.module)
            run.strategy.setup(run.module, run.world.device)
        if run.world.rank > 0:
            rng.seed_everything(rng.derive(run.seed, "rank", run.world.rank))
        if run.world.size > 1:
            stack.enter_context(safe_syncing(run.module))
            if (batchnorm := SyncedBatchNorm(run.world, run.module, run.settings.sync_batchnorm)).layers:
                run.batchnorm = batchnorm
                stack.enter_context(batchnorm.applied())
        stack.enter_context(compiled(run.module, run.settings.compile, run.strategy._bucket_mb()))
        run.prepare_batch = batch_preparation(run)
        yield start


def _open_folder(run: Run, ckpt_path: CkptPath, stack: ExitStack) -> Start:
    settings, world = run.settings, run.world
    fitting = run.stage == "fit"
    location = None if settings.run_dir is None else Location.of(settings.run_dir, settings.storage_options)
    elsewhere = [] if location is None else run.checkpoints.place(location)

    def look() -> tuple[Start, int, folder.RunFolder | None]:
        # Before the survey, which a job that is just ending would outdate. A refused call makes no folder.
        if early := fitting and location is not None and os.path.isdir(location.url):
            stack.enter_context(locked(location))
        survey = None if location is None else folder.survey(location, elsewhere)
        start = Start(restart.find_candidates(run, ckpt_path, location, survey), survey)
        seed = torch.initial_seed() if settings.seed is None else settings.seed
        if start.candidates.options:
            stored = start.candidates.options[0][1].seed
            if fitting and settings.seed not in (None, stored):
                warn(f"seed={settings.seed}, but the checkpoint's run has seed {stored}, which it keeps.")
            seed = stored
        if location is None or survey is None:
            return start, seed, None
        if fitting:
            if not early:
                stack.enter_context(locked(location))
            return start, seed, folder.claim(location, survey.run_id, seed)
        return start, seed, folder.RunFolder(location, survey.run_id or "")

    start, run.seed, run.folder = world.from_rank_zero(look, "run folder")
    if fitting and run.folder is not None:
        for place in elsewhere:
            folder.check_shared(place, world, "dirpath")
        if world.size > 1:
            folder.check_shared(run.folder.location, world, "run_dir")
    return start


def _seed(run: Run) -> None:
    """Give all ranks one state, for the layers that `configure_model` builds. One process keeps its own."""
    if run.settings.seed is not None:
        rng.seed_everything(run.seed)
    elif run.world.size > 1:
        state = run.world.broadcast(rng.get_state(), "random state")
        torch.manual_seed(run.seed)
        rng.set_state(state)


def _prepare_data(run: Run) -> None:
    if run.world.local_rank == 0:
        with run.world.long_task(), rng.forked(run.world.device):
            for owner in (run.datamodule, run.module):
                if owner is not None:
                    owner.prepare_data()
    run.world.barrier("wait for prepare_data")


def _data_hooks(run: Run, name: str) -> Hook:
    first = () if run.datamodule is None else (getattr(run.datamodule, name),)
    return tuple(partial(hook, run.stage) for hook in first + getattr(run.hooks, name))


def _close(run: Run) -> None:
    for feed in ([run.feed] if hasattr(run, "feed") else []) + [feed for _, feed in run.val_feeds]:
        feed.close()


@contextmanager
def _attached(run: Run) -> Iterator[None]:
    module, datamodule = run.module, run.datamodule
    outer, module._trainer = module._trainer, run
    run.progress.step, run.progress.epoch = (0, 0) if run.stage == "fit" else module._counters
    if datamodule is not None:
        datamodule.trainer = run  # type: ignore[assignment]  # A test checks the attributes that TrainerView adds.
    try:
        yield
    finally:
        module._trainer, module._counters = outer, (run.progress.step, run.progress.epoch)
        if datamodule is not None:
            datamodule.trainer = outer


def _attach_parts(run: Run, stack: ExitStack) -> None:
    """A TaskModule inside the module reads the same step, epoch and trainer."""
    for part in run.module.modules():
        if isinstance(part, TaskModule) and part._trainer is not run:
            stack.callback(setattr, part, "_trainer", part._trainer)
            part._trainer = run
