import signal

import pytest

from structlit.launch.signals import StopSignals


def twice():
    signals = StopSignals()
    with signals.handled():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
    return signals.received


def test_a_second_ctrl_c_exits_at_once_except_in_a_worker_which_may_hear_the_first_twice(monkeypatch):
    with pytest.raises(SystemExit, match="130"):
        twice()
    monkeypatch.setattr(StopSignals, "supervised", True)
    assert twice() == signal.SIGINT
