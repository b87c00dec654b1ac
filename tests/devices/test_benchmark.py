"""The benchmark of `make gpu` runs to its end, so that rare minutes on a card are not spent on its own faults."""

import os
import subprocess
import sys

import pytest

from tests.simulator import environment

pytestmark = pytest.mark.slow


def test_it_names_the_device_and_prints_each_table():
    command = [sys.executable, "-m", "benchmarks.gpu", "--brief"]
    output = subprocess.check_output(command, env=os.environ | environment(1), text=True)
    assert "## On simulated accelerator" in output
    tables = output.split("### ")[1:]
    assert [table.split()[0] for table in tables] == ["Small", "0.8M-parameter", "Large", "Stall", "Peak"]
    assert all("| structlit |" in table for table in tables)
