"""The package as users get it: installed from a wheel or a git URL, outside the checkout."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import distribution, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
EXTRAS = ("cli", "examples")
pytestmark = [pytest.mark.integration, pytest.mark.slow]

TYPED_CALLBACK = """
from structlit import Callback, TaskModule
from structlit.callbacks import Trainer


class Stopper(Callback):
    def on_validation_end(self, trainer: Trainer, pl_module: TaskModule) -> None:
        trainer.should_stop = trainer.callback_metrics["loss"].item() < 1 / trainer.global_step
"""


def call(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of what the package is built from, as a git repository."""
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "structlit", folder / "structlit", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    call("git", "init", "--quiet", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "All", cwd=folder)
    return folder


def link_declared(packages):
    """Link in what structlit declares, and nothing else. That saves installing torch again."""
    waiting, seen = [("structlit", extra) for extra in ("", *EXTRAS)], set()
    while waiting:
        seen.add(entry := waiting.pop())
        for needed in map(Requirement, requires(entry[0]) or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": entry[1]}):
                waiting += {(needed.name, extra) for extra in ("", *needed.extras)} - seen
    for package in map(distribution, {name for name, _ in seen} - {"structlit"}):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_the_example_and_the_command_line(route, source, tmp_path):
    target = f"git+file://localhost{source}"  # Older pips refuse this URL without a host.
    if route == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (wheel,) = tmp_path.glob("*.whl")
        target = wheel.as_uri()
        files = {path.relative_to(ROOT).as_posix() for path in (ROOT / "structlit").rglob("*.py")}
        assert {n for n in zipfile.ZipFile(wheel).namelist() if "dist-info" not in n} == {*files, "structlit/py.typed"}

    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    link_declared(*home.glob("lib/*/site-packages"))
    call(sys.executable, "-m", "pip", "--python", python, "install", f"structlit[{','.join(EXTRAS)}] @ {target}")
    shutil.rmtree(source)
    assert call(python, "-c", "import structlit; print(structlit.__file__)").startswith(str(home))

    shutil.copy(ROOT / "examples" / "digits.py", tmp_path)
    assert call(python, "digits.py", "--epochs", 1, "--run-dir", "run").splitlines()[-1].startswith("test accuracy")
    assert "finished" in call(home / "bin" / "structlit", "inspect", "run")
    call(python, "-m", "structlit", "verify", "run")
    if route == "wheel":
        for name in ("two_tasks.py", "two_tasks.yaml"):
            shutil.copy(ROOT / "examples" / name, tmp_path)
        call(home / "bin" / "structlit", "fit", "--config", "two_tasks.yaml", "--engine.max_epochs", 1)
        call(home / "bin" / "structlit", "plot", "runs/two_tasks")
        assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_oldest_versions_that_are_tested_are_the_ones_declared():
    declared = {each.name: str(each.specifier) for each in map(Requirement, requires("structlit")) if each.specifier}
    lines = (ROOT / "requirements" / "oldest.txt").read_text().split("\n\n")[0].splitlines()[1:]
    assert declared == {name: f">={version.removesuffix('.0')}" for name, version in (x.split("==") for x in lines)}


def test_users_code_type_checks_and_a_wrong_argument_does_not(tmp_path):
    (tmp_path / "wrong.py").write_text('from structlit import Engine\n\nEngine(max_epochs="3").fit("module")\n')
    (tmp_path / "right.py").write_text(TYPED_CALLBACK)
    examples = [ROOT / "examples" / f"{name}.py" for name in ("digits", "char_gpt", "super_resolution", "two_tasks")]
    # From the root, with the project's settings, so that the linter's cache serves.
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *tmp_path.glob("*.py"), *examples], capture_output=True, text=True, cwd=ROOT
    )
    errors = [line for line in done.stdout.splitlines() if ": error:" in line]
    assert len(errors) == 2 and all("wrong.py:3" in line and "[arg-type]" in line for line in errors), done.stdout
