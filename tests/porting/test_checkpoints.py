import argparse
import collections
import datetime
import os
import pathlib

import fsspec
import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from structlit.errors import CheckpointError, StructlitWarning
from tests.porting import ports
from tests.porting.both import OURS, THEIRS, fit
from tests.support.inside import call_of
from tests.support.processes import on_ranks
from tests.support.tasks import Classifier, assert_same, engine, loader, weights


def written(port, trainer=None, **when):
    """Lightning's uninterrupted run, and each file that it wrote on the way."""
    saver = THEIRS.ModelCheckpoint("theirs", "{step:03d}", save_top_k=-1, **when)
    run = fit(THEIRS, port, callbacks=[saver], **trainer or {})
    return run, sorted(pathlib.Path("theirs").iterdir())


def assert_continues(port, theirs, file, **options):
    ours = fit(OURS, port, ckpt_path=file, **options)
    assert_same(ours.module, theirs.module)
    return ours


EXACT = [ports.classifier, ports.gan, ports.language_model, ports.plateau, ports.several_loaders]


@pytest.mark.parametrize("port", EXACT)
@pytest.mark.parametrize("when", [{}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": 1}], ids=str)
def test_fit_goes_on_from_every_file_to_lightnings_uninterrupted_weights(port, when):
    if port is ports.gan and when == {"save_on_train_epoch_end": False}:
        when = {"every_n_epochs": 2}  # It has no validation to save after.
    theirs, files = written(port, **when)
    assert files
    for file in files[2:6] if when.get("every_n_train_steps") else files:
        ours = assert_continues(port, theirs, file)
        assert ours.trainer.current_epoch == theirs.trainer.current_epoch, file
        assert ours.trainer.global_step == theirs.trainer.global_step // (2 if port is ports.gan else 1), file


def test_a_stream_is_read_again_up_to_the_step():
    theirs, files = written(ports.stream, every_n_train_steps=5)
    ours = assert_continues(ports.stream, theirs, files[0])
    assert ours.steps("loss") == list(range(6, 13))


def test_callback_state_and_the_modules_own_entries_come_back():
    theirs, files = written(ports.custom_hooks)
    with pytest.warns(StructlitWarning, match="lr was .* The stored values apply"):
        ours = assert_continues(ports.custom_hooks, theirs, files[0])
    assert ours.values("seen") == theirs.values("seen")[4:]
    assert ours.values("total") == pytest.approx(theirs.values("total")[1:])


@pytest.mark.parametrize("steps", [4, 6])
def test_a_file_saved_after_fit_goes_on_where_training_stopped(steps):
    fit(THEIRS, ports.classifier, max_steps=steps).trainer.save_checkpoint("stopped.ckpt")
    assert_continues(ports.classifier, fit(THEIRS, ports.classifier), "stopped.ckpt")


def test_a_window_that_was_half_done_starts_again():
    class SaveInsideWindow(THEIRS.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if (trainer.current_epoch, batch_idx) == (1, 2):
                trainer.save_checkpoint("half.ckpt")

    theirs = fit(THEIRS, ports.language_model, callbacks=[SaveInsideWindow()])
    assert_continues(ports.language_model, theirs, "half.ckpt")


def test_the_adopted_run_writes_checkpoints_that_resume():
    theirs, files = written(ports.classifier, every_n_train_steps=5)
    options = {"run_dir": "ours", "enable_checkpointing": True}
    fit(OURS, ports.classifier, ckpt_path=files[0], max_steps=7, **options)
    assert_continues(ports.classifier, theirs, "auto", **options)


def simple(kit, shuffle=False, optimizer=torch.optim.AdamW, **arguments):
    class Simple(kit.Module):
        def __init__(self, lr=0.01, dropout=0.0, schedule=True, **kwargs):
            super().__init__()
            self.save_hyperparameters()
            self.net = Classifier().net

        forward, training_step = Classifier.forward, Classifier.training_step

        def configure_optimizers(self):
            made = optimizer(self.parameters(), lr=self.hparams.lr)
            scheduler = {"scheduler": torch.optim.lr_scheduler.StepLR(made, 3, 0.8), "interval": "step"}
            return [made], [scheduler] * self.hparams.schedule

    return Simple(**arguments), {"train_dataloaders": loader(32, 8, shuffle=shuffle)}, {"max_epochs": 2}


def test_inside_a_shuffled_epoch_it_warns_and_takes_the_remaining_steps():
    _, files = written(lambda kit: simple(kit, shuffle=True), every_n_train_steps=3)
    with pytest.warns(StructlitWarning, match="does not store the order"):
        ours = fit(OURS, lambda kit: simple(kit, shuffle=True), ckpt_path=files[0])
    assert ours.steps("loss_step") == [4, 5, 6, 7, 8]


@pytest.mark.parametrize(("resume_with", "rate"), [("stored", 0.01), ("new", 0.5)])
def test_an_edited_rate_is_reported_and_settled(resume_with, rate):
    class Rate(OURS.Callback):
        def on_train_end(self, trainer, module):
            self.rate = trainer.optimizers[0].param_groups[0]["lr"]

    _, files = written(simple)
    with pytest.warns(StructlitWarning, match="lr was 0.01 and is now 0.5"):
        fit(OURS, lambda kit: simple(kit, lr=0.5), ckpt_path=files[0], resume_with=resume_with, callbacks=[r := Rate()])
    assert r.rate == pytest.approx(rate * 0.8**2)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"optimizer": torch.optim.SGD}, "an optimizer with the options .*betas"), ({"schedule": False}, "1 scheduler")],
)
def test_another_set_up_is_refused(change, message):
    _, files = written(simple)
    with pytest.raises(CheckpointError, match=f"{message}.*load_weights"):
        fit(OURS, lambda kit: simple(kit, **change), ckpt_path=files[0])


def test_the_loss_scale_and_the_data_modules_state_come_back():
    def port(kit):
        class Counting(kit.DataModule):
            passes = 0

            def train_dataloader(self):
                return loader(32, 8)

            def state_dict(self):
                return {"passes": self.trainer.global_step // 4}

            def load_state_dict(self, state):
                self.passes = state["passes"]

        return simple(kit)[0], {"datamodule": Counting()}, {"max_epochs": 2}

    class Scale(OURS.Callback):
        def on_train_end(self, trainer, module):
            self.value = call_of(trainer).precision.scaler.get_scale()

    scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=3)
    theirs, files = written(port, {"plugins": MixedPrecision("16-mixed", "cpu", scaler)})
    ours = assert_continues(port, theirs, files[0], precision="16-mixed", callbacks=[scale := Scale()])
    assert scale.value == scaler.get_scale() == 32
    assert ours.data["datamodule"].passes == 1


def test_a_group_that_a_hook_added_is_refused():
    _, files = written(ports.fine_tuning)
    with pytest.raises(CheckpointError, match=r"groups hold \[\[2, 6\]\] parameters.*load_weights"):
        fit(OURS, ports.fine_tuning, ckpt_path=files[-1])


def test_a_file_of_weights_only_cannot_be_resumed():
    _, files = written(simple, save_weights_only=True)
    with pytest.raises(CheckpointError, match=r"no optimizer state.*load_weights"):
        fit(OURS, simple, ckpt_path=files[0])


def _resume_on_ranks(file, strategy):
    module, trainer = Classifier(schedule=True), engine(processes=2, max_epochs=2, strategy=strategy, run_dir="ours")
    return trainer.fit(module, loader(32, 4), ckpt_path=file).last_checkpoint


@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_two_ranks_with_half_the_batch_go_on_from_inside_an_epoch(strategy):
    theirs, files = written(simple, every_n_train_steps=3)
    file = str(files[0].absolute())
    folder, _ = on_ranks(2, lambda: _resume_on_ranks(file, strategy))
    assert_same(Classifier.load_from_checkpoint(folder), theirs.module, 1e-5)


@pytest.mark.parametrize("port", [ports.classifier, ports.autoencoder, ports.language_model, ports.custom_hooks])
def test_load_from_checkpoint_gives_the_weights_and_hyperparameters(port):
    theirs, files = written(port)
    module = type(port(OURS)[0]).load_from_checkpoint(files[-1])
    assert_same(module, theirs.module)
    assert module.hparams == dict(theirs.module.hparams)


def test_load_weights_validate_and_test_read_a_file_from_a_url():
    theirs, files = written(ports.classifier)
    with fsspec.open(url := "memory://ported/last.ckpt", "wb") as copy:
        copy.write(files[-1].read_bytes())
    module, data, _ = ports.classifier(OURS)
    module.load_weights(url)
    assert_same(module, theirs.module)
    for verb in ("validate", "test"):
        (expected,) = getattr(theirs.trainer, verb)(theirs.module, **theirs.data, verbose=False)
        actual = getattr(OURS.Trainer(), verb)(ports.classifier(OURS)[0], **data, ckpt_path=url)
        assert actual == pytest.approx(expected)


def test_a_folder_of_ours_may_be_named_like_a_lightning_file():
    class Save(OURS.Callback):
        def on_train_end(self, trainer, module):
            trainer.save_checkpoint("last.ckpt")

    ours = fit(OURS, simple, callbacks=[Save()])
    assert_same(Classifier.load_from_checkpoint("last.ckpt"), ours.module)


def test_hyperparameters_that_are_data_come_back():
    values = {
        "folder": pathlib.Path("data/set"),
        "namespace": argparse.Namespace(sizes=(1, 2), inner=argparse.Namespace(on=True)),
        "scalar": np.float32(0.25),
        "text": np.str_("abc"),
        "array": np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
        "empty": np.zeros(0),
        "counts": collections.defaultdict(int, a=1),
        "wait": datetime.timedelta(hours=2),
        "range": range(1, 9, 2),
        "frozen": frozenset({1}),
        "dtype": torch.float16,
        "attributes": type(simple(THEIRS)[0].hparams)(a=1),
    }
    _, files = written(lambda kit: simple(kit, **values), {"logger": False})
    loaded = type(simple(OURS)[0]).load_from_checkpoint(files[0]).hparams
    np.testing.assert_equal({name: loaded[name] for name in values}, values)


def test_a_hyperparameter_that_is_an_object_must_be_passed_again():
    class Wrapper(OURS.Module):
        def __init__(self, net, activation=nn.ReLU):
            super().__init__()
            self.net = net

    net = Classifier().net
    hparams = {"net": net, "activation": nn.Tanh}
    torch.save({"state_dict": Wrapper(net).state_dict(), "hyper_parameters": hparams}, "objects.ckpt")
    with pytest.raises(CheckpointError, match="needs net, activation"):
        Wrapper.load_from_checkpoint("objects.ckpt")
    loaded = Wrapper.load_from_checkpoint(
        "objects.ckpt", net=ports.mlp(width=16).insert(2, nn.Identity()), activation=0
    )
    assert_same(loaded.net, net)
    assert len(Classifier().load_weights("objects.ckpt").loaded) == 4


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def test_no_function_that_a_file_names_is_called():
    state, allowed = weights(Classifier()), list(torch.serialization.get_safe_globals())
    torch.save({"state_dict": state, "extra": Calls(open, "made", "w")}, "extra.ckpt")
    with pytest.warns(StructlitWarning, match=r"left out.*extra \(.*open\)"):
        assert_same(Classifier.load_from_checkpoint("extra.ckpt"), state)
    torch.save({"state_dict": state | {"net.0.bias": Calls(open, "made", "w")}}, "weights.ckpt")
    with pytest.raises(CheckpointError, match=r"weights in .* include a .*open"):
        Classifier.load_from_checkpoint("weights.ckpt")
    torch.save({"state_dict": state, "extra": Calls(os.mkdir, "made")}, "system.ckpt")
    with pytest.raises(CheckpointError, match=r"without running code.*mkdir"):
        Classifier.load_from_checkpoint("system.ckpt")
    assert not os.path.exists("made")
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


def test_a_file_that_is_no_whole_lightning_checkpoint_gets_its_cause():
    torch.save(weights(Classifier()), "bare.ckpt")
    with pytest.raises(CheckpointError, match=r'no "state_dict".*load_weights'):
        Classifier.load_from_checkpoint("bare.ckpt")
    data = pathlib.Path("bare.ckpt").read_bytes()
    for content in (b"", b"<html>Not found</html>", data[: len(data) // 2]):
        pathlib.Path("cut.ckpt").write_bytes(content)
        with pytest.raises(CheckpointError, match=r"cut\.ckpt cannot be read.*copy it again"):
            Classifier.load_from_checkpoint("cut.ckpt")
    with pytest.raises(CheckpointError, match=r"no checkpoint at .*missing\.ckpt"):
        Classifier.load_from_checkpoint("missing.ckpt")
