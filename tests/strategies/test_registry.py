import pytest
import torch

from structlit import Engine
from structlit.errors import ConfigurationError
from structlit.strategies import DDPStrategy, FSDPStrategy, HSDPStrategy, Strategy, register_strategy


class Silent(Strategy):
    pass


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("fdsp", "'fdsp' is not known. Did you mean 'fsdp'"),
        ("horovod", "Choose from 'auto', 'single', 'ddp'.*'hsdp'"),
        (DDPStrategy, "or a Strategy object"),
        ("single", 'runs one process, but 2 were asked for. Use strategy="ddp"'),
        (Silent(), "Silent has no backward"),
    ],
)
def test_a_bad_choice_is_refused_with_the_fix(choice, message):
    with pytest.raises(ConfigurationError, match=message):
        Engine(processes=2, strategy=choice)


@pytest.mark.parametrize(
    ("name", "factory", "message"),
    [("fsdp", Silent, "built in"), ("mine", Silent(), "not an instance"), (Silent, "mine", "Pass a string")],
)
def test_a_bad_registration_is_refused(name, factory, message):
    with pytest.raises(ConfigurationError, match=message):
        register_strategy(name, factory)


@pytest.mark.parametrize("kind", [FSDPStrategy, HSDPStrategy])
def test_sharding_is_refused_on_a_torch_that_gets_it_wrong(kind, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.8.0+cu128")
    with pytest.raises(ConfigurationError, match=r"needs torch 2\.11 or newer, but this is 2\.8\.0"):
        Engine(strategy=kind(), processes=2)
