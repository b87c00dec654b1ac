"""Validation and test, inside fit and alone, and the order of the hooks."""

import os

import pytest
import torch
from torchmetrics.classification import MulticlassAccuracy

from structlit import Callback, DataModule, EarlyStopping
from structlit.errors import ConfigurationError, StructlitWarning
from tests.callbacks.support import ONE_BATCH, Climber, Normed, loss_over
from tests.support.processes import on_ranks
from tests.support.tasks import Classifier, engine, loader, rows

HOOKS = [name for name in vars(Callback) if name.startswith("on_") or name in ("setup", "teardown")]


def recorder(calls, **actions):
    """A callback that notes each hook's name, and then does what `actions` has for it."""

    def hook(name):
        def method(self, trainer, *args):
            calls.append(name)
            actions.get(name, lambda trainer: None)(trainer)

        return method

    return type("Recorder", (Callback,), {name: hook(name) for name in HOOKS})()


def evaluation(kind):
    return [f"on_{kind}_{part}" for part in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")]


def test_the_order_of_the_hooks():
    calls = []
    trainer = engine(callbacks=recorder(calls))
    trainer.fit(Climber(), ONE_BATCH, ONE_BATCH)
    assert calls == [
        *("setup", "on_fit_start", "on_sanity_check_start", *evaluation("validation"), "on_sanity_check_end"),
        *("on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_before_zero_grad"),
        *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_train_batch_end"),
        *evaluation("validation"),
        *("on_train_epoch_end", "on_save_checkpoint", "on_train_end", "on_fit_end", "teardown"),
    ]
    for verb, kind in [(trainer.validate, "validation"), (trainer.test, "test"), (trainer.predict, "predict")]:
        calls.clear()
        verb(Climber(), ONE_BATCH, ckpt_path="last")
        assert calls == ["setup", "on_load_checkpoint", *evaluation(kind), "teardown"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_any_hook_on_any_rank_can_stop_the_run(ranks):
    steps = {"on_train_start": 0, "on_train_batch_start": 1, "on_before_optimizer_step": 1, "on_train_batch_end": 1}
    steps |= {"on_validation_end": 2, "on_train_epoch_end": 2}

    def stop(trainer):
        trainer.should_stop = trainer.global_rank == ranks - 1 and not trainer.sanity_checking

    def train():
        found = {}
        for hook in steps:
            calls = []
            trainer = engine(max_epochs=5, callbacks=recorder(calls, **{hook: stop}), enable_checkpointing=False)
            result = trainer.fit(Climber(), ONE_BATCH * 2 * ranks, ONE_BATCH)
            found[hook] = result.steps, result.stop_reason, calls[-3:]
        return found

    expected = {hook: (n, "should_stop", ["on_train_end", "on_fit_end", "teardown"]) for hook, n in steps.items()}
    assert on_ranks(ranks, train) == [expected] * ranks


def fail(trainer):
    if not trainer.sanity_checking:
        raise KeyError("first")


def fail_again(trainer):
    if not trainer.sanity_checking:
        raise OSError("second")


@pytest.mark.parametrize(
    ("verb", "kind"), [("fit", "validation"), ("validate", "validation"), ("test", "test"), ("predict", "predict")]
)
def test_end_hooks_run_after_an_exception_and_do_not_hide_it(verb, kind):
    calls, module = [], Climber()
    culprit = recorder([], **{f"on_{kind}_batch_end": fail, f"on_{kind}_end": fail_again, "teardown": fail_again})
    trainer = engine(callbacks=[culprit, recorder(calls)], enable_checkpointing=False)
    with pytest.warns(StructlitWarning, match="OSError: second"), pytest.raises(KeyError, match="first"):
        getattr(trainer, verb)(module, *[ONE_BATCH] * (2 if verb == "fit" else 1))
    ends = ["on_train_end", "on_fit_end"] if verb == "fit" else []
    assert calls[calls.index("on_exception") :] == ["on_exception", f"on_{kind}_end", *ends, "teardown"]
    assert module.training and torch.is_grad_enabled()


def test_a_value_logged_from_an_end_hook_is_published():
    class Task(Climber):
        def on_validation_end(self):
            self.log("twice", 2 * self.trainer.callback_metrics["weight"])

    trainer, module = engine(max_epochs=2, run_dir="run"), Task()
    trainer.fit(module, ONE_BATCH, ONE_BATCH)
    assert [(row["step"], row["twice"]) for row in rows("run") if "twice" in row] == [(1, 2), (2, 4)]
    assert trainer.validate(module, ONE_BATCH) == {"weight": 2, "twice": 4}


@pytest.mark.parametrize("ranks", [1, 2])
def test_several_loaders_keep_their_metrics_apart(ranks):
    class Task(Classifier):
        def __init__(self):
            super().__init__()
            self.accuracy = MulticlassAccuracy(3, average="micro")

        def test_step(self, batch, batch_idx, dataloader_idx):
            super().test_step(batch, batch_idx)
            self.accuracy.update(self(batch[0]), batch[1])
            self.log_dict({"accuracy": self.accuracy, "index": dataloader_idx})

    loaders, module, expected = [loader(3, 4), loader(11, 2, seed=1), loader(2, 4, seed=2)], Classifier(), {}
    for index, data in enumerate(loaders):
        x, y = data.dataset.tensors
        own = {"test_loss": loss_over(module, data), "accuracy": (module(x).argmax(1) == y).double().mean().item()}
        expected |= {f"{name}/dataloader_idx_{index}": value for name, value in (own | {"index": index}).items()}
    assert on_ranks(ranks, lambda: engine().test(Task(), loaders)) == [pytest.approx(expected, abs=1e-6)] * ranks


def test_an_overridden_train_is_called_and_each_mode_comes_back():
    class Task(Normed):
        def train(self, mode=True):
            super().train(mode)
            self.noisy = mode
            self.net[1].eval()

        def validation_step(self, batch, batch_idx):
            assert not self.noisy and not any(part.training for part in self.modules())

        def training_step(self, batch, batch_idx):
            assert self.noisy and [part.training for part in self.net] == [True, False, True, False, True]
            return super().training_step(batch, batch_idx)

    module = Task()
    module.train()
    module.net[3].eval()
    assert engine(max_epochs=2).fit(module, loader(4, 4), loader(4, 4)).steps == 2


def test_a_checkpoint_url_is_evaluated_without_an_optimizer_or_a_run_folder(tmp_path):
    class Task(Classifier):
        def configure_optimizers(self):
            raise AssertionError

    trained, data = Classifier(), loader(9, 4)
    url = engine(run_dir=f"memory://{tmp_path}/run").fit(trained, data).last_checkpoint
    assert engine().validate(Task(), data, ckpt_path=url) == {"val_loss": pytest.approx(loss_over(trained, data))}
    assert engine().test(Task(), data, ckpt_path=url) == {"test_loss": pytest.approx(loss_over(trained, data))}
    assert os.listdir() == []


def test_without_a_module_it_takes_the_fitted_one_at_its_best():
    trainer = engine(max_epochs=3, callbacks=EarlyStopping("weight"))
    with pytest.raises(ConfigurationError, match="has not fitted one"):
        trainer.test(ckpt_path="best")
    trainer.fit(Climber(), DataModule.from_datasets(*[ONE_BATCH] * 3))
    assert [trainer.test(), trainer.test(ckpt_path="last"), trainer.validate(ckpt_path="best")] == [
        {"weight": weight} for weight in (1, 3, 1)
    ]


@pytest.mark.parametrize("verbose", [True, False])
def test_verbose(verbose, capsys):
    engine(enable_progress_bar=True).test(Classifier(), loader(4, 4), verbose=verbose)
    assert ("test_loss" in "".join(capsys.readouterr())) is verbose
