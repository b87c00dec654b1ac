import csv
import io
import json
import os
import signal
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from structlit import DataModule, MultiDataModule, TaskModule
from structlit.callbacks import PredictionWriter
from structlit.callbacks.rows import to_rows
from structlit.errors import ConfigurationError, StorageError
from tests.support.processes import Child, on_ranks
from tests.support.tasks import Classifier, engine


class Halves(TaskModule):
    def __init__(self, before=lambda index: None):
        super().__init__()
        self.before = before

    def predict_step(self, batch, batch_idx):
        self.before(batch_idx)
        return {"id": batch, "half": batch / 2, "name": [f'é, "{i}"\n' for i in batch.tolist()]}


class Same(TaskModule):
    def forward(self, batch):
        return batch


def expected(count):
    return [{"id": i, "half": i / 2, "name": f'é, "{i}"\n'} for i in range(count)]


def parse(data, form):
    text = data.decode()
    if form == "csv":
        rows = csv.DictReader(io.StringIO(text, newline=""))
        return [row | {"id": int(row["id"]), "half": float(row["half"])} for row in rows]
    return json.loads(text) if form == "json" else [json.loads(line) for line in text.splitlines()]


def write(path, module=None, count=101, **options):
    writer = PredictionWriter(path)
    trainer = engine(callbacks=writer, **options)
    trainer.predict(module or Halves(), DataLoader(range(count), batch_size=4), return_predictions=False)
    return writer.paths


@pytest.mark.parametrize("ranks", [1, 3])
def test_one_ordered_file_in_each_format_without_a_shared_disk(ranks):
    forms = ("jsonl", "json", "csv")

    def predict():
        os.mkdir(own := f"node-{os.environ.get('RANK', 0)}")
        os.chdir(own)
        writers = [PredictionWriter(f"out/rows.{form}") for form in forms]
        return len(engine(callbacks=writers).predict(Halves(), DataLoader(range(101), batch_size=2)))

    assert on_ranks(ranks, predict) == [51] * ranks
    assert sorted(map(str, Path().rglob("rows*"))) == sorted(f"node-0/out/rows.{form}" for form in forms)
    for form in forms:
        assert parse(Path(f"node-0/out/rows.{form}").read_bytes(), form) == expected(101)


def fail_late(index):
    if index == 20:
        raise KeyError("mine")


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_a_failure_leaves_the_earlier_file_and_nothing_else(protocol, tmp_path):
    filesystem, path = fsspec.filesystem(protocol), f"{tmp_path}/out/rows[1].jsonl"
    write(f"{protocol}://{path}", count=5)
    with pytest.raises(KeyError, match="mine"):
        write(f"{protocol}://{path}", Halves(fail_late))
    assert filesystem.ls(f"{tmp_path}/out", detail=False) == [path]
    assert parse(filesystem.cat_file(path), "jsonl") == expected(5)


def test_s3_with_the_engines_storage_options(bucket):
    url = f"{bucket.url}/out/rows[1].csv"
    with pytest.raises(KeyError, match="mine"):
        write(url, Halves(fail_late), storage_options=bucket.options)
    assert bucket.files() == []
    assert write(url, storage_options=bucket.options) == [url]
    assert bucket.files() == ["out/rows[1].csv"]
    assert parse(bucket.read("out/rows[1].csv"), "csv") == expected(101)


def test_a_kill_leaves_no_file_that_looks_whole():
    doomed = Halves(lambda index: index == 20 and os.kill(os.getpid(), signal.SIGKILL))
    assert Child(lambda: write("out/rows.csv", doomed)).wait() == -signal.SIGKILL
    assert os.listdir("out") == ["rows.csv.partial"]
    write("out/rows.csv")
    assert os.listdir("out") == ["rows.csv"]


@pytest.mark.parametrize(
    ("path", "files"),
    [("rows.json", ["rows-a.json", "rows-_._b.json"]), ("{dataset}/rows.json", ["a/rows.json", "_._b/rows.json"])],
)
def test_each_data_set_has_a_file(path, files):
    sizes = {"a": 3, "../b": 5}
    parts = {name: DataModule.from_datasets(predict_dataset=range(n), batch_size=2) for name, n in sizes.items()}
    writer = PredictionWriter(path)
    engine(callbacks=writer).predict(Halves(), MultiDataModule(parts))
    assert writer.paths == [os.path.abspath(file) for file in files]
    assert [parse(Path(file).read_bytes(), "json") for file in files] == [expected(3), expected(5)]


def test_a_formula_stays_text_and_a_negative_number_a_number():
    texts = ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1"]
    batch = {"=name": [*texts, "a=b"], "number": -torch.ones(8), "list": -torch.ones(8, 2, dtype=torch.long)}
    engine(callbacks=[PredictionWriter("rows.csv"), PredictionWriter("rows.json")]).predict(Same(), [batch])
    with open("rows.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "number", "list"]
    assert rows == [[text, "-1.0", "[-1, -1]"] for text in [*(f"'{text}" for text in texts), "a=b"]]
    assert [row["=name"] for row in json.loads(Path("rows.json").read_text())] == batch["=name"]


def test_json_stays_valid_without_rows_and_with_nan():
    engine(callbacks=PredictionWriter("rows.json")).predict(Same(), [torch.tensor([[torch.nan, -torch.inf, 1]])])
    assert json.loads(Path("rows.json").read_text()) == [{"prediction": ["NaN", "-Infinity", 1]}]
    engine(callbacks=PredictionWriter("rows.json")).predict(Same(), [torch.zeros(0)])
    assert json.loads(Path("rows.json").read_text()) == []


@dataclass
class Output:
    label: np.ndarray
    loss: None = None


@pytest.mark.parametrize(
    ("output", "rows"),
    [
        (None, []),
        (torch.tensor([1, 2], dtype=torch.bfloat16), [{"prediction": 1}, {"prediction": 2}]),
        (torch.tensor(3), [{"prediction": 3}]),
        ((torch.tensor([1]), ["a"]), [{"prediction_0": 1, "prediction_1": "a"}]),
        ([torch.tensor([1]), torch.tensor([2, 3])], [{"prediction": [1]}, {"prediction": [2, 3]}]),
        ([{"box": torch.tensor([1, 2]), "file": Path("a")}], [{"box": [1, 2], "file": "a"}]),
        (Output(np.array(["a", "b"])), [{"label": "a"}, {"label": "b"}]),
        ({"id": (1, 2), "top": {"p": np.array([0.5, 1])}}, [{"id": 1, "top": {"p": 0.5}}, {"id": 2, "top": {"p": 1}}]),
        ({"id": "a", "p": np.float32(0.5)}, [{"id": "a", "p": 0.5}]),
        ({"id": [], "p": torch.zeros(0)}, []),
    ],
)
def test_what_becomes_a_row(output, rows):
    assert to_rows(output) == rows


@pytest.mark.parametrize("form", ["jsonl", "json", "csv"])
def test_memory_does_not_grow_with_the_rows(form):
    def peak(count):
        tracemalloc.start()
        try:
            trainer = engine(callbacks=PredictionWriter(f"rows.{form}"))
            trainer.predict(Same(), [{"text": ["x" * 1000] * 20}] * count, return_predictions=False)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) - peak(20) < 500_000
    assert Path(f"rows.{form}").stat().st_size > 400_000


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([{"a": [1, 2], "b": [1]}], "'a' has 2, 'b' has 1"),
        ([{"a": [1, 2], "b": torch.tensor(1)}], "'b' is a single value"),
        ([{"a": [object()]}], "cannot write the object"),
        ([{"a": [1]}, {"b": [1]}], "the CSV's header"),
    ],
)
def test_an_output_that_is_no_table(batches, message):
    with pytest.raises(ConfigurationError, match=message):
        engine(callbacks=PredictionWriter("out/rows.csv")).predict(Same(), batches)
    assert os.listdir("out") == []


def test_a_bad_place_is_found_before_the_first_batch():
    with pytest.raises(ConfigurationError, match=r"End the name with \.jsonl"):
        PredictionWriter("rows.txt")
    with pytest.raises(ConfigurationError, match="Did you mean 'csv'"):
        PredictionWriter("rows.txt", "cvs")
    Path("file").touch()
    Path("folder.csv").mkdir()
    for path in ("file/rows.csv", "folder.csv"):
        with pytest.raises(StorageError, match="Could not write"):
            write(path, Halves(lambda index: pytest.fail("A batch has run.")))


def test_a_remote_run_folders_options_go_to_no_other_kind_of_storage(bucket):
    writer = PredictionWriter("memory://elsewhere/rows.jsonl")
    trainer = engine(run_dir=f"{bucket.url}/run", storage_options=bucket.options, callbacks=writer)
    trainer.predict(Classifier(), [torch.zeros(2, 6)])
    assert [(file.options, len(file.read().splitlines())) for file in writer._files] == [({}, 2)]
