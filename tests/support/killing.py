"""A run that is killed outright and started again."""

import signal
from functools import partial
from pathlib import Path

from structlit import ModelCheckpoint
from tests.support.inside import call_of
from tests.support.processes import Child, on_ranks, start_ranks
from tests.support.tasks import KillAt


class _KillOnceSaved(KillAt):
    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step == self.step:
            call_of(trainer).checkpointer.saver.finish_alone()
        super().on_train_batch_end(trainer, *args)


def dying_at(step, every=None):
    """Callbacks that SIGKILL rank 0 after `step`, once the step before it is saved, so the resume point is known."""
    return [] if step is None else [ModelCheckpoint(every_n_train_steps=every or step - 1), _KillOnceSaved(step)]


def killed_and_resumed(ranks, train, *steps):
    """Each rank's result of `train(run_dir, kill_at)`, after a kill at each of `steps`."""
    for step in steps:
        doomed = partial(train, "killed", step)
        children = start_ranks(ranks, doomed) if ranks > 1 else [Child(doomed)]
        try:
            assert children[0].wait() == -signal.SIGKILL, children[0].output
        finally:
            for child in children:
                child.kill()
        assert list(Path("killed/checkpoints").glob("*/manifest.json"))
    return on_ranks(ranks, partial(train, "killed", None))
