"""Picking `--dotted.key value` out of a command line."""

from collections.abc import Sequence
from dataclasses import dataclass

from structlit.errors import ConfigurationError, nearest

SECTIONS = ("seed_everything", "model", "data", "optimizer", "lr_scheduler", "engine", "ckpt_path", "then_test")
"""The top-level keys of a config."""


@dataclass(frozen=True)
class Override:
    path: tuple[str, ...]
    text: str
    appends: bool = False


def split_overrides(words: Sequence[str], flags: Sequence[str]) -> tuple[list[str], list[Override]]:
    """The words that are left for the command's own `flags`, and the overrides in their order."""
    rest, overrides, pending = [], [], list(words)
    while pending:
        word = pending.pop(0)
        flag, equals, text = word.partition("=")
        if not flag.startswith("--") or flag in (*flags, "--help", "--"):
            rest.append(word)
            continue
        section, *path = flag[2:].removesuffix("+").split(".")
        if section not in (*SECTIONS, "trainer"):
            match = nearest(section, [*SECTIONS, *(name[2:] for name in flags)], cutoff=0.7)
            fix = f"Did you mean '--{match}'?" if match else f"Name its section too, as in --engine.{section}."
            raise ConfigurationError(f"{flag!r} is no option or config key. {fix}")
        if not equals:
            if not pending or pending[0].startswith("--"):
                raise ConfigurationError(f"{flag} needs a value, as in {flag}=true or {flag}=3.")
            text = pending.pop(0)
        path = [part for part in path if part != "init_args"]
        overrides.append(Override(("engine" if section == "trainer" else section, *path), text, flag.endswith("+")))
    return rest, overrides
