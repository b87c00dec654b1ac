"""What the loggers that write files of their own share."""

import hashlib
import json
import re

from structlit.loggers.builtin import FolderLogger
from structlit.storage import Appender, retrying
from structlit.utils.types import StateDict


class FileLogger(FolderLogger):
    """A logger of ours that keeps one growing file, with `hparams.json` beside it."""

    _file: Appender | None = None
    _TRANSIENT: tuple[str, ...] = (*FolderLogger._TRANSIENT, "_file")

    def _from_the_start(self, state: StateDict | None) -> bool:
        """Whether to drop what is there. A folder with a chosen version may hold another run's rows."""
        return state == {} and self._version is None and not (self._context and self._context.never_trained)

    def _write_hparams(self, params: dict[str, object]) -> None:
        if self._context and (folder := self._folder(self._context)):
            file, text = folder / "hparams.json", json.dumps(params, indent=1) + "\n"
            retrying(lambda: file.replace(text.encode()), "write", file, self._context.patience)

    def _flush(self) -> None:
        if file := self._file:
            file.flush()

    def _end(self, status: str) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close(wait=status != "failed")


def image_file(name: str, step: int) -> str:
    """A file name of its own for each name, whatever that holds."""
    safe = re.sub(r"[^\w-]", "_", name)[:50]
    mark = "" if safe == name else "-" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return f"{safe}{mark}-step{step:08d}.png"
