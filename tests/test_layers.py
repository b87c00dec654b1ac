import ast
import re
import subprocess
import sys
from pathlib import Path

import structlit

ROOT = Path(structlit.__file__).parent
LAYERS = [
    "_version errors settings progress hparams utils devices distributed storage",
    "protocol task data metrics optim strategies checkpoint loggers launch",
    "run callbacks",
    "loops",
    "engine call",
    "cli __main__",
]
LAYER_OF = {name: number for number, names in enumerate(LAYERS) for name in names.split()}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources():
    files = [file for file in ROOT.rglob("*.py") if file != ROOT / "__init__.py"]
    return [(file, file.relative_to(ROOT).parts[0].removesuffix(".py")) for file in files]


def test_imports_point_down_the_layers():
    upward = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file, part in sources()
        for name in imports(file)
        if name.startswith("structlit.") and LAYER_OF.get(name.split(".")[1], LAYER_OF["engine"]) > LAYER_OF[part]
    ]
    assert upward == []


def test_only_storage_calls_fsspec():
    assert {part for file, part in sources() if any(name.startswith("fsspec") for name in imports(file))} == {"storage"}


def test_only_devices_names_a_kind_of_device():
    kinds = r"\b(is_)?(cuda|cudnn|cublas|nccl|mps|xpu)(\b|_)|torch\.accelerator|get_device_module"
    # `renamed` holds advice for users, and no code for a device.
    others = [file for file, part in sources() if part != "devices" and file.name != "renamed.py"]
    texts = {str(file): re.sub(r"from structlit\.devices\S*", "", file.read_text()) for file in others}
    assert [name for name, text in texts.items() if re.search(kinds, text, re.IGNORECASE)] == []


def test_importing_the_engine_loads_nothing_slow_and_leaves_cuda_alone():
    slow = "torchmetrics fsspec tqdm.std torch._dynamo torch.distributed.tensor wandb mlflow tensorboard PIL"
    code = (
        "import sys, torch; torch.cuda._lazy_init = torch.cuda.init = None;"
        "before = set(sys.modules); from structlit import Engine, TaskModule; Engine();"
        f"print(sorted(set({slow.split()}) & (set(sys.modules) - before)), torch.cuda.is_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[] False"
