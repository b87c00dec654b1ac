"""Configs and callbacks that were written for Lightning's loggers."""

import inspect
from pathlib import Path

import pytest
import yaml

from structlit.cli.resolve import build, recipe, written
from structlit.errors import ConfigurationError
from structlit.loggers import CSVLogger, JSONLinesLogger, MLFlowLogger, TensorBoardLogger, WandbLogger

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
    stored = written(recipe(config, "logger"))
    again = {"class_path": stored["class_path"], **stored["init_args"]}
    assert [type(build(recipe(each, "logger"))).__name__ for each in (config, again)] == [config["class_path"]] * 2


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
