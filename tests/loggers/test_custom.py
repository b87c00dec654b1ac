"""Users' own loggers, and with them what happens when a tracker is slow or fails."""

import threading

import pytest

from structlit import Callback
from structlit.errors import StructlitWarning
from structlit.loggers import Logger, background
from tests.loggers.tasks import SQUARES, fit
from tests.support.tasks import rows


class Recorder(Logger):
    def __init__(self):
        self.calls, self.squares, self.threads = [], [], set()

    def log_metrics(self, metrics, step=None):
        self.squares.append((step, metrics["square"]))
        self.threads.add(threading.current_thread())

    def log_hyperparams(self, params):
        self.calls.append(params["lr"])

    def log_image(self, name, image, step=None):
        self.calls.append((name, image.shape, step))

    def finalize(self, status):
        self.calls.append(status)

    def state_dict(self):
        return {"id": 7}

    def load_state_dict(self, state_dict):
        self.calls.append(state_dict)


@pytest.mark.parametrize("in_background", [True, False])
def test_a_custom_logger_gets_everything_in_order(in_background):
    logger = Recorder()
    logger.in_background = in_background
    fit(logger, max_steps=4)
    fit(logger)
    assert logger.calls == [0.01, ("samples/grid", (5, 7, 3), 3), "success", {"id": 7}, 0.01, "success"]
    assert logger.squares == SQUARES and (threading.current_thread() in logger.threads) != in_background


class Stuck(Recorder):
    def __init__(self):
        super().__init__()
        self.free = threading.Event()

    def log_hyperparams(self, params):
        assert self.free.wait(100)


class Release(Callback):
    def on_train_end(self, trainer, module):
        assert trainer.logger.squares == []
        trainer.logger.free.set()


def test_training_and_checkpoints_do_not_wait_for_a_slow_tracker():
    fit(logger := Stuck(), Release())
    assert logger.squares == SQUARES


def test_a_tracker_that_never_answers_is_left_behind(monkeypatch):
    monkeypatch.setitem(background._CLOSING_WAIT, "success", 0.05)
    with pytest.warns(StructlitWarning, match=r"Stuck was still busy 0.05 s after .* 12 of its entries may be missing"):
        fit(logger := Stuck())
    logger.free.set()
    assert len(rows("run")) == 10


def test_what_waits_for_a_tracker_is_bounded(monkeypatch):
    monkeypatch.setattr(background, "_MAX_QUEUED_BYTES", 4 * background._ROW_BYTES)
    with pytest.warns(StructlitWarning) as caught:
        fit(logger := Stuck(), Release())
    said = " ".join(str(each.message) for each in caught)
    assert "Stuck is too slow to keep up" in said and "8 of its entries" in said and logger.squares == SQUARES[:3]


@pytest.mark.parametrize("in_background", [True, False])
def test_a_failing_tracker_is_reported_without_credentials_and_gets_later_rows(in_background):
    class Flaky(Recorder):
        def log_metrics(self, metrics, step=None):
            if step <= 5:
                raise ConnectionError("https://me:hunter2@tracker.invalid/log?key=hunter2 is down")
            super().log_metrics(metrics, step)

    Flaky.in_background = in_background
    with pytest.warns(StructlitWarning) as caught:
        fit(logger := Flaky())
    said = " ".join(str(each.message) for each in caught)
    assert "Flaky failed with ConnectionError" in said and "5 of its entries" in said and "hunter2" not in said
    assert len(caught) <= 2 and logger.squares == SQUARES[5:] and len(rows("run")) == 10


@pytest.mark.parametrize("threaded", [True, False])
def test_the_first_failures_traceback_is_shown_once_whatever_follows(threaded):
    def buggy():
        return {}["lost"]

    sender = background.BackgroundSender("Mine", threaded)
    with pytest.warns(StructlitWarning) as caught:
        sender.post(buggy, size=1)
        sender.post(int, "later", size=1)
        assert sender.wait(100)
        sender.send(int, "last")
        sender.close("success")
    first, last = (str(each.message) for each in caught)
    assert 'in buggy\n    return {}["lost"]' in first and first.endswith("KeyError: 'lost'")
    assert "3 of its entries" in last and "Traceback" not in last


def test_rows_that_pile_up_travel_together_and_in_order():
    free, batches, sender = threading.Event(), [], background.BackgroundSender("test")
    sender.send(free.wait)
    for row in range(250):
        sender.send_row(batches.append, row)
    free.set()
    sender.close("success")
    assert batches == [list(range(100)), list(range(100, 200)), list(range(200, 250))]
