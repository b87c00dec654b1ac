"""Configs and callbacks that were written for Lightning's loggers."""

import inspect
import json
import os
from pathlib import Path

import pytest
import torch
import yaml

from structlit import Callback
from structlit.cli.resolve import instantiate, resolve_class, to_config
from structlit.errors import ConfigurationError, StructlitWarning
from structlit.loggers import CSVLogger, JSONLinesLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from tests.loggers.tasks import PICTURE, Counting, fit
from tests.loggers.test_trackers import curve, events, wandb_records
from tests.support.processes import Child
from tests.support.tasks import engine, loader, rows

CONFIGS = """
- {class_path: CSVLogger, save_dir: out, name: csv/, prefix: "", flush_logs_every_n_steps: 5}
- {class_path: TensorBoardLogger, save_dir: out/, name: null, log_graph: false, default_hp_metric: true, prefix: "",
   sub_dir: null}
- {class_path: MLFlowLogger, tracking_uri: out/mlruns, tags: null, save_dir: ./mlruns, prefix: "",
   artifact_location: null, log_model: false}
- {class_path: WandbLogger, save_dir: out, offline: false, id: null, version: abc, anonymous: null, project: p,
   log_model: false, prefix: "", entity: me, group: "", tags: [], job_type: ""}
"""


@pytest.mark.parametrize("config", yaml.safe_load(CONFIGS), ids=lambda config: config["class_path"])
def test_a_config_builds_and_so_does_its_stored_form(config):
    stored = to_config(resolve_class(config, "logger"))
    again = {"class_path": stored["class_path"], **stored["init_args"]}
    assert [type(instantiate(resolve_class(each, "logger"))).__name__ for each in (config, again)] == [
        config["class_path"]
    ] * 2


@pytest.mark.parametrize("ours", [CSVLogger, TensorBoardLogger, WandbLogger, MLFlowLogger])
def test_every_default_of_lightnings_is_accepted(ours, monkeypatch):
    from lightning.pytorch import loggers

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    theirs = inspect.signature(getattr(loggers, ours.__name__)).parameters.values()
    defaults = {each.name: each.default for each in theirs if each.default is not each.empty}
    assert defaults.keys() <= inspect.signature(ours).parameters.keys()
    ours(**{"save_dir": "out"} | defaults)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CSVLogger(prefix="a"), "CSVLogger's prefix is not supported. Put it in the names"),
        (lambda: CSVLogger(savedir="a"), "CSVLogger has no argument 'savedir'. Did you mean 'save_dir'"),
        (lambda: JSONLinesLogger(nam="a"), "JSONLinesLogger has no argument 'nam'. Did you mean 'name'"),
        (lambda: TensorBoardLogger(log_graph=True, sub_dir="a"), "add_graph.*\n.*part of version"),
        (lambda: WandbLogger(anonymous=True), "wandb login"),
        (lambda: WandbLogger(experiment=object()), "started with wandb.init"),
        (lambda: WandbLogger(id="a", version="b"), "Drop one"),
        (lambda: WandbLogger(note="a"), "Did you mean 'notes'"),
        (lambda: WandbLogger(zzz=1), "no argument 'zzz'. Leave it out"),
        (lambda: MLFlowLogger(log_model="all"), "Checkpoints stay in run_dir"),
        (lambda: MLFlowLogger(save_dir=Path("elsewhere")), "as tracking_uri"),
    ],
)
def test_other_values_and_names_say_what_to_do(make, message, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with pytest.raises(ConfigurationError, match=message):
        make()


class Reads(Callback):
    def setup(self, trainer, module, stage):
        self.seen = module.logger.save_dir, module.logger.name, module.logger.version


def run_id():
    return json.loads(Path("run/run.json").read_text())["run_id"]


def test_the_default_logger_names_the_run_folder_and_can_be_used_for_another():
    logger = fit(True, reads := Reads(), max_steps=1).logger
    assert reads.seen == (os.path.abspath("run"), "", f"run-{run_id()[:6]}")
    assert fit(logger, reads, run_dir="other", max_steps=2).loggers == [logger]
    assert reads.seen[0] == os.path.abspath("other") and (len(rows("run")), len(rows("other"))) == (1, 2)
    engine(callbacks=[reads]).test(Counting(), loader(8, 4))
    assert reads.seen[0] == os.getcwd()


@pytest.mark.parametrize("name", [None, "tables/"])
@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_save_dir_name_and_version_lead_to_the_files(kind, name):
    fit(logger := kind("out", name), reads := Reads(), max_steps=1)
    assert os.path.abspath(os.path.join(*reads.seen)) == logger.log_dir and os.listdir(logger.log_dir)


def test_mlflows_version_is_its_run():
    fit(logger := MLFlowLogger("mine", save_dir="unused"), reads := Reads(), max_steps=1)
    assert reads.seen == (os.path.abspath("run"), "mine", logger.run_id) and logger.run_id


@pytest.mark.parametrize("base", [Logger, CSVLogger])
def test_a_subclass_may_assign_or_override_them(base):
    class Mine(base):
        def __init__(self):
            super().__init__()
            self.version = 3

        @property
        def name(self):
            return "mine"

    fit(Mine(), reads := Reads(), max_steps=1)
    assert reads.seen == (None if base is Logger else os.path.abspath("run"), "mine", 3)


def test_ported_calls_work_on_every_kind_of_logger():
    class Buffered(Logger):
        saves = 0

        def save(self):
            self.saves += 1

    class Ported(Counting):
        def on_train_end(self):
            for logger in self.loggers:
                logger.log_hyperparams({"note": "a"}, {"hp/best": 2})
                logger.log_graph(self, torch.ones(1, 4))
                logger.save()

    fit(["tensorboard", own := Buffered()], module=Ported(), max_steps=1)
    assert curve(events("run/tensorboard"), "hp/best") == [(1, 2)]
    assert {"step": 1, "hp/best": 2} in rows("run") and own.saves == 2
    assert json.loads(Path("run/hparams.json").read_text())["note"] == "a"


def test_wandb_watches_and_takes_lists_of_images():
    class Ported(Counting):
        def on_train_start(self):
            self.logger.watch(self, log="all", log_freq=1)

        def on_train_end(self):
            self.logger.log_image(key="pair", images=[PICTURE, PICTURE + 1], caption=["a", "b"])
            with pytest.raises(ConfigurationError, match="lists of one length"):
                self.logger.log_image("pair", [PICTURE], caption=["a", "b"])

    def train():
        import wandb

        logger, module = WandbLogger(version="abc", group="", job_type="", tags=[]), Ported()
        with pytest.warns(StructlitWarning, match="watch does nothing outside fit.*Use it in a hook"):
            logger.watch(module)
        fit(logger, given := Reads(), module=module, max_steps=2)
        module(next(iter(loader(8, 4)))[0]).sum().backward()
        assert not any(part._forward_hooks for part in module.modules())
        fit("wandb", default := Reads(), max_steps=3)
        wandb.teardown()
        return given.seen, default.seen

    assert Child(train).result() == ((os.path.abspath("run"), "", "abc"), (os.path.abspath("run"), "", run_id()))
    (file,) = Path().glob("run/wandb/offline-*-abc/*.wandb")
    history = {"/".join(i.nested_key) or i.key: i.value_json for r in wandb_records(file) for i in r.history.item}
    assert json.loads(history["pair/captions"]) == ["a", "b"] and any(key.startswith("gradients/") for key in history)
