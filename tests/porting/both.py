"""Running the same code on Lightning and on structlit. A port differs only in the names taken from `kit`."""

import warnings
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import lightning
import pytest
from lightning.pytorch import callbacks as their_callbacks
from lightning.pytorch.loggers import Logger as TheirLogger

import structlit
from structlit.loggers import Logger
from tests.support.tasks import assert_same, engine


class TheirRows(TheirLogger):
    name, version = "rows", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, params):
        self.hparams = dict(params)


class OurRows(Logger):
    __init__, log_metrics, log_hyperparams = TheirRows.__init__, TheirRows.log_metrics, TheirRows.log_hyperparams


def _trainer(**options):
    quiet = {"accelerator": "cpu", "devices": 1, "enable_progress_bar": False, "enable_model_summary": False}
    # Lightning warns of few workers, short epochs and the like.
    warnings.filterwarnings("ignore", module=r"lightning\.")
    return lightning.Trainer(**quiet | _usual(options, TheirRows, their_callbacks.ModelCheckpoint))


def _engine(**options):
    return engine(**{"fuse_optimizer": False} | _usual(options, OurRows, structlit.ModelCheckpoint))


def _usual(options, rows, checkpoint):
    saves = any(isinstance(callback, checkpoint) for callback in options.get("callbacks", ()))
    return {"logger": rows(), "log_every_n_steps": 1, "enable_checkpointing": saves} | options


THEIRS = SimpleNamespace(
    Module=lightning.LightningModule,
    DataModule=lightning.LightningDataModule,
    Callback=lightning.Callback,
    EarlyStopping=their_callbacks.EarlyStopping,
    ModelCheckpoint=their_callbacks.ModelCheckpoint,
    Trainer=_trainer,
    seed_everything=lightning.seed_everything,
)
OURS = SimpleNamespace(
    Module=structlit.TaskModule,
    DataModule=structlit.DataModule,
    Callback=structlit.Callback,
    EarlyStopping=structlit.EarlyStopping,
    ModelCheckpoint=structlit.ModelCheckpoint,
    Trainer=_engine,
    seed_everything=structlit.seed_everything,
)


@dataclass
class Fitted:
    module: Any
    trainer: Any
    data: dict

    @property
    def rows(self):
        return self.trainer.loggers[0].rows

    def values(self, name):
        return [row[name] for _, row in self.rows if name in row]

    def steps(self, name):
        return [step for step, row in self.rows if name in row]


def fit(kit, port, ckpt_path=None, **options):
    """`port(kit)` gives the module, the data arguments of fit, and the Trainer's arguments."""
    kit.seed_everything(42, workers=True, verbose=False)
    module, data, own = port(kit)
    callbacks = own.get("callbacks", []) + options.pop("callbacks", [])
    trainer = kit.Trainer(**own | options | {"callbacks": callbacks})
    trainer.fit(module, **data, ckpt_path=ckpt_path)
    return Fitted(module, trainer, data)


def fit_both(port, **options):
    return fit(THEIRS, port, **options), fit(OURS, port, **options)


def assert_agree(theirs, ours):
    """The weights bit for bit, and every logged value in order."""
    assert_same(ours.module, theirs.module)
    names = {name for _, row in theirs.rows for name in row}
    assert {name for _, row in ours.rows for name in row} == names
    for name in names - {"epoch"}:
        assert ours.values(name) == pytest.approx(theirs.values(name), rel=1e-5, abs=1e-7), name
        assert [row["epoch"] for _, row in ours.rows if name in row] == [
            row["epoch"] for _, row in theirs.rows if name in row
        ], name
    assert floats(ours.trainer.callback_metrics) == pytest.approx(floats(theirs.trainer.callback_metrics), rel=1e-5)


def floats(metrics):
    return {name: float(value) for name, value in metrics.items()}
