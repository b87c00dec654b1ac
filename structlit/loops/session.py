"""What every call does before and after its loop."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from structlit import rng
from structlit.compiling import compiled, uses_cuda_graphs
from structlit.data.feed import FeedContext
from structlit.data.transfer import cast, to_device
from structlit.errors import warn
from structlit.loops.records import mention, recording
from structlit.loops.records import open_loggers as open_loggers
from structlit.metrics.objects import safe_syncing
from structlit.run import folder, restart
from structlit.run.hooks import Hook, call, defines
from structlit.run.resume import Candidates, CkptPath
from structlit.run.run import Run
from structlit.storage import Location

_LOADER_NAMES = {"train": "training", "val": "validation", "test": "test", "predict": "prediction"}


@dataclass
class Start:
    """What a call found in storage."""

    candidates: Candidates
    survey: folder.Survey | None


@contextmanager
def session(run: Run, ckpt_path: CkptPath) -> Iterator[Start]:
    """Find the run folder and checkpoint, run `setup`, and place the module. Undo it all whatever happens."""
    run.strategy._bind(run.world, run.precision)
    start = _open_folder(run, ckpt_path)
    _seed(run)
    with ExitStack() as stack:
        stack.enter_context(_attached(run))
        stack.enter_context(recording(run, start.survey))
        stack.enter_context(_determinism(run.settings.deterministic))
        stack.enter_context(
            finishing(run, lambda: (run.strategy.teardown, run.checkpoints.release, partial(_close, run)))
        )
        _prepare_data(run)
        stack.enter_context(finishing(run, lambda: _data_hooks(run, "teardown")))
        with run.world.long_task():
            # The same draws on every rank, after a resume and in a later test, so that a random split stays one split.
            with rng.forked(seed=rng.derive(run.seed, "setup")):
                call(_data_hooks(run, "setup"))
            run.module._configure_model_once()
            run.precision.convert(run.module)
            run.strategy.setup(run.module, run.world.device)
        if run.world.rank > 0:
            rng.seed_everything(rng.derive(run.seed, "rank", run.world.rank))
        if run.world.size > 1:
            stack.enter_context(safe_syncing(run.module))
        if run.batchnorm is not None:
            stack.enter_context(run.batchnorm.applied(run.module))
        stack.enter_context(compiled(run.module, run.settings.compile))
        run.prepare_batch = _batch_preparation(run)
        yield start


def _open_folder(run: Run, ckpt_path: CkptPath) -> Start:
    settings, world = run.settings, run.world
    fitting = run.stage == "fit"
    location = None if settings.run_dir is None else Location.of(settings.run_dir, settings.storage_options)
    elsewhere = [] if location is None else run.checkpoints.place(location)

    def look() -> tuple[Start, int, folder.RunFolder | None]:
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
        with run.world.long_task(), rng.forked():
            for owner in (run.datamodule, run.module):
                if owner is not None:
                    owner.prepare_data()
    run.world.barrier("wait for prepare_data")


def _data_hooks(run: Run, name: str) -> Hook:
    first = () if run.datamodule is None else (getattr(run.datamodule, name),)
    return tuple(partial(hook, run.stage) for hook in first + getattr(run.hooks, name))


def restore_datamodule(run: Run, checkpoint: dict[str, Any]) -> None:
    """Before its loaders are asked for, since its state may hold the split or the shards that they read."""
    if run.datamodule is not None and checkpoint.get("datamodule"):
        run.datamodule.load_state_dict(checkpoint["datamodule"])


def loader_of(run: Run, given: Any, kind: str) -> Any:
    """The "train", "val", "test" or "predict" loader: as given, or else the data module's or the module's."""
    owners = [owner for owner in (run.datamodule, run.module) if owner is not None]
    owner = next((owner for owner in owners if defines(owner, f"{kind}_dataloader")), None)
    if given is None and owner is not None:
        with run.world.long_task(), rng.forked(seed=rng.derive(run.seed, "loader")):
            given = getattr(owner, f"{kind}_dataloader")()
    run.display.loaders[kind] = given
    return given


def feed_context(run: Run, kind: str) -> FeedContext:
    training = kind == "train"
    batch_hooks = bool(run.hooks.on_train_batch_start or run.hooks.on_train_batch_end)
    stand_ins = run.strategy.lockstep or (
        training and (batch_hooks or run.batchnorm is not None or not run.module.automatic_optimization)
    )
    return FeedContext(
        world=run.world,
        seed=run.seed,
        name=f"{_LOADER_NAMES[kind]} loader",
        training=training,
        limit=getattr(run.settings, f"limit_{kind}_batches"),
        lockstep=training or run.strategy.lockstep,
        stand_ins=stand_ins and run.world.size > 1,
    )


def _batch_preparation(run: Run) -> Callable[[Any, int], Any] | None:
    def hook(name: str) -> Any:
        owners = (owner for owner in (run.datamodule, run.module) if owner is not None and defines(owner, name))
        return next((getattr(owner, name) for owner in owners), None)

    device, dtype = run.world.device, run.precision.dtype
    before, transfer, after = map(
        hook, ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    )
    if device.type == "cpu" and not (dtype or before or transfer or after):
        return None

    graphs = uses_cuda_graphs(run.settings.compile, device)

    def prepare(batch: Any, loader_index: int) -> Any:
        if graphs:
            # Or, in evaluation, each compiled call of a step would overwrite the outputs of the one before.
            torch.compiler.cudagraph_mark_step_begin()
        if before:
            batch = before(batch, loader_index)
        if transfer:
            batch = transfer(batch, device, loader_index)
        elif device.type != "cpu":
            batch = to_device(batch, device)
        if dtype:
            batch = cast(batch, dtype)
        return after(batch, loader_index) if after else batch

    return prepare


def _close(run: Run) -> None:
    for feed in ([run.feed] if hasattr(run, "feed") else []) + [feed for _, feed in run.val_feeds]:
        feed.close()


@contextmanager
def finishing(run: Run, ending: Callable[[], Hook]) -> Iterator[None]:
    """Run the `ending` hooks after the block. If it has raised, their own errors become warnings beside that one."""
    try:
        yield
    except BaseException as error:
        fail(run, error)
        guarded(ending())
        raise
    hooks = ending()
    for index, hook in enumerate(hooks):
        try:
            hook()
        except BaseException as error:
            fail(run, error)
            guarded(hooks[index + 1 :])
            raise


def fail(run: Run, error: BaseException) -> None:
    """Announce the call's first exception: to the other ranks, and then to the callbacks."""
    if run.failure is None:
        run.failure = error
        run.world.on_fault(error)
        guarded(run.hooks.of(run.callbacks, "on_exception"), error)


def guarded(hook: Hook, *args: Any) -> None:
    for function in hook:
        try:
            function(*args)
        except Exception as error:
            name = getattr(getattr(function, "func", function), "__qualname__", "A hook")
            mention(name, error)


@contextmanager
def _attached(run: Run) -> Iterator[None]:
    module, datamodule = run.module, run.datamodule
    outer, module._run = module._run, run
    run.progress.step, run.progress.epoch = (0, 0) if run.stage == "fit" else module._counters
    if datamodule is not None:
        datamodule.trainer = run  # type: ignore[assignment]  # A test checks the attributes that TrainerView adds.
    try:
        yield
    finally:
        module._run, module._counters = outer, (run.progress.step, run.progress.epoch)
        if datamodule is not None:
            datamodule.trainer = outer


@contextmanager
def _determinism(wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    strict, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(strict, warn_only=warns)
        torch.backends.cudnn.benchmark = benchmark
