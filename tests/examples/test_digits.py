import io
import runpy
import sys
from pathlib import Path

from tests.support.processes import on_ranks

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "digits.py")


def accuracy(output):
    label, _, value = output.splitlines()[-1].rpartition(" ")
    assert label == "test accuracy"
    return float(value)


def test_digits_reaches_96_percent_and_a_second_call_resumes(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--run-dir", "run", "--gpus", "0"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    first = accuracy(capsys.readouterr().out)
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert accuracy(capsys.readouterr().out) == first >= 0.96


def test_digits_on_two_processes():
    def run():
        sys.argv, sys.stdout = [EXAMPLE, "--processes", "2"], io.StringIO()
        runpy.run_path(EXAMPLE, run_name="__main__")
        return sys.stdout.getvalue()

    assert accuracy(on_ranks(2, run)[0]) >= 0.96
