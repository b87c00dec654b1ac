"""The commands, their options and their exit statuses."""

import argparse
import importlib.util
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from structlit._version import __version__
from structlit.cli.parser import Override, split_overrides
from structlit.errors import ConfigurationError, StructlitError, suggest

_CALLS = {
    "fit": "train a module",
    "resume": "go on with a run, from its folder alone",
    "validate": "score a checkpoint on the validation data",
    "test": "score a checkpoint on the test data",
    "predict": "run a checkpoint over the prediction data",
}
_TOOLS = {
    "inspect": "show a run's status, checkpoints and metrics",
    "verify": "check every checksum, and exit with 1 on damage",
    "export": "write a checkpoint's weights as a safetensors file",
    "plot": "draw the curves of one or more runs to a PNG",
}
_NEEDS = {"export": ["safetensors"], "plot": ["matplotlib"]} | {name: ["jsonargparse", "yaml"] for name in _CALLS}
_CONFIG_HELP = """\
a config:
  seed_everything: 0
  model: {class_path: tasks.Classifier, init_args: {width: 64}}
  data: {class_path: tasks.Digits}
  optimizer: {class_path: AdamW, init_args: {lr: 1e-3}}
  lr_scheduler: {class_path: StepLR, init_args: {step_size: 5}}
  engine: {max_epochs: 10, run_dir: runs/first}

any key can be set or overridden by its dotted name:
  --model.width 128  --engine.gpus=8  --ckpt_path best  --engine.callbacks+=EMA

The classes that a config names are imported, so run only configs that you trust."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        self.flags: list[str] = []

    def option(self, *flags: str, **options: Any) -> None:
        self.flags += flags
        self.add_argument(*flags, **options)

    def error(self, message: str) -> NoReturn:
        raise ConfigurationError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. An exception of the user's own code passes through."""
    try:
        return _run(*_parse(list(sys.argv[1:] if argv is None else argv)))
    except StructlitError as error:
        print(f"structlit: {type(error).__name__}: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigurationError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parse(words: list[str]) -> tuple[argparse.Namespace, list[Override]]:
    parser, commands = _parsers()
    if not words or words[0].startswith("-"):
        parser.parse_args(words[:1] or ["--help"])
    if words[0] not in commands:
        raise ConfigurationError(f"There is no command {words[0]!r}. {suggest(words[0], commands)}")
    command = commands[words[0]]
    rest, overrides = split_overrides(words[1:], command.flags) if words[0] in _CALLS else (words[1:], [])
    arguments, unknown = command.parse_known_args(rest, argparse.Namespace(command=words[0]))
    if unknown:
        flag = unknown[0].partition("=")[0]
        fix = suggest(flag, command.flags) if flag.startswith("-") else f"See `{command.prog} --help`."
        raise ConfigurationError(f"{words[0]} does not take {flag!r}. {fix}")
    return arguments, overrides


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="structlit", description="Train from a config file, and examine runs.")
    parser.add_argument("--version", action="version", version=f"structlit {__version__}")
    group = parser.add_subparsers(title="commands", metavar="COMMAND")
    commands = {
        name: group.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        for name, text in (_CALLS | _TOOLS).items()
    }
    for name in _CALLS:
        command = commands[name]
        command.epilog = _CONFIG_HELP
        command.set_defaults(run_dir=None, then_test=False)
        if name != "fit":
            needed = None if name == "resume" else "?"
            command.add_argument("run_dir", nargs=needed, metavar="RUN_DIR", help="take the config that fit stored")
        command.option("-c", "--config", action="append", default=[], help="a YAML or JSON file; later ones win")
        command.option("--print_config", action="store_true", help="print it resolved, and exit")
    for name in ("fit", "resume"):
        commands[name].option("--then_test", action="store_true", help="then test the best checkpoint")
    commands["predict"].option("-o", "--output", help="a path or URL that ends in .jsonl, .json, .csv or .pt")

    for name in ("inspect", "verify", "export"):
        commands[name].add_argument("source", metavar="RUN_DIR_OR_CHECKPOINT")
    commands["inspect"].option("--json", action="store_true", help="print JSON, for scripts")
    export, plot = commands["export"], commands["plot"]
    export.option("-o", "--output", default="model.safetensors", help="a path or URL (default: %(default)s)")
    export.option("--ckpt_path", choices=["best", "last"], help="of a run (default: best, else last)")
    export.option("--weights", choices=["ema", "raw"], help="(default: ema if the checkpoint has an average)")
    plot.add_argument("runs", nargs="+", metavar="RUN_DIR")
    plot.option("-o", "--output", default="curves.png", help="a path or URL (default: %(default)s)")
    plot.option("-m", "--metric", action="append", default=[], help="a name, or a pattern such as 'val*'; repeatable")
    plot.option("--log", action="store_true", help="a logarithmic y axis")
    for command in commands.values():
        command.option("--storage_options", metavar="JSON", help="for the fsspec filesystem")
    return parser, commands


def _run(arguments: argparse.Namespace, overrides: list[Override]) -> int:
    name = arguments.command
    if missing := [package for package in _NEEDS.get(name, []) if importlib.util.find_spec(package) is None]:
        raise ConfigurationError(f"{name} needs {missing[0]}, which is missing. Install structlit's cli extra.")
    from structlit.cli.run_folder import storage_options

    options = storage_options(arguments.storage_options)
    if name in _CALLS:
        from structlit.cli.config import gather

        # Before torch, so that a malformed file is refused at once.
        config = gather(arguments, overrides, options)
        from structlit.cli.train import call

        call(arguments, config)
    elif name == "export":
        from structlit.cli.export import export

        export(arguments.source, arguments.output, arguments.ckpt_path, arguments.weights, options)
    elif name == "plot":
        from structlit.cli.plot import plot

        plot(arguments.runs, arguments.output, arguments.metric, arguments.log, options)
    else:
        return _report(arguments, options)
    return 0


def _report(arguments: argparse.Namespace, options: dict[str, Any]) -> int:
    from structlit.cli.inspection import inspect
    from structlit.cli.verify import verify

    try:
        if arguments.command == "verify":
            return 0 if verify(arguments.source, options) else 1
        inspect(arguments.source, options, arguments.json)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would flush into the same pipe again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13
    return 0
