"""Where a restarted call goes on from. Each attempt here is a call that shares its notes with the one before."""

from functools import partial

import pytest
import torch.distributed as dist

from structlit.distributed import World
from structlit.errors import ConfigurationError
from structlit.launch import start
from tests.support.tasks import Classifier, assert_same, engine, loader, rows


class Counting(Classifier):
    fail_at = None

    def on_fit_start(self):
        self.steps = []

    def training_step(self, batch, batch_idx):
        if self.global_step == self.fail_at:
            raise OSError("flaky")
        self.steps.append(self.global_step)
        return super().training_step(batch, batch_idx)


class Flaky(Counting):
    fail_at = 4


def fit(module, run_dir, ckpt_path=None, **options):
    trainer = engine(**{"max_steps": 6, "log_every_n_steps": 1, "run_dir": run_dir, **options})
    return trainer.fit(module, loader(32, 4), ckpt_path=ckpt_path)


def begin_call(monkeypatch):
    monkeypatch.setattr(start, "World", partial(World, notes=dist.HashStore()))


@pytest.mark.parametrize("from_url", [False, True])
@pytest.mark.parametrize("saves", [False, True])
def test_from_the_calls_newest_checkpoint_or_else_as_it_began(monkeypatch, from_url, saves):
    url = fit(Counting(), "earlier", max_steps=2).last_checkpoint if from_url else None
    fit(expected := Counting(), "undisturbed", url)
    begin_call(monkeypatch)
    with pytest.raises(OSError, match="flaky"):
        fit(Flaky(), "run", url, enable_checkpointing=saves)
    fit(module := Counting(), "run", url, enable_checkpointing=saves)
    assert module.steps == list(range(4 if saves else 2 if from_url else 0, 6))
    assert_same(module, expected)
    assert [row["step"] for row in rows("run")] == [row["step"] for row in rows("undisturbed")]


def test_a_restart_does_not_adopt_another_runs_folder(monkeypatch):
    fit(Counting(), "run")
    begin_call(monkeypatch)
    for _ in range(2):
        with pytest.raises(ConfigurationError, match="holds another run"):
            fit(Counting(), "run")
