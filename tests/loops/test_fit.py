"""When the loop validates, steps schedulers and stops, and what it leaves as it found it."""

import time

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import random_split

from structlit import Callback, DataModule
from structlit.errors import ConfigurationError
from tests.support.processes import on_ranks
from tests.support.tasks import Classifier, assert_same, engine, loader, points, rows, weights


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"max_epochs": 2}, [10, 20]),
        ({"max_epochs": 5, "check_val_every_n_epoch": 2}, [20, 40, 50]),
        ({"max_epochs": 2, "val_check_interval": 7}, [7, 14, 20]),
        ({"max_epochs": 2, "val_check_interval": 0.5}, [5, 10, 15, 20]),
        ({"max_steps": 13}, [10, 13]),
        ({"max_steps": 6, "val_check_interval": 3, "accumulate_grad_batches": 4}, [3, 6]),
        ({"max_epochs": 2, "limit_train_batches": 0.3}, [3, 6]),
        ({"max_epochs": 2, "check_val_every_n_epoch": None}, [20]),
        ({"max_epochs": 2, "limit_val_batches": 0}, []),
    ],
)
def test_validation_runs_when_due_and_after_the_last_step(options, steps):
    engine(run_dir="run", **options).fit(Classifier(), loader(40, 4), loader(8, 4))
    assert [row["step"] for row in rows("run") if "val_loss" in row] == steps


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3, "accumulate_grad_batches": 4},
        {"max_epochs": 3, "max_steps": 7},
        {"max_steps": 25},
        {"max_epochs": 2, "limit_train_batches": 3},
    ],
)
def test_estimated_stepping_batches_is_the_number_of_steps_taken(options):
    class Estimating(Classifier):
        def configure_optimizers(self):
            self.estimate = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    module = Estimating()
    assert engine(**options).fit(module, loader(41, 4)).steps == module.estimate


class Scheduled(Classifier):
    def __init__(self, configure, scores=()):
        super().__init__()
        self.save_hyperparameters(ignore="configure")
        self.configure, self.scores, self.rates = configure, scores, []

    def configure_optimizers(self):
        return self.configure(torch.optim.SGD(self.parameters(), lr=1.0))

    def training_step(self, batch, batch_idx):
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("score", self.scores[self.current_epoch])


def halving(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


@pytest.mark.parametrize(
    ("configure", "rates"),
    [
        (lambda o: o, [1] * 6),
        (lambda o: [o], [1] * 6),
        (lambda o: {"optimizer": o}, [1] * 6),
        (lambda o: ([o], [halving(o)]), [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (lambda o: {"optimizer": o, "lr_scheduler": halving(o)}, [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (lambda o: [{"optimizer": o, "lr_scheduler": {"scheduler": halving(o), "frequency": 2}}], [1] * 4 + [0.5] * 2),
        (lambda o: ([o], [{"scheduler": halving(o), "interval": "step"}]), [2**-i for i in range(6)]),
        (lambda o: ([o], [{"scheduler": halving(o), "interval": "step", "frequency": 3}]), [1] * 3 + [0.5] * 3),
    ],
)
def test_forms_of_configure_optimizers(configure, rates):
    module = Scheduled(configure)
    engine(max_epochs=3).fit(module, loader(8, 4))
    assert module.rates == rates


def plateau(monitor, **options):
    def configure(optimizer):
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": monitor, **options}}

    return configure


@pytest.mark.parametrize("options", [{}, {"interval": "step"}])
def test_a_plateau_scheduler_sees_each_validation_once(options):
    module = Scheduled(plateau("score", **options), scores=[3, 4, 2, 5, 5])
    engine(max_epochs=5, val_check_interval=2).fit(module, loader(8, 4), loader(4, 4))
    assert module.rates[::2] == [1, 1, 0.5, 0.5, 0.25]


def test_a_plateau_scheduler_waits_for_epochs_that_validate():
    module = Scheduled(plateau("score"), scores=[0, 3, 0, 4, 0, 5])
    engine(max_epochs=6, check_val_every_n_epoch=2).fit(module, loader(4, 4), loader(4, 4))
    assert module.rates == [1, 1, 1, 1, 0.5, 0.5]


@pytest.mark.parametrize(
    ("configure", "message"),
    [
        (plateau("scor"), "monitors 'scor', which was never logged. Did you mean 'score'"),
        (plateau(None), "needs a metric to watch"),
        (plateau("score", intervall="step"), "Did you mean 'interval'"),
        (lambda o: ([o], [lr_scheduler.OneCycleLR(o, 1, total_steps=40)]), '"interval": "step"'),
        (lambda o: ([o], [halving(torch.optim.SGD([torch.ones(1)]))]), "did not return"),
    ],
)
@pytest.mark.filterwarnings("ignore:The exception left no whole step")
def test_bad_schedulers(configure, message):
    with pytest.raises(ConfigurationError, match=message):
        engine(max_epochs=2).fit(Scheduled(configure, scores=[1, 1]), loader(8, 4), loader(4, 4))


def test_each_submodule_keeps_its_own_mode_across_evaluation():
    class Modes(Classifier):
        def training_step(self, batch, batch_idx):
            seen.add(("train", self.net[0].training, self.net[2].training, torch.is_grad_enabled()))
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            seen.add(("val", self.net[0].training, self.net[2].training, torch.is_grad_enabled()))

    seen, module = set(), Modes()
    module.net[2].eval()
    engine(max_epochs=2).fit(module, loader(8, 4), loader(8, 4))
    assert seen == {("train", True, False, True), ("val", False, False, False)}


def test_a_value_logged_before_the_update_belongs_to_its_own_step():
    class Late(Classifier):
        def on_before_optimizer_step(self, optimizer):
            self.log("before", self.global_step)

    engine(run_dir="run", log_every_n_steps=2).fit(Late(), loader(16, 4))
    assert [row["before"] for row in rows("run") if "before" in row] == [1, 3]


def test_max_time_stops_the_run():
    class Slow(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            time.sleep(0.01)

    result = engine(max_time={"milliseconds": 200}).fit(Slow(), loader(40, 4), loader(4, 4))
    assert result.stop_reason == "max_time" and 0 < result.steps <= 21 and "val_loss" in result.metrics


@pytest.mark.parametrize("where", ["step", "hook"])
def test_should_stop_on_one_rank_stops_all_at_that_step(where):
    class Stopping(Classifier):
        def training_step(self, batch, batch_idx):
            if where == "step" and self.global_rank == 1 and self.global_step == 2:
                self.trainer.should_stop = True
            return super().training_step(batch, batch_idx)

    class Stopper(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            trainer.should_stop = trainer.global_rank == 1 and trainer.global_step == 3

    def run():
        callbacks = [Stopper()] * (where == "hook")
        result = engine(max_epochs=-1, run_dir="run", callbacks=callbacks).fit(Stopping(), loader(80, 4))
        return result.steps, result.stop_reason

    assert on_ranks(2, run) == [(3, "should_stop")] * 2


def test_batch_hooks_that_change_weights_run_on_a_rank_without_a_batch():
    class Clipped(Classifier):
        samples = 0

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.samples += len(batch[0])
            self.net[0].weight.data.mul_(0.9)

    def run(batch_size):
        module = Clipped()
        engine(max_epochs=2, run_dir=f"run{batch_size}").fit(module, loader(11, batch_size))
        return weights(module), module.samples

    (first, seen), (second, more) = on_ranks(2, lambda: run(4))
    assert_same(first, second)
    assert_same(first, run(8)[0], 1e-5)
    assert seen + more == 22


def test_a_random_split_in_setup_is_one_split_on_all_ranks_and_in_a_later_test():
    class Split(DataModule):
        def setup(self, stage):
            self.splits.append(list(random_split(points(40), [30, 10])[1].indices))

        def train_dataloader(self):
            return loader(8, 4)

        test_dataloader = train_dataloader

    def run():
        data, module, trainer = Split(), Classifier(dropout=0.5), engine(run_dir="run")
        data.splits = []
        trainer.fit(module, data)
        trainer.test(module, data)
        return data.splits

    first, second = on_ranks(2, run)
    assert first[0] == first[1] == second[0] == second[1]


def test_the_seed_decides_the_run():
    def run(seed):
        module = Classifier(dropout=0.5)
        torch.rand(3)
        engine(seed=seed).fit(module, loader(20, 4, shuffle=True))
        return module.net[0].weight

    assert torch.equal(run(1), run(1)) and not torch.equal(run(1), run(2))


def test_layers_built_on_the_meta_device_get_weights():
    class Late(Classifier):
        def configure_model(self):
            with torch.device("meta"):
                self.net = nn.Linear(6, 3)

    module = Late()
    assert engine().fit(module, loader(8, 4)).metrics["loss_epoch"] < 5
    assert module.net.weight.is_cpu
