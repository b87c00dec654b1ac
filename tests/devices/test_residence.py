"""Where the module is after a call, and what `module.device` says of it."""

import pytest
import torch
from torchmetrics import MeanMetric

from structlit import TaskModule
from tests.simulator import simulated
from tests.support.tasks import Classifier, assert_same, engine, loader

pytestmark = pytest.mark.slow


class Measured(Classifier):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()
        self.register_buffer("seen", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.seen += 1
        self.mean.update(batch[0])
        return super().training_step(batch, batch_idx)


def places(module):
    tensors = [*module.parameters(), *module.buffers(), module.mean.weight]
    return {str(each.device) for each in (module, module.mean, *tensors)}


def fit(module, batch_size, **options):
    engine(max_epochs=1, **options).fit(module, loader(16, batch_size))
    return module


@simulated
def test_after_a_call_in_this_process_the_module_stays_on_its_device():
    module = Measured()
    for gpus, place in ((1, "simu:0"), ([3], "simu:3"), (0, "cpu")):
        assert places(fit(module, 4, gpus=gpus)) == {place}
        assert module(torch.ones(6, device=module.device)).device == module.device


@simulated
def test_after_a_call_in_workers_the_module_is_where_it_was():
    on_host = fit(Measured(), 4, gpus=2)
    assert places(on_host) == {"cpu"} and torch.simu.contexts() == []
    assert_same(on_host.net, fit(Measured(), 8, gpus=1).net, 1e-6)

    on_device = fit(Measured().to("simu:1"), 4, gpus=[2, 3])
    assert places(on_device) == {"simu:1"}
    assert_same(on_device, on_host)


class OnlyMetrics(TaskModule):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def test_step(self, batch, batch_idx):
        self.mean.update(batch[0])
        self.log("mean", self.mean)


@simulated
def test_a_module_without_weights_is_where_its_metrics_are():
    engine(gpus=[2]).test(module := OnlyMetrics(), loader(8, 4))
    assert module.device == module.mean.device == torch.device("simu", 2)
