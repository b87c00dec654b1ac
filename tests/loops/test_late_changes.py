"""What hooks may still change once a call has been assembled."""

import copy
from contextlib import suppress
from pathlib import Path

import pytest

from structlit import Callback, EarlyStopping, ModelCheckpoint
from structlit.errors import StorageError
from tests.support.tasks import Classifier, checkpoint_names, engine, loader


def test_a_stopper_that_setup_appends_stops_the_run():
    class Adding(Classifier):
        def setup(self, stage):
            self.trainer.callbacks.append(EarlyStopping("val_loss", patience=1, min_delta=9))

    assert engine(max_epochs=6).fit(Adding(), loader(8, 4), loader(4, 4)).epochs == 2


def test_a_wrapper_that_a_hook_puts_on_the_strategy_is_called():
    class Wrapping(Callback):
        def on_fit_start(self, trainer, module):
            inner = trainer.strategy.backward
            trainer.strategy.backward = lambda *args: calls.append(1) or inner(*args)

    calls = []
    engine(max_steps=3, callbacks=Wrapping()).fit(Classifier(), loader(16, 4))
    assert len(calls) == 3


def test_a_copy_of_a_model_checkpoint_keeps_its_own_checkpoints():
    twin = copy.copy(original := ModelCheckpoint())
    result = engine(max_epochs=1, callbacks=twin).fit(Classifier(), loader(8, 4))
    assert twin.last_model_path == result.last_checkpoint and original.last_model_path == ""


def test_a_save_that_failed_earlier_does_not_prevent_the_one_after_an_exception(monkeypatch):
    class Troubled(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2:
                with monkeypatch.context() as patch, suppress(StorageError):
                    patch.setattr("structlit.persistence.saver.Saver.finish", refuse)
                    trainer.save_checkpoint("named")
            if trainer.global_step == 5:
                raise KeyboardInterrupt

    def refuse(*args, **options):
        raise StorageError("The disk is full")

    with pytest.raises(KeyboardInterrupt):
        engine(max_epochs=3, run_dir="run", callbacks=Troubled()).fit(Classifier(), loader(16, 4))
    assert "epoch=1-step=5" in checkpoint_names("run") and not Path("named").exists()
