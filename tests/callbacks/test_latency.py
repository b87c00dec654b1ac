import os

import pytest
import torch

from structlit import TaskModule
from structlit.callbacks import LatencyMonitor, latency
from structlit.errors import StructlitWarning
from tests.support.processes import on_ranks
from tests.support.tasks import Classifier, engine, loader


class Timed(TaskModule):
    """Each batch says how many milliseconds its step takes, on a clock that nothing else moves."""

    now = 0.0

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(2, 3), torch.nn.Linear(2, 3)
        self.second.weight = self.first.weight

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.now += 9
        return batch

    def test_step(self, batch, batch_idx):
        self.now += batch.item() / 1000


@pytest.mark.parametrize("ranks", [1, 2])
def test_percentiles_of_all_ranks_warm_steps(ranks):
    def test():
        module = Timed()
        latency._now = lambda device: module.now
        warm_up = [5000.0] * 2 * int(os.environ.get("WORLD_SIZE", 1))
        return engine(callbacks=LatencyMonitor(2)).test(module, list(torch.tensor([*warm_up, *range(21)]).split(1)))

    expected = {"parameters": 12, "latency_median_ms": 10, "latency_p95_ms": 19}
    assert on_ranks(ranks, test) == [pytest.approx(expected)] * ranks


def test_each_loader_has_its_own_and_a_short_one_says_why_not():
    with pytest.warns(StructlitWarning, match="latency/dataloader_idx_1.*warmup_batches=3"):
        metrics = engine(callbacks=LatencyMonitor()).validate(Classifier(), [loader(8, 1), loader(3, 1)])
    assert 0 < metrics["latency_median_ms/dataloader_idx_0"] <= metrics["latency_p95_ms/dataloader_idx_0"]
    assert "latency_median_ms/dataloader_idx_1" not in metrics
