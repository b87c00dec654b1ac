import pytest

from structlit.callbacks import Freeze
from structlit.distributed.dtensor import whole
from structlit.errors import ConfigurationError
from tests.callbacks.support import Normed, plain_step
from tests.support.processes import on_ranks
from tests.support.tasks import Classifier, assert_same, engine, loader


def plain_loop(module, epochs, prepare):
    optimizer = module.configure_optimizers()
    for epoch in range(epochs):
        prepare(module.net, epoch)
        for batch in loader(22, 4):
            plain_step(module, optimizer, batch)
    return module


@pytest.mark.parametrize("train_bn", [False, True])
def test_it_equals_a_plain_loop(train_bn):
    def prepare(net, epoch):
        net[0].requires_grad_(epoch >= 2)
        net[1].requires_grad_(train_bn or epoch >= 2).train(train_bn or epoch >= 2)
        net[4].bias.requires_grad_(epoch < 1)

    module = Normed()
    callbacks = [Freeze(["net.0", "net.1"], 2, train_bn=train_bn), Freeze("net.4.bias", from_epoch=1)]
    engine(max_epochs=3, fuse_optimizer=False, callbacks=callbacks).fit(module, loader(22, 4), loader(4, 4))
    assert_same(module, plain_loop(Normed(), 3, prepare))
    assert all(parameter.requires_grad for parameter in module.parameters())


def test_it_thaws_neither_what_another_holds_nor_what_was_frozen_before():
    def prepare(net, epoch):
        net[0].weight.requires_grad_(epoch >= 2)
        net[0].bias.requires_grad_(False)

    module = Classifier()
    module.net[0].bias.requires_grad_(False)
    callbacks = [Freeze("net.0.weight", 2), Freeze("net.0", 1)]
    engine(max_epochs=3, fuse_optimizer=False, callbacks=callbacks).fit(module, loader(22, 4))
    assert_same(module, plain_loop(Classifier(), 3, prepare))
    assert not module.net[0].bias.requires_grad


@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_two_ranks_follow_the_plain_loop_through_a_resume(strategy):
    def prepare(net, epoch):
        net[0].requires_grad_(epoch >= 1)
        net[3].requires_grad_(epoch < 2)

    def train():
        for steps in (3, 18):
            module, callbacks = Classifier(), [Freeze("net.0", 1), Freeze("net.3", from_epoch=2)]
            trainer = engine(max_steps=steps, strategy=strategy, run_dir="run", callbacks=callbacks)
            trainer.fit(module, loader(22, 2), ckpt_path="auto")
        return {name: whole(tensor) for name, tensor in module.state_dict().items()}

    for found in on_ranks(2, train):
        assert_same(found, plain_loop(Classifier(), 3, prepare), 1e-5)


def test_bad_input():
    module = Classifier()
    with pytest.raises(ConfigurationError, match="Did you mean 'net'"):
        engine(callbacks=Freeze("nett", 1)).fit(module, loader(4, 4))
    with pytest.raises(ConfigurationError, match="Name submodules"):
        Freeze(module.net[0], 1)
    with pytest.raises(ConfigurationError, match="until_epoch=1"):
        Freeze("net", 1, from_epoch=2)
    module.net[0].requires_grad_(False)
    with pytest.raises(ConfigurationError, match="Leave the freezing to Freeze"):
        engine(callbacks=Freeze("net.0", 1)).fit(module, loader(4, 4))
