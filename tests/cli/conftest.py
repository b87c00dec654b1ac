import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from structlit.cli.main import main
from tests.cli.project import CONFIG


@dataclass
class Outcome:
    status: int
    out: str
    err: str


class Shell:
    """Runs `structlit` in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, line):
        self._capsys.readouterr()
        status = main(shlex.split(line))
        return Outcome(status, *self._capsys.readouterr())

    def __call__(self, line):
        outcome = self.run(line)
        assert outcome.status == 0, outcome.err
        return outcome.out

    def refuses(self, line, *words):
        """The command fails with one line that holds these words."""
        outcome = self.run(line)
        assert outcome.status != 0
        assert len(outcome.err.splitlines()) == 1, outcome.err
        assert [word for word in words if word not in outcome.err] == [], outcome.err
        return outcome


@pytest.fixture
def shell(capsys, monkeypatch, clean_start):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("run.yaml").write_text(CONFIG)
    return Shell(capsys)
