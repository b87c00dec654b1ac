"""The run folder: one job at a time, and what a kill or a later release leaves in it."""

import errno
import json
import os
import signal
from pathlib import Path

import pytest

from structlit.errors import ConfigurationError, StructlitWarning
from tests.launch.support import until
from tests.support.inside import call_of
from tests.support.processes import Child
from tests.support.saving import At, train
from tests.support.tasks import assert_same, checkpoint_names


def test_a_second_job_is_refused_until_the_first_is_dead():
    def pause(trainer):
        call_of(trainer).checkpointer.saver.finish_alone()
        if os.fork():  # The fork stands for a loader's worker that outlives a kill.
            Path("paused").touch()
        signal.pause()

    first = Child(lambda: train("run", At(5, pause)))
    try:
        until(Path("paused").exists)
        before = checkpoint_names("run"), Path("run/metrics.jsonl").read_bytes()
        with pytest.raises(ConfigurationError, match="in use by a job that is still running"):
            train("run")
        assert (checkpoint_names("run"), Path("run/metrics.jsonl").read_bytes()) == before
        os.kill(first.pid, signal.SIGKILL)
        until(lambda: not Path(f"/proc/{first.pid}").exists())
        assert_same(train("run")[0], train("whole")[0])
    finally:
        os.killpg(first.pid, signal.SIGKILL)


def test_a_filesystem_without_locks_is_used_with_a_warning(monkeypatch):
    def lockf(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "lockf", lockf)
    with pytest.warns(StructlitWarning, match="has no locks"):
        assert train("run", steps=2)[1].steps == 2


def test_empty_folders_from_a_kill_are_cleared_and_cost_no_name():
    train("run", steps=4)
    for name in ("epoch=0-step=1", "epoch=0-step=6"):
        Path("run/checkpoints", name).mkdir()
    Path("run/checkpoints/notes.txt").write_text("mine")
    train("run", steps=6)
    assert checkpoint_names("run") == ["epoch=0-step=4", "epoch=0-step=6", "notes.txt"]


def test_a_report_of_a_newer_format_is_not_written_over():
    train("run", steps=2)
    newer = json.dumps({"format_version": 2})
    Path("run/report.json").write_text(newer)
    with pytest.raises(ConfigurationError, match="report format version 2"):
        train("run", steps=4)
    assert Path("run/report.json").read_text() == newer
