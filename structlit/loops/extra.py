"""Running the Evaluators of a `fit`."""

from dataclasses import replace
from functools import partial

from structlit.callbacks.evaluator import Evaluator
from structlit.data.module import DataModule
from structlit.data.open import open_evaluation_feeds
from structlit.errors import ConfigurationError
from structlit.loops.evaluate import Evaluation, Feeds, evaluate
from structlit.loops.loaders import feed_context
from structlit.loops.validation import pause_training, sanity_check
from structlit.run.hooks import Hooks
from structlit.run.run import Run
from structlit.run.spelling import require_step


class Extras:
    """`Run.evaluate_extra`. Each Evaluator runs at most once at a step, and its checkpointed state says which."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.evaluators = [callback for callback in run.callbacks if isinstance(callback, Evaluator)]
        self._evaluations: dict[Evaluator, Evaluation] = {}
        self._own_feeds: Feeds = []

    def __call__(self, moment: str) -> bool:
        """Run those that are due. Returns False if a signal cut one short. Every rank must call it."""
        if moment == "start":
            for evaluator in self.evaluators:
                self._evaluations[evaluator] = self._prepare(evaluator)
                if self._run.progress.step == 0:
                    sanity_check(self._run, self._evaluations[evaluator])
            return True
        return all(self._evaluate(each, moment) for each in self.evaluators if self._is_due(each, moment))

    def close(self) -> None:
        for _, feed in self._own_feeds:
            feed.close()

    def _prepare(self, evaluator: Evaluator) -> Evaluation:
        run, name = self._run, f"{evaluator.prefix!r} Evaluator"
        require_step(run.module, "validation_step", f"which the {name} needs")
        if isinstance(evaluator.dataloaders, DataModule):
            raise ConfigurationError(f"The {name} was given a DataModule. Give it a loader, or a list of them.")
        if evaluator.dataloaders is not None:
            context = feed_context(run, "val")
            context = replace(context, name=f"{name}'s loader", limit=context.limit or None)
            feeds = open_evaluation_feeds(evaluator.dataloaders, context)
            self._own_feeds += feeds
        elif not (feeds := list(run.val_feeds)):
            raise ConfigurationError(f"The {name} has no loader, and fit has no validation data to lend. Give it one.")
        return Evaluation(
            "validation",
            feeds,
            Hooks(run, run.module, evaluator.callbacks),
            evaluator.prefix,
            context=evaluator.context,
            note_done=partial(self._note_done, evaluator),
        )

    def _note_done(self, evaluator: Evaluator) -> None:
        evaluator._step = self._run.progress.step

    def _is_due(self, evaluator: Evaluator, moment: str) -> bool:
        progress = self._run.progress
        if evaluator._step == progress.step:
            return False
        if moment == "step":
            return bool(evaluator.every_n_train_steps and progress.step % evaluator.every_n_train_steps == 0)
        if moment == "epoch":
            is_last = progress.epoch + 1 == self._run.max_epochs
            return is_last or bool(evaluator.every_n_epochs and (progress.epoch + 1) % evaluator.every_n_epochs == 0)
        return True

    def _evaluate(self, evaluator: Evaluator, moment: str) -> bool:
        run = self._run
        traces = pause_training(run)
        try:
            metrics = evaluate(run, replace(self._evaluations[evaluator], interruptible=True))
        finally:
            # Its context may have recalibrated BatchNorm, and its hooks fed a metric such as "best so far".
            traces.undo()
        if metrics is None:
            return False
        if moment == "step":
            # As after a validation: the ModelCheckpoints look at the new scores, and a stop takes effect at once.
            run.votes.checkpoint_wanted = True
            run.votes.hold()
        return True
