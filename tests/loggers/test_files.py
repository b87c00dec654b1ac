import csv
import io
import json
import random
import signal
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from structlit import Callback
from structlit.errors import ConfigurationError, StructlitWarning
from structlit.loggers import CSVLogger, JSONLinesLogger
from structlit.storage import Location
from tests.loggers.tasks import ODD, PICTURE, SQUARES, Counting, Settle, fit
from tests.support.processes import Child
from tests.support.tasks import Classifier, KillAt, engine, loader, rows


def table(path="run/metrics.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class Extra(Callback):
    """Hands every logger the metrics that `make(step)` returns."""

    def __init__(self, make):
        self.make = make

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        for logger in trainer.loggers if (metrics := self.make(trainer.global_step)) else ():
            logger.log_metrics(metrics)


def test_metrics_jsonl_has_a_row_for_each_logging_step_and_each_summary():
    module, train = Classifier(lr=0.0), loader(24, 4)
    losses = [torch.nn.functional.cross_entropy(module(x), y).item() for x, y in train]
    engine(run_dir="run", max_epochs=2, log_every_n_steps=4).fit(module, train, train)
    mean = pytest.approx(np.mean(losses))
    assert [row for row in rows("run") if "loss_step" in row] == [
        {"step": step, "epoch": (step - 1) // 6, "loss_step": pytest.approx(losses[(step - 1) % 6])}
        for step in (4, 8, 12)
    ]
    for name in ("val_loss", "loss_epoch"):
        assert [(r["step"], r["epoch"], r[name]) for r in rows("run") if name in r] == [(6, 0, mean), (12, 1, mean)]


def test_values_that_are_not_finite_stay_valid_json():
    fit(True, Extra(lambda step: step == 1 and {"a": float("nan"), "b": torch.tensor(-np.inf), "c": np.float32(2)}))
    lines = Path("run/metrics.jsonl").read_text(encoding="utf-8").splitlines()
    assert json.loads(lines[0], parse_constant=pytest.fail) == {"step": 1, "a": "NaN", "b": "-Infinity", "c": 2.0}


def test_names_hyperparameters_and_images_reach_the_files():
    fit("csv")
    assert [(int(row["step"]), float(row["square"])) for row in table()] == SQUARES
    assert [float(row[ODD]) for row in table()] == [row[ODD] for row in rows("run")] == [n / 4 for n in range(1, 11)]
    assert json.loads(Path("run/hparams.json").read_text()) == {"lr": 0.01, "dropout": 0.0, "schedule": False}
    (picture,) = Path("run/images").iterdir()
    assert picture.name.startswith("samples_grid") and picture.name.endswith("step00000003.png")
    assert np.array_equal(Image.open(picture), PICTURE.permute(1, 2, 0))


def test_a_killed_and_resumed_run_leaves_the_files_of_an_uninterrupted_one():
    late = Extra(lambda step: step == 6 and {"late": 1.0})
    fit("csv", late, run_dir="whole")
    assert Child(lambda: fit("csv", late, Settle(), KillAt(7))).wait() == -signal.SIGKILL
    assert rows("run")[-1]["step"] == 6
    fit("csv", late)
    for name in ("metrics.jsonl", "metrics.csv"):
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes()


@pytest.mark.parametrize("run_dir", ["run", "memory://loggers/csv"])
def test_csv_columns_grow_and_any_name_reads_back(run_dir):
    draw = random.Random(0)
    names = ["x" + "".join(draw.choices('ab ,;"\n\r/é中', k=5)) for _ in range(12)]
    logged = {step: {name: draw.random() for name in draw.sample(names, 3)} for step in range(1, 11)}
    for steps in (4, 10):
        fit("csv", Extra(logged.get), run_dir=run_dir, max_steps=steps)
    text = (Location.of(run_dir) / "metrics.csv").read().decode()
    found = [row for row in csv.DictReader(io.StringIO(text, newline="")) if not row["square"]]
    assert {int(row.pop("step")): {n: float(v) for n, v in row.items() if v} for row in found} == logged


def test_csv_names_that_look_like_formulas_stay_text():
    names = ["=1+1", "+a", "-log p", "@sum", " =x", "'=1+1"]
    fit("csv", Extra(lambda step: {name: -float(index) - 1 for index, name in enumerate(names)}), max_steps=1)
    assert [table()[0][f"'{name}"] for name in names] == ["-1.0", "-2.0", "-3.0", "-4.0", "-5.0", "-6.0"]


def test_a_csv_that_a_spreadsheet_has_saved_is_continued():
    fit("csv", max_steps=4)
    file = Path("run/metrics.csv")
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes())
    fit("csv")
    assert [(int(row["step"]), float(row["square"])) for row in table()] == SQUARES


def test_save_dir_gives_each_run_a_folder_that_a_resume_finds_again():
    for run_dir, steps in (("a/run", 4), ("b/run", 2), ("a/run", 10)):
        logger = CSVLogger("tables", name="sweep")
        fit(logger, run_dir=run_dir, max_steps=steps)
    assert sorted(len(table(file)) for file in Path("tables/sweep").glob("*/metrics.csv")) == [2, 10]
    assert len(table(Path(logger.log_dir, "metrics.csv"))) == len(rows("a/run")) == 10


def test_a_chosen_version_does_not_lose_the_rows_of_another_run():
    for run_dir in ("a", "b"):
        fit(CSVLogger("tables", version=3), run_dir=run_dir, max_steps=2)
    assert [row["step"] for row in table("tables/version_3/metrics.csv")] == ["1", "2", "1", "2"]


def test_what_is_logged_before_the_loggers_open_is_kept():
    class Early(Counting):
        def setup(self, stage):
            self.logger.log_metrics({"early": 1}, 0)
            assert self.logger.log_dir == str(Path("run").absolute())

    logger = JSONLinesLogger()
    logger.log_hyperparams(Namespace(note="é", data=Path("here"), db="sql://me:hunter2@host/x", api_key="abc"))
    fit(logger, module=Early())
    assert rows("run")[0] == {"step": 0, "early": 1}
    stored = json.loads(Path("run/hparams.json").read_text())
    assert stored.items() >= {"note": "é", "data": "here", "db": "sql://host/x", "api_key": "***", "lr": 0.01}.items()
    with pytest.warns(StructlitWarning, match="log_metrics does nothing outside fit"):
        logger.log_metrics({"late": 1})


def test_logger_false_writes_no_metrics():
    fit(False)
    assert sorted(path.name for path in Path("run").iterdir()) == [
        ".lock",
        "checkpoints",
        "logs",
        "report.json",
        "run.json",
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: engine(logger="tensorbord"), "Did you mean 'tensorboard'"),
        (lambda: engine(logger=CSVLogger), "the class structlit.loggers.csv.CSVLogger"),
        (lambda: engine(logger=["csv", CSVLogger()]), "two CSVLoggers"),
        (lambda: CSVLogger(name="x"), "no save_dir"),
        (lambda: CSVLogger(3), "must be a path"),
        (lambda: CSVLogger().log_hyperparams([1]), "Pass a dict"),
        (lambda: fit(True, Extra(lambda step: {"a": torch.ones(2)})), "one number"),
    ],
)
@pytest.mark.filterwarnings("ignore:The exception left")
def test_bad_input(make, message):
    with pytest.raises(ConfigurationError, match=message):
        make()
