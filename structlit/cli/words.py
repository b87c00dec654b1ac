"""The marks that a config carries between being read and being checked."""

from typing import Any

from structlit.cli.config_file import parse
from structlit.errors import ConfigurationError

CLASS_PATH = "class_path"
INHERITED = object()
"""The key for the arguments that were given to a class which an override has replaced."""


class Word(str):
    """A value from the command line, which stays text if its argument takes only text: `--engine.run_dir 2024`."""

    @property
    def meaning(self) -> Any:
        if not self or any(character.isspace() for character in self):
            return str(self)
        try:
            value = parse(str(self), "")
        except ConfigurationError:
            return str(self)
        if isinstance(value, str) and self[0] in "'\"":
            return value
        is_null = value is None and self.lower() in ("null", "~")
        return value if is_null or isinstance(value, int | float) else str(self)


def plain(value: Any) -> Any:
    """`value`, with each Word read as YAML reads it."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.meaning if isinstance(value, Word) else value
