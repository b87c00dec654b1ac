"""Idioms of real Lightning projects, each with Lightning's result beside ours where it has one."""

import pathlib
from collections import OrderedDict

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor as TheirRates
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, StepLR
from torch.utils.data import DataLoader

from structlit import Callback, DataModule, EarlyStopping, ModelCheckpoint, TaskModule, seed_everything
from structlit.callbacks import LearningRateMonitor
from structlit.errors import CheckpointError, ConfigurationError, StructlitWarning
from tests.porting.both import OURS, THEIRS, OurRows, assert_agree, fit, fit_both
from tests.porting.test_differences import slope
from tests.support.processes import on_ranks
from tests.support.saving import Steps, saved_steps
from tests.support.tasks import Augmented, Classifier, assert_same, engine, loader


def test_a_steps_further_argument_keeps_its_default_with_one_loader():
    def validation_step(self, batch, batch_idx, prefix="val"):
        self.log(f"{prefix}_sum", batch.sum())

    def on_validation_batch_start(self, batch, batch_idx, dataloader_idx=None):
        self.seen.append(dataloader_idx)

    theirs, ours = fit_both(slope(validation_step=validation_step, on_validation_batch_start=on_validation_batch_start))
    assert_agree(theirs, ours)
    assert ours.module.seen == theirs.module.seen == [None, None]


def test_a_module_inside_the_module_knows_the_step():
    def port(kit):
        class WarmUp(kit.Module):
            def forward(self, loss):
                return loss * min(1, self.global_step / 3) * (1 + self.trainer.current_epoch)

        module, data, options = slope(training_step=lambda self, batch: self.warm_up(self.weight))(kit)
        module.warm_up = WarmUp()
        return module, data, options | {"max_epochs": 2}

    theirs, ours = fit_both(port)
    assert_agree(theirs, ours)
    assert ours.module.weight.item() == pytest.approx(-1.0)
    with pytest.raises(ConfigurationError, match="only during"):
        ours.module.warm_up.trainer  # noqa: B018


def test_a_helper_named_run_is_the_users():
    assert_agree(*fit_both(slope(_run=lambda self: self.weight * 2, training_step=lambda self, batch: self._run())))


class Noise(TaskModule):
    def predict_step(self, batch):
        return torch.rand(1)

    def test_step(self, batch):
        self.log("draw", torch.rand(()))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("seed", [None, 3])
def test_repeated_sampling_draws_afresh_and_a_rerun_repeats_it(ranks, seed):
    def script():
        seed_everything(1)
        sampler, data = engine(seed=seed), [torch.zeros(1)] * 2
        predicted = [each.item() for _ in range(3) for each in sampler.predict(Noise(), data)]
        return predicted + [sampler.test(Noise(), data)["draw"] for _ in range(2)]

    for first, second in on_ranks(ranks, lambda: (script(), script())):
        assert first == second and len(set(first)) == 8


def test_each_test_reads_the_same_samples_with_new_augmentations():
    class Reader(TaskModule):
        def test_step(self, batch):
            self.log_dict({"label": batch[1].sum(), "pixel": batch[0].sum()})

    tester, data = engine(limit_test_batches=2), DataLoader(Augmented(64), 8, shuffle=True, num_workers=1)
    results = [tester.test(Reader(), data) for _ in range(3)]
    assert [len({each[name] for each in results}) for name in ("label", "pixel")] == [1, 3]


def test_seeding_before_each_prediction_counts_after_a_fit():
    module, trainer = Classifier(dropout=0.5), engine()
    trainer.fit(module, loader(8, 4))

    def sample(seed):
        seed_everything(seed)
        return trainer.predict(Noise(), [torch.zeros(1)])[0].item()

    assert sample(1) == sample(1) != sample(2)


def test_a_schedulers_name_labels_its_rate():
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [{"scheduler": StepLR(optimizer, 1, 0.5), "interval": "step", "name": "rate"}]

    port = slope(configure_optimizers=configure_optimizers)
    theirs, ours = fit(THEIRS, port, callbacks=[TheirRates()]), fit(OURS, port, callbacks=[LearningRateMonitor()])
    assert ours.values("rate") == theirs.values("rate") == [0.1, 0.05, 0.025, 0.0125]


def test_a_schedulers_interval_is_the_epoch_in_manual_mode_too():
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [StepLR(optimizer, 1)]

    def training_step(self, batch):
        self.seen.append(self.trainer.lr_scheduler_configs[0].interval)

    port = slope(
        1, automatic_optimization=False, configure_optimizers=configure_optimizers, training_step=training_step
    )
    assert [run.module.seen for run in fit_both(port)] == [["epoch"], ["epoch"]]


class ThenAnother(LRScheduler):
    """A warm-up of two steps, which holds the scheduler that follows it."""

    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]
        self.after.step()
        return self.after.get_last_lr()


class WarmedUp(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [{"scheduler": ThenAnother(optimizer, StepLR(optimizer, 3, 0.5)), "interval": "step"}]


def trained(module, run_dir, steps, **options):
    engine(max_steps=steps, run_dir=run_dir, **options).fit(module, loader(16, 4), ckpt_path="auto")
    return module


def test_a_scheduler_that_holds_another_resumes_exactly():
    trained(WarmedUp(), "run", 3)
    assert_same(trained(WarmedUp(), "run", 9), trained(WarmedUp(), "whole", 9))


def test_a_hook_that_empties_the_optimizer_states_gets_a_fresh_optimizer():
    class Fresh(Classifier):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["optimizer_states"] = []

    expected = trained(trained(Classifier(), "run", 4), "second", 4)
    assert_same(trained(Fresh(), "run", 8), expected)


def test_fresh_moments_leave_the_schedule_where_it_was():
    class Fresh(Classifier):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["optimizer_states"] = []

        def on_train_end(self):
            state = self.optimizers().state_dict()
            self.found = state["param_groups"][0]["lr"], state["state"][0]["step"].item()

    trained(Classifier(schedule=True), "run", 7)
    assert trained(Fresh(schedule=True), "run", 9).found == (pytest.approx(0.01 * 0.8**3), 2)


@pytest.mark.parametrize("key", ["metrics", "progress", "ranks", "scaler", "loggers", "datamodule", "manual"])
def test_a_hook_may_store_under_any_key(key):
    class Keeper(Classifier):
        def on_save_checkpoint(self, checkpoint):
            checkpoint[key] = {"mine": self.global_step}

        def on_load_checkpoint(self, checkpoint):
            self.found = checkpoint[key]

    trained(Keeper(), "run", 3)
    resumed = trained(Keeper(), "run", 6)
    assert resumed.found == {"mine": 3}
    assert_same(resumed, trained(Classifier(), "whole", 6))


class Adapter(Classifier):
    """Its checkpoints leave out the frozen first layer."""

    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.0.weight"], checkpoint["state_dict"]["net.0.bias"]


class LenientByAttribute(Adapter):
    strict_loading = False


class LenientByOverride(Adapter):
    def load_state_dict(self, state_dict, strict=True):
        return super().load_state_dict(state_dict, strict=False)


@pytest.mark.parametrize("kind", [LenientByAttribute, LenientByOverride])
def test_checkpoints_without_the_frozen_weights_resume_if_the_module_allows_it(kind):
    first = trained(kind(), "run", 3)
    (folder,) = pathlib.Path("run/checkpoints").iterdir()
    assert_same(kind.load_from_checkpoint(folder), first)
    with pytest.raises(CheckpointError, match=r"missing: net\.0\.weight"):
        Adapter.load_from_checkpoint(folder)
    assert_same(trained(kind(), "run", 6), trained(kind(), "whole", 6))


def test_a_load_hook_may_rename_old_keys_but_not_hide_missing_ones():
    class Renamed(TaskModule):
        def __init__(self, hooked):
            super().__init__()
            self.body = Classifier().net
            self.register_load_state_dict_pre_hook(self.rename if hooked else lambda *_: None)

        def rename(self, module, state, *_):
            for name in list(state):
                state[name.replace("net.", "body.")] = state.pop(name)

    source = trained(Classifier(), "run", 3)
    (folder,) = pathlib.Path("run/checkpoints").iterdir()
    assert_same(Renamed.load_from_checkpoint(folder, hooked=True).body, source.net)
    with pytest.raises(CheckpointError, match="missing: body"):
        Renamed.load_from_checkpoint(folder, hooked=False)


def test_a_refusal_leaves_a_module_with_load_hooks_as_it_was():
    result = engine(max_steps=3).fit(Classifier(), loader(16, 4))
    module = Classifier()
    module.extra = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    with pytest.raises(CheckpointError, match="missing: extra"):
        engine().test(module, loader(4, 4), ckpt_path=result.last_checkpoint)
    assert_same(module.net, Classifier().net)


def test_lightnings_file_of_a_compiled_submodule_loads():
    source = trained(Classifier(), "run", 3)
    state = OrderedDict((name.replace("net.", "net._orig_mod."), t) for name, t in source.state_dict().items())
    torch.save({"state_dict": state}, "compiled.ckpt")
    loaded = Classifier.load_from_checkpoint("compiled.ckpt", lambda storage, _: storage, weights_only=False)
    assert_same(loaded, source)


class ByKeywords(Classifier):
    def __init__(self, **options):
        super().__init__()
        self.save_hyperparameters()
        self.act = options.get("act", nn.ReLU)()


class ByConfig(Classifier):
    def __init__(self, config):
        super().__init__()
        self.hparams.clear()
        self.save_hyperparameters(config)
        self.act = config.get("act", nn.ReLU)()


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda: ByKeywords(act=nn.Tanh), lambda: pytest.warns(StructlitWarning, match="does not hold act")),
        (lambda: ByConfig({"lr": 0.1, "act": nn.Tanh}), lambda: pytest.raises(CheckpointError, match="needs act")),
    ],
)
def test_a_hyperparameter_that_could_not_be_stored_is_asked_for(make, told):
    module = make()
    module.hparams.schedule = False
    with pytest.warns(StructlitWarning, match="will not hold"):
        trained(module, "run", 1)
    (folder,) = pathlib.Path("run/checkpoints").iterdir()
    with told():
        type(module).load_from_checkpoint(folder)
    assert type(type(module).load_from_checkpoint(folder, act=nn.Tanh).act) is nn.Tanh


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_a_trained_module_can_be_traced_and_scripted():
    module, x = trained(Classifier(), "run", 2).eval(), torch.randn(2, 6)
    for exported in (torch.jit.trace(module, x), torch.jit.script(module)):
        torch.testing.assert_close(exported(x), module(x))


@pytest.mark.parametrize(("monitor", "period", "kept"), [("step", 2, [8, 10, 12]), ("epoch", None, [8, 12, 16])])
def test_monitoring_a_counter_keeps_the_last_few(monitor, period, kept):
    policy = ModelCheckpoint(monitor=monitor, mode="max", save_top_k=3, every_n_train_steps=period)
    trained(Classifier(), "run", kept[-1], callbacks=policy)
    assert (saved_steps(), policy.best_model_path) == (kept, policy.last_model_path)


@pytest.mark.parametrize("base", [EarlyStopping, ModelCheckpoint])
def test_a_subclass_that_would_put_off_the_work_is_told_that_it_cannot(base):
    class Late(base):
        def on_validation_end(self, trainer, pl_module):
            if trainer.current_epoch >= 5:
                super().on_validation_end(trainer, pl_module)

    with pytest.warns(StructlitWarning, match=f"Late.on_validation_end cannot change what {base.__name__} does"):
        engine(callbacks=Late(monitor="val_loss"))


def test_the_best_follows_a_stopper_that_the_module_configures():
    class Stopped(Classifier):
        def configure_callbacks(self):
            return EarlyStopping("val_loss", mode="max", patience=9)

    result = engine(max_epochs=3).fit(Stopped(), loader(16, 4), loader(16, 4))
    assert result.best_step == 4 and result.best_metrics["val_loss"] > result.metrics["val_loss"]


def test_the_engines_arguments_may_be_set_afterwards():
    trainer, steps, rows = engine(log_every_n_steps=1), Steps(), OurRows()
    trainer.max_steps, trainer.callbacks, trainer.logger, trainer.run_dir = 2, [steps], rows, "mine"
    trainer.fit(Classifier(), loader(16, 4))
    assert steps.taken == [1, 2] == [step for step, _ in rows.rows][:2]
    assert saved_steps("mine/checkpoints") == [2]
    trainer.max_steps = "3"
    with pytest.raises(ConfigurationError, match="max_steps='3'"):
        trainer.fit(Classifier(), loader(16, 4))


def test_a_policy_that_is_added_replaces_the_default_at_the_next_fit_and_not_before():
    trainer, mine = engine(max_epochs=2), ModelCheckpoint(monitor="val_loss", mode="max")
    first = trainer.fit(Classifier(), loader(16, 4), loader(16, 4))
    trainer.callbacks += [mine, EarlyStopping("val_loss", mode="max")]
    assert trainer.validate(dataloaders=loader(16, 4))["val_loss"] == first.best_metrics["val_loss"]
    assert trainer.checkpoint_callback.best_model_path == first.best_checkpoint
    assert (first.best_step, trainer.fit(Classifier(), loader(16, 4), loader(16, 4)).best_step) == (8, 4)
    assert trainer.checkpoint_callback is mine


def test_fast_dev_run_cannot_be_switched_off():
    trainer = engine(fast_dev_run=True)
    trainer.fast_dev_run = False
    with pytest.raises(ConfigurationError, match="Make a new Engine"):
        trainer.fit(Classifier(), loader(4, 4))


def test_a_data_module_hears_of_an_exception_after_the_callbacks():
    def port(kit):
        class Data(kit.DataModule):
            def train_dataloader(self):
                return DataLoader(torch.zeros(2))

            def on_exception(self, exception):
                heard.append(("data", type(exception)))

        class Listener(kit.Callback):
            def on_exception(self, trainer, pl_module, exception):
                heard.append(("callback", type(exception)))

        module, _, options = slope(training_step=lambda self, batch: 1 / 0)(kit)
        return module, {"datamodule": Data()}, options | {"callbacks": [Listener()], "limit_val_batches": 0}

    for kit in (THEIRS, OURS):
        heard = []
        with pytest.raises(ZeroDivisionError):
            fit(kit, port)
        assert heard == [("callback", ZeroDivisionError), ("data", ZeroDivisionError)]


def test_what_would_be_lost_silently_is_refused():
    with pytest.raises(ConfigurationError, match="hooks of Mine would be lost"):
        type("Mine", (DataModule,), {}).from_datasets([1])
    with pytest.raises(ConfigurationError, match="over all ranks"):
        Classifier().all_gather(torch.zeros(1), group="some")
    with pytest.raises(ConfigurationError, match="hparams_file"):
        Classifier.load_from_checkpoint("any", hparams_file="hparams.yaml")

    class Usurper(Callback):
        def on_save_checkpoint(self, trainer, pl_module, checkpoint):
            checkpoint["structlit"] = 1

    with pytest.raises(CheckpointError, match="added the key 'structlit'"):
        trained(Classifier(), "run", 1, callbacks=Usurper())
