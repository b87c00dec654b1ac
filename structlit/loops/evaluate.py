"""Validation and test: every sample once, with training left exactly as it was found."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from structlit.checkpoint.average import use_average
from structlit.checkpoint.plain import OWN
from structlit.data.feed import Feed
from structlit.data.open import open_evaluation_feeds
from structlit.devices import rng
from structlit.errors import ConfigurationError
from structlit.loops import idle
from structlit.loops.failure import finishing
from structlit.loops.loaders import feed_context, loader_of
from structlit.loops.modes import Change, ema_of, evaluating
from structlit.loops.output import read_weight
from structlit.loops.records import open_loggers
from structlit.loops.session import session
from structlit.metrics.meters import Meters
from structlit.metrics.objects import forget_results
from structlit.run import publish, resume, state
from structlit.run.hooks import Hooks, call, taking
from structlit.run.recovery import BROKEN
from structlit.run.resume import CkptPath
from structlit.run.run import Run
from structlit.run.spelling import require_step

Feeds = list[tuple[str, Feed]]
ABSENT = object()
"""The output of a round in which this rank has no batch."""


@dataclass
class Evaluation:
    kind: str
    """The word in its step's and hooks' names: "validation", "test" or "predict"."""
    feeds: Feeds
    hooks: Hooks
    prefix: str = ""
    most: int | None = None
    """At most so many rounds from each loader."""
    interruptible: bool = False
    """Whether a stop signal ends it early, for a resumed run to repeat."""
    context: Change | None = None
    consume: Callable[[int, Iterator[Any]], None] | None = None
    """Takes a loader's index and exhausts this rank's outputs, which are computed as they are asked for."""
    note_done: Callable[[], None] | None = None
    """Records that `fit` has had it, before the hooks that might save a checkpoint."""

    def hook(self, name: str) -> Any:
        return getattr(self.hooks, f"on_{self.kind}_{name}")


def evaluate_alone(run: Run, given: Any, ckpt_path: CkptPath, verbose: bool = True) -> dict[str, float]:
    """`Engine.validate` and `Engine.test`."""
    kind = "validation" if run.stage == "validate" else "test"
    with evaluation_session(run, given, ckpt_path, "val" if kind == "validation" else "test"):
        metrics = evaluate(run, Evaluation(kind, run.val_feeds, run.hooks)) or {}
        if verbose:
            run.display.results(metrics)
    return metrics


@contextmanager
def evaluation_session(
    run: Run, given: Any, ckpt_path: CkptPath, kind: str, adapt: Callable[[Any], Any] = lambda loaders: loaders
) -> Iterator[None]:
    """A call that builds no optimizer. Its feeds are in `run.val_feeds`."""
    with rng.forked(run.world.device), session(run, ckpt_path) as start:
        _load(run, start.candidates)
        loaders = loader_of(run, given, kind)
        if loaders is None:
            raise ConfigurationError(f"{run.stage} has no data. Pass a loader, or define {kind}_dataloader.")
        context = feed_context(run, kind)
        run.val_feeds = [] if context.limit == 0 else open_evaluation_feeds(adapt(loaders), context)
        open_loggers(run, None)
        with rng.forked(run.world.device, run.draws and rng.derive(run.draws, "rank", run.world.rank)):
            yield


def _load(run: Run, candidates: resume.Candidates) -> None:
    if (checkpoint := resume.load(run, candidates)) is None:
        return
    saved = checkpoint.state()
    raw = use_average(saved)
    # After `fit`, a stopper goes on saying how that ended, whichever checkpoint is looked at.
    for key, callback in state.keyed(run.callbacks).items():
        if callback._monitors:
            saved["callbacks"].pop(key, None)
    state.restore_weights(run, saved, checkpoint.folder)
    # Only its own: evaluation may well be given another data module than training had.
    if saved[OWN].get("datamodule_class") == type(run.datamodule).__qualname__:
        state.restore_datamodule(run, saved)
    run.display.note(f"Loaded {checkpoint.folder}, from step {run.progress.step}.")
    if ema := ema_of(run):
        ema._raw = raw


def evaluate(run: Run, evaluation: Evaluation) -> dict[str, float] | None:
    """Returns the synced metrics, or None if a signal cut it short. Every rank must call it."""
    meters = Meters(training=False)
    with evaluating(run, meters, evaluation.context):
        with finishing(run, lambda: evaluation.hook("end")):
            call(evaluation.hook("start"))
            call(evaluation.hook("epoch_start"))
            meters.commit_hooks(0)
            if not _run_loaders(run, evaluation, meters):
                return None
            metrics = _conclude(run, evaluation, meters)
            _tell_monitors(run, complete=False)
        if evaluation.hook("end"):
            metrics |= publish.sync_summary(run, meters, evaluation.prefix)
            for metric in meters.clear():
                metric.reset()
            publish.write_row(run)
        _tell_monitors(run, complete=True)
    return metrics


def _run_loaders(run: Run, evaluation: Evaluation, meters: Meters) -> bool:
    """Returns False if a signal came."""
    for index, (suffix, feed) in enumerate(evaluation.feeds):
        meters.suffix, meters.overall = suffix, feed.dataset_name is not None
        outputs = run_steps(run, evaluation, feed, index)
        if evaluation.consume is None:
            deque(outputs, maxlen=0)
        else:
            evaluation.consume(index, outputs)
        if len(evaluation.feeds) > 1:
            meters.seal()
    meters.suffix, run.dataset_name = "", None
    if evaluation.interruptible:
        run.votes.hold()
    return not (evaluation.interruptible and run.votes.signal)


def _conclude(run: Run, evaluation: Evaluation, meters: Meters) -> dict[str, float]:
    metrics = publish.sync_summary(run, meters, evaluation.prefix)
    run.recovery.state = BROKEN
    if run.stage == "fit" and not run.sanity_checking:
        if evaluation.note_done is None:
            run.progress.validated_step = run.progress.step
        else:
            evaluation.note_done()
    logged = meters.clear()
    if hook := evaluation.hook("epoch_end"):
        forget_results(run.module)
        call(hook)
        metrics |= publish.sync_summary(run, meters, evaluation.prefix)
    for metric in logged + meters.clear():
        metric.reset()
    publish.write_row(run)
    return metrics


def _tell_monitors(run: Run, complete: bool) -> None:
    if run.stage == "fit" and not run.sanity_checking:
        call(run.hooks.of(run.callbacks, "_after_evaluation"), complete)


def run_steps(run: Run, evaluation: Evaluation, feed: Feed, loader_index: int) -> Iterator[Any]:
    """Run the step on this rank's batches of one loader, yielding each round's output."""
    meters, pulse, signals = run.meters, run.world.pulse, run.votes.signals
    extra = len(evaluation.feeds) > 1
    step = taking(require_step(run.module, f"{evaluation.kind}_step", f"which {run.stage} needs"), 3, 2 + extra)
    before = [taking(hook, 3, 2 + extra) for hook in evaluation.hook("batch_start")]
    after = [taking(hook, 4, 3 + extra) for hook in evaluation.hook("batch_end")]
    may_leave = evaluation.interruptible and not run.strategy.lockstep
    feed.reset()
    feed.start(0)
    while feed.index != evaluation.most and (window := feed.take(1)) is not None:
        run.window, index = window, window.index
        run.dataset_name = feed.dataset_name
        if not window.present[0]:
            _join_in(run, feed, step, index, loader_index)
            yield ABSENT
            continue
        batch, samples = window.fetch()
        if run.prepare_batch is not None:
            batch = run.prepare_batch(batch, loader_index)
        for hook in before:
            hook(batch, index, loader_index)
        with run.numerics.context():
            output = run.strategy._run_step(step, batch, index, loader_index)
        for hook in after:
            hook(output, batch, index, loader_index)
        meters.commit(
            samples if output is None or evaluation.kind == "predict" else read_weight(output, samples), index
        )
        meters.samples += samples
        pulse.beats += 1
        run.display.batch(evaluation.kind, index + 1, feed.length)
        yield output
        if may_leave and signals.received:
            break
    run.window = None
    feed.reset()


def _join_in(run: Run, feed: Feed, step: Callable[..., Any], index: int, loader_index: int) -> None:
    if run.strategy.lockstep:
        with idle.standing_in(run), run.numerics.context():
            run.strategy._run_step(step, idle.stand_in(run, feed, loader_index), index, loader_index)
