"""Validation and test: every sample once, with training left exactly as it was found."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from structlit import rng
from structlit.data.feed import Feed
from structlit.data.open import open_evaluation_feeds
from structlit.errors import ConfigurationError
from structlit.loops import idle
from structlit.loops.output import read_weight
from structlit.loops.session import feed_context, finishing, loader_of, open_loggers, session
from structlit.metrics.meters import Meters
from structlit.run import publish, resume, state
from structlit.run.hooks import Hooks, call, require_step, taking
from structlit.run.recovery import BROKEN
from structlit.run.resume import CkptPath
from structlit.run.run import Run

Feeds = list[tuple[str, Feed]]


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

    def hook(self, name: str) -> Any:
        return getattr(self.hooks, f"on_{self.kind}_{name}")


def evaluate_alone(run: Run, given: Any, ckpt_path: CkptPath) -> dict[str, float]:
    """`Engine.validate` and `Engine.test`."""
    kind = "validation" if run.stage == "validate" else "test"
    with evaluation_session(run, given, ckpt_path, "val" if kind == "validation" else "test"):
        metrics = evaluate(run, Evaluation(kind, run.val_feeds, run.hooks)) or {}
        run.display.results(metrics)
    return metrics


@contextmanager
def evaluation_session(run: Run, given: Any, ckpt_path: CkptPath, kind: str) -> Iterator[None]:
    """A call that builds no optimizer. Its feeds are in `run.val_feeds`."""
    with rng.forked(run.world.device), session(run, ckpt_path) as start:
        loaders = loader_of(run, given, kind)
        if loaders is None:
            raise ConfigurationError(f"{run.stage} has no data. Pass a loader, or define {kind}_dataloader.")
        context = feed_context(run, kind)
        run.val_feeds = [] if context.limit == 0 else open_evaluation_feeds(loaders, context)
        if checkpoint := resume.load(run, start.candidates):
            state.restore_weights(run, checkpoint.state(), checkpoint.folder)
        open_loggers(run, None)
        yield


def evaluate(run: Run, evaluation: Evaluation) -> dict[str, float] | None:
    """Returns the synced metrics, or None if a signal cut it short. Every rank must call it."""
    meters = Meters(training=False)
    with evaluating(run, meters), finishing(run, lambda: evaluation.hook("end")):
        call(evaluation.hook("start"))
        call(evaluation.hook("epoch_start"))
        meters.commit_hooks(0)
        for index, (suffix, feed) in enumerate(evaluation.feeds):
            meters.suffix, meters.overall = suffix, feed.dataset_name is not None
            for _ in run_steps(run, evaluation, feed, index):
                pass
            if len(evaluation.feeds) > 1:
                meters.seal()
        meters.suffix = ""
        if evaluation.interruptible:
            run.votes.hold()
            if run.votes.signal:
                return None
        return _conclude(run, evaluation, meters)


def _conclude(run: Run, evaluation: Evaluation, meters: Meters) -> dict[str, float]:
    metrics = publish.sync_summary(run, meters, evaluation.prefix)
    run.recovery.state = BROKEN
    if evaluation.feeds is run.val_feeds and run.stage == "fit" and not run.sanity_checking:
        run.progress.validated_step = run.progress.step
    logged = meters.clear()
    if hook := evaluation.hook("epoch_end"):
        call(hook)
        metrics |= publish.sync_summary(run, meters, evaluation.prefix)
    for metric in logged + meters.clear():
        metric.reset()
    publish.write_row(run)
    return metrics


def run_steps(run: Run, evaluation: Evaluation, feed: Feed, loader_index: int) -> Iterator[tuple[int, Any]]:
    """Run the step on this rank's batches of one loader, yielding each round's index and output."""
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
            continue
        batch, samples = window.fetch()
        if run.prepare_batch is not None:
            batch = run.prepare_batch(batch, loader_index)
        for hook in before:
            hook(batch, index, loader_index)
        with run.precision.context():
            output = run.strategy._run_step(step, batch, index, loader_index)
        for hook in after:
            hook(output, batch, index, loader_index)
        meters.commit(
            samples if output is None or evaluation.kind == "predict" else read_weight(output, samples), index
        )
        meters.samples += samples
        pulse.beats += 1
        yield index, output
        if may_leave and signals.received:
            break
    run.window = None
    feed.reset()


def _join_in(run: Run, feed: Feed, step: Callable[..., Any], index: int, loader_index: int) -> None:
    if run.strategy.lockstep:
        with idle.standing_in(run), run.precision.context():
            run.strategy._run_step(step, idle.stand_in(run, feed, loader_index), index, loader_index)


@contextmanager
def evaluating(run: Run, meters: Meters) -> Iterator[None]:
    """Switch to evaluation, and afterwards give each submodule its own mode back and training its generators."""
    began, device = time.perf_counter(), run.world.device
    outer = run.meters, run.window, run.training_rng, run.training_modes
    generators, modes = rng.get_state(device), {part: part.training for part in run.module.modules()}
    run.meters, run.training_rng, run.training_modes = meters, outer[2] or generators, outer[3] or modes
    run.strategy._sync_buffers(everything=True)
    run.module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        run.strategy._end_evaluation()
        # Through `train` as well, for modules that do more there than set the flag.
        run.module.train(modes[run.module])
        for part, training in modes.items():
            if part.training != training:
                part.train(training)
        rng.set_state(generators, device)
        run.meters, run.window, run.training_rng, run.training_modes = outer
        if outer[2] is None:
            run.timings.evaluation += time.perf_counter() - began
