import os
import signal
from functools import partial
from pathlib import Path

import pytest

from structlit.checkpoint import folder as folders
from structlit.errors import CheckpointError, ConfigurationError, HangError
from structlit.persistence.named import copy_out
from structlit.settings import Settings
from tests.support.inside import call_of
from tests.support.processes import Child, on_ranks
from tests.support.saving import At, flip, manifest, train
from tests.support.tasks import Classifier, assert_same


def save_at(step, **options):
    return At(step, lambda trainer: trainer.save_checkpoint("mine", **options))


def test_a_named_checkpoint_resumes_exactly():
    expected, _ = train("run", save_at(3))
    assert_same(train("other", ckpt_path="mine")[0], expected)


def test_an_overwrite_leaves_nothing_of_the_old_one():
    train("run", save_at(1), save_at(3, weights_only=True), steps=4)
    assert sorted(os.listdir()) == ["mine", "run"]
    assert (sorted(os.listdir("mine")), manifest("mine")["step"]) == (["manifest.json", "model.pt", "state.pt"], 3)


def test_a_kill_during_an_overwrite_leaves_a_whole_one():
    def run():
        commit = folders.commit

        def die(folder, record):
            if (folder.name, record.step) == ("mine", 3):
                os.kill(os.getpid(), signal.SIGKILL)
            commit(folder, record)

        folders.commit = die
        train("run", save_at(1), save_at(3))

    assert Child(run).wait() == -signal.SIGKILL
    assert_same(Classifier.load_from_checkpoint("mine.spare"), train("whole", steps=3)[0])


def test_a_folder_of_the_users_is_not_written_into():
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    with pytest.raises(ConfigurationError, match="exists and is no checkpoint"):
        train("run", save_at(1))
    assert os.listdir("mine") == ["notes.txt"]


@pytest.mark.fsdp
def test_reported_saving_on_one_rank_fails_and_on_both_works():
    last = on_ranks(2, lambda: train("run", save_at(2), steps=2, strategy="fsdp")[1].last_checkpoint)[0]
    assert_same(Classifier.load_from_checkpoint("mine"), Classifier.load_from_checkpoint(last))

    def guarded(trainer):
        if trainer.is_global_zero:
            call_of(trainer).settings.timeout = 1
            trainer.save_checkpoint("alone")

    with pytest.raises(HangError, match="Every rank must call it"):
        on_ranks(2, partial(train, "other", At(1, guarded), strategy="zero"))


def test_a_copy_after_fit_is_verified():
    expected, result = train(steps=4)
    copy = partial(copy_out, Settings(run_dir="run"), [])
    copy(2, "mine", False)
    assert_same(train("other", ckpt_path="mine", steps=4)[0], expected)
    copy(4, "mine", True)
    assert sorted(os.listdir("mine")) == ["manifest.json", "model.pt", "state.pt"] and not os.path.exists("mine.spare")
    flip(Path(result.last_checkpoint) / "model.pt")
    with pytest.raises(CheckpointError, match="checksum"):
        copy(4, "mine", False)
    assert_same(Classifier.load_from_checkpoint("mine"), expected)
    with pytest.raises(CheckpointError, match="step 3, but there is none"):
        copy(3, "mine", False)
