"""inspect, verify, export and plot."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from structlit.cli.main import main
from structlit.cli.plot import draw
from structlit.cli.run_folder import read_curves
from structlit.errors import StructlitWarning
from structlit.storage import Location
from tests.cli.project import HERE, Tied, plain_loop, tied_network
from tests.cli.test_train import best_of, last_weights, logits, loss, shown
from tests.support.processes import on_ranks
from tests.support.tasks import assert_same


def newest(run_dir="run"):
    return max(Path(run_dir, "checkpoints").iterdir(), key=lambda path: (path / "manifest.json").stat().st_mtime_ns)


def write_metrics(folder, rows, tail=""):
    Path(folder).mkdir(parents=True)
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + tail)


def test_inspect_tells_how_a_run_ended(shell):
    shell("fit -c run.yaml")
    facts, scores = json.loads(shell("inspect run --json")), [loss(each, 16, 1) for each in plain_loop()]
    assert facts["status"] == "finished"
    expected = {"last": scores[-1], "min": min(scores), "max": max(scores), "step": 16}
    assert facts["metrics"]["val_loss"] == pytest.approx(expected)
    assert [each["step"] for each in facts["checkpoints"] if each["best"]] == [4 * (scores.index(min(scores)) + 1)]
    assert facts["checkpoints"][0]["files"] == {file.name: file.stat().st_size for file in newest().glob("*.pt")}
    text = shell("inspect run")
    assert all(part in text for part in ("finished (max_epochs)", "16 of 16", newest().name, f"{min(scores):.4f}"[:-1]))
    assert "state.pt" in shell(f"inspect {newest()}") == shell(f"inspect {newest()}/manifest.json")
    assert newest().name in shell("inspect run/checkpoints")

    report = json.loads(Path("run/report.json").read_text())
    Path("run/report.json").write_text(
        json.dumps(report | {"status": "running", "updated": "2020-01-01T00:00:00+00:00"})
    )
    assert "killed (no sign of life since 2020" in shell("inspect run")


def test_inspect_reads_a_run_that_was_cut_short_and_prints_names_as_text(shell):
    write_metrics("cut", [{"step": 1, "é\x1b[2J": 2.0}, {"step": 2, "é\x1b[2J": "nan"}], tail='{"step": 3, "lo')
    assert shell("inspect cut").splitlines()[-1].split() == ["é\\x1b[2J", "nan", "2", "2", "2"]
    write_metrics("bad", [{"step": 1}, ["what"]])
    shell.refuses("inspect bad", "Line 2")


@pytest.mark.parametrize("command", ["inspect", "verify", "export"])
def test_a_wrong_folder_is_named(shell, command):
    shell.refuses(f"{command} absent", "absent does not exist")
    shell.refuses(f"{command} .", "neither a run folder nor a checkpoint")
    shell.refuses(f"{command} run.yaml", "neither a run folder nor a checkpoint")


def test_verify_finds_any_damage_to_any_file(shell):
    shell("fit -c run.yaml")
    assert "3 whole, 0 damaged" in shell("verify run")
    draw = random.Random(0)
    for file in sorted(Path("run/checkpoints").glob("*/*")):
        whole = file.read_bytes()
        flipped = bytearray(whole)
        flipped[draw.randrange(len(whole))] ^= 0x40
        for damage in (flipped, whole[: len(whole) // 2], None):
            file.unlink() if damage is None else file.write_bytes(damage)
            for target in ("run", file.parent):
                outcome = shell.run(f"verify {target}")
                assert outcome.status == 1 and str(file) in outcome.out and "1 damaged" in outcome.out
        file.write_bytes(whole)
    shell("verify run")


def test_an_unfinished_checkpoint_is_no_damage_but_having_none_fails(shell):
    shell("fit -c run.yaml --engine.max_epochs 1")
    Path("run/checkpoints/next").mkdir()
    Path("run/checkpoints/next/UNFINISHED").touch()
    assert "unfinished next" in shell("verify run")
    shutil.rmtree("run/checkpoints")
    outcome = shell.run("verify run")
    assert (outcome.status, "holds no checkpoint" in outcome.out) == (1, True)


def test_export_takes_the_best_the_last_or_a_given_checkpoint(shell):
    shell("fit -c run.yaml")
    history = plain_loop()
    for source, expected in (("run", best_of(history)), ("run --ckpt_path last", history[-1]), (newest(), history[-1])):
        shell(f"export {source}")
        assert_same(load_file("model.safetensors"), expected)
    shell.refuses("export run --weights ema", "no moving average")
    shell.refuses("export run -o run.yaml", ".safetensors")
    (newest() / "state.pt").write_bytes(b"damage")
    shell.refuses("export run --ckpt_path last -o other.safetensors", "state.pt is damaged")
    assert not Path("other.safetensors").exists()


def test_tied_weights_load_strictly_into_a_plain_module(shell):
    shell(f"fit -c run.yaml --model null --model {HERE}.Tied")
    shell("export run --ckpt_path last -o memory://exports/tied.safetensors")
    Path("tied.safetensors").write_bytes(Location.of("memory://exports/tied.safetensors").read())
    plain = nn.ModuleDict({"net": tied_network()})
    plain.load_state_dict(load_file("tied.safetensors"), strict=True)
    assert_same(plain, last_weights("run"))
    assert plain.state_dict().keys() == Tied().state_dict().keys()


def test_export_agrees_with_test_and_predict_on_the_moving_average(shell):
    shell("fit -c run.yaml --engine.callbacks+=EMA --engine.callbacks.decay 0.8")
    shell("export run --ckpt_path last --weights raw -o raw.safetensors")
    assert_same(load_file("raw.safetensors"), plain_loop()[-1])
    shell("export run --ckpt_path last")
    average = load_file("model.safetensors")
    assert loss(average, 20, 2) != pytest.approx(loss(plain_loop()[-1], 20, 2))
    assert shown(shell("test run --ckpt_path last"), "test_loss") == pytest.approx(loss(average, 20, 2))
    shell("predict run --ckpt_path last -o logits.pt")
    torch.testing.assert_close(torch.cat(torch.load("logits.pt")), logits(average, 20, 2))


@pytest.mark.parametrize("strategy", ["fsdp", "zero"])
def test_export_assembles_a_sharded_checkpoint(shell, strategy):
    ema = ["--engine.callbacks+=EMA", "--engine.callbacks.decay=0.8"]
    line = ["fit", "-c", "run.yaml", "--data.batch_size=4", f"--engine.strategy={strategy}", *ema]
    assert on_ranks(2, lambda: main(line)) == [0, 0]
    assert len(list(newest().glob("*.pt"))) > 3
    shell("verify run")
    shell("export run --ckpt_path last --weights raw")
    assert_same(load_file("model.safetensors"), plain_loop()[-1], 1e-5)
    shell(f"fit -c run.yaml --engine.run_dir single {' '.join(ema)}")
    for run_dir in ("run", "single"):
        shell(f"export {run_dir} --ckpt_path last -o {run_dir}.safetensors")
    assert_same(load_file("run.safetensors"), load_file("single.safetensors"), 1e-5)


def test_plot_draws_each_run_in_its_colour(shell):
    write_metrics("a/run", [{"step": step, "epoch": 0, "loss": 1 / step, r"$\bad{$": step} for step in range(1, 99)])
    write_metrics("b/run", [{"step": 1, "loss": 2.0}, {"step": 50, "loss": 1.0}, {"step": 60, "loss": "nan"}])
    assert r"Drew loss, $\bad{$ to" in shell("plot a/run b/run --log -o out/curves.png")
    with Image.open("out/curves.png") as image:
        below_legend = np.asarray(image.convert("RGB"))[image.height // 6 :]
    for colour in ((31, 119, 180), (255, 127, 14)):
        assert (below_legend == colour).all(axis=-1).sum() > 50
    (panel,) = draw({name: read_curves(Location.of(f"{name}/run")) for name in "ab"}, ["loss"], False).axes
    first, second, diverged = panel.lines
    assert first.get_xydata().tolist() == [[step, 1 / step] for step in range(1, 99)]
    assert (list(second.get_xdata()), list(diverged.get_xdata())) == ([1, 50, 60], [60])


def test_plot_chooses_metrics(shell):
    write_metrics("a", [{"step": 0, "val/loss": 1, "val/f1": 0, "loss[0]": 2}])
    with pytest.warns(StructlitWarning, match="no metrics in .*absent"):
        assert "Drew loss[0], val/loss, val/f1 to" in shell("plot a absent -m loss[0] -m 'val/*'")
    shell.refuses("plot a -m val/los", "Did you mean 'val/loss'?")
    shell.refuses("plot absent", "no metrics")
    shell.refuses("plot a -o run.yaml", ".png")
