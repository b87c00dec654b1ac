"""`load_from_checkpoint` and `load_weights`."""

import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from structlit import TaskModule
from structlit.errors import CheckpointError, ConfigurationError, StructlitWarning
from tests.support.saving import Steps, train
from tests.support.tasks import Classifier, assert_same, network, weights


class Tuned(TaskModule):
    def __init__(self, classes=3):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(6, 16)), nn.Linear(16, classes)


@pytest.fixture
def trained():
    return train(steps=2)[0]


LAST, RENAME = "run/checkpoints/epoch=0-step=2", {"net": "body", "net.3.": "head."}


def test_the_module_is_rebuilt_from_its_hyperparameters(trained):
    module = Classifier.load_from_checkpoint(LAST, lr=0.5)
    assert module.hparams == {"lr": 0.5, "dropout": 0.3, "schedule": True}
    assert_same(module, trained)
    assert_same(torch.load(f"{LAST}/model.pt", weights_only=True), trained)


def test_a_setting_inside_a_config_argument_can_be_overridden():
    class Configured(Classifier):
        def __init__(self, config):
            TaskModule.__init__(self)
            self.save_hyperparameters(config)
            self.net = network()

    train(module=Configured({"lr": 0.1, "schedule": False}), steps=2)
    assert Configured.load_from_checkpoint(LAST, lr=0.5).hparams == {"lr": 0.5, "schedule": False}


def test_an_argument_that_cannot_be_stored_is_asked_for():
    class Given(Classifier):
        def __init__(self, net):
            super().__init__()
            self.net = net

    with pytest.warns(StructlitWarning, match=r"will not hold the hyperparameters \['net'\]"):
        expected, _ = train(module=Given(network()), steps=2)
    with pytest.raises(CheckpointError, match="Pass net="):
        Given.load_from_checkpoint(LAST)
    assert_same(Given.load_from_checkpoint(LAST, net=network()), expected)


def test_a_module_that_does_not_fit_is_refused_by_name(trained):
    with pytest.raises(CheckpointError, match=r"missing: body\.0\.weight.*not in the module: net\.0.*load_weights"):
        Tuned.load_from_checkpoint(LAST)


def test_a_buffer_that_its_layer_resizes_on_loading_resumes():
    def observed():
        module = Classifier()
        module.net.insert(0, torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1))
        return module

    train(module=observed(), steps=2)
    assert_same(train(module=observed(), steps=4)[0], train("whole", module=observed(), steps=4)[0])


def test_keys_carry_no_wrappers_prefix():
    module = Classifier(dropout=0.3, schedule=True)
    module.net = torch.compile(module.net, backend="eager")
    with torch.compiler.set_stance("force_eager"):
        train(module=module, steps=2)
    assert not [name for name in os.listdir(LAST) if b"_orig_mod" in Path(LAST, name).read_bytes()]
    assert_same(train(steps=4)[0], train("whole", steps=4)[0])


def test_renamed_weights_load_and_a_skipped_head_stays_fresh(trained):
    module = Tuned()
    fresh = weights(module.head)
    report = module.load_weights(LAST, rename=RENAME, skip="head")
    assert torch.equal(module.body[0].weight, trained["net.0.weight"])
    assert_same(module.head, fresh)
    assert (report.loaded, report.skipped) == (["body.0.weight", "body.0.bias"], ["head.weight", "head.bias"])
    assert not (report.missing or report.unused or report.other_shape)


def test_what_does_not_fit_is_reported(trained):
    with pytest.warns(StructlitWarning, match=r"Loaded 2 of 4.*head\.weight \(\(3, 16\) there, \(5, 16\) here\)"):
        report = Tuned(classes=5).load_weights(LAST, rename=RENAME)
    assert report.other_shape == {"head.weight": ((3, 16), (5, 16)), "head.bias": ((3,), (5,))}
    with pytest.warns(StructlitWarning, match=r"Missing from it: head\.weight, head\.bias\. Unused: body\.3\.weight\."):
        report = Tuned().load_weights(LAST, rename=lambda n: None if n == "net.3.bias" else n.replace("net", "body"))
    assert (report.missing, report.unused) == (["head.weight", "head.bias"], ["body.3.weight"])


def test_training_from_loaded_weights_starts_with_fresh_counters_and_optimizer(trained):
    loaded, by_hand, steps = Classifier(), Classifier(), Steps()
    loaded.load_weights(LAST)
    by_hand.load_state_dict(trained)
    assert_same(train("a", steps, module=loaded, steps=2)[0], train("b", module=by_hand, steps=2)[0])
    assert steps.taken == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "None of the weights"),
        ({"rename": {"nett": "body"}}, "Did you mean 'net'"),
        ({"rename": RENAME, "skip": ["heads"]}, "Did you mean 'head'"),
        ({"rename": {"net.0": "head", "net.3": "head"}}, "gives both"),
    ],
)
def test_a_mistake_changes_nothing(trained, options, message):
    module = Tuned()
    before = weights(module)
    with pytest.raises((CheckpointError, ConfigurationError), match=message):
        module.load_weights(LAST, **options)
    assert_same(module, before)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("plain.pth", torch.save),
        ("lightning.ckpt", lambda state, name: torch.save({"state_dict": state, "epoch": 3}, name)),
        ("ddp.pt", lambda state, name: torch.save({f"module._orig_mod.{k}": v for k, v in state.items()}, name)),
        ("model.safetensors", safetensors.torch.save_file),
    ],
)
def test_files_of_other_tools(name, save):
    state, module = {key: value + 1 for key, value in network().state_dict().items()}, Classifier()
    save(state, name)
    module.load_weights(name, rename={"": "net"})
    assert_same(module.net, state)
    os.truncate(name, 200)
    with pytest.raises(CheckpointError, match="is damaged"):
        module.load_weights(name)


def test_a_tied_weight_stored_once_is_not_missing():
    module = Tuned()
    module.twin = module.head
    torch.save(Tuned().state_dict(), "once.pt")
    assert "twin.weight" in module.load_weights("once.pt").loaded


@pytest.mark.parametrize("inside", [False, True])
def test_layers_that_configure_model_builds_keep_their_loaded_weights(trained, inside):
    class Late(Classifier):
        def __init__(self):
            super().__init__(lr=0.0)
            del self.net

        def configure_model(self):
            with torch.device("meta"):
                self.net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Identity(), nn.Linear(16, 3))
            if inside:
                self.load_weights(LAST)

    module = Late()
    if not inside:
        module.load_weights(LAST)
    assert_same(train("late", module=module, steps=1)[0], trained)
