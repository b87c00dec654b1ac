"""A run folder of format version 1 must resume for good.

`python -m tests.checkpoint.test_version_1` wrote it. After a release, never write it again: add another folder.
"""

import os
import shutil
from pathlib import Path

import pytest

from structlit import ModelCheckpoint
from tests.support.saving import Steps
from tests.support.tasks import Classifier, assert_same, engine, loader, rows

FOLDER = Path(__file__).parent / "version-1"


def train(run_dir, steps, *callbacks):
    module, policy = Classifier(schedule=True), ModelCheckpoint(keep_last=1)
    trainer = engine(max_steps=steps, run_dir=run_dir, seed=0, log_every_n_steps=1, callbacks=[policy, *callbacks])
    trainer.fit(module, loader(16, 4, shuffle=True), ckpt_path="auto")
    return module


def test_it_resumes_in_the_middle_of_an_epoch():
    shutil.copytree(FOLDER, "run")
    steps = Steps()
    # Not bit for bit, as another machine wrote it.
    assert_same(train("run", 9, steps), train("whole", 9), tolerance=1e-5)
    assert steps.taken == [7, 8, 9]
    assert rows("run") == [pytest.approx(row, abs=1e-5) for row in rows("whole")]
    assert os.listdir("run/checkpoints") == ["epoch=2-step=9"]


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    train(FOLDER, 6)
    # These describe the machine, and no resume reads them.
    shutil.rmtree(FOLDER / "logs")
    (FOLDER / "report.json").unlink()
