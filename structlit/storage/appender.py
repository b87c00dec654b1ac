"""A file that grows while a run goes on, on storage that cannot append."""

import os
import threading
import time

from structlit.errors import StorageError, warn
from structlit.storage.location import Location
from structlit.storage.retry import retrying

_UPLOAD_EVERY = 15.0


def read_appended(file: Location) -> bytes:
    """All that an `Appender` has stored, whether or not it was closed."""
    return _read(file)[0]


def _read(file: Location) -> tuple[bytes, list[Location]]:
    """The contents, and the parts that are in them."""
    parts = [_parts(file) / name for name in _parts(file).names() if name.isdecimal()]
    try:
        pieces = [(int(part.name), part.read()) for part in parts]
    except FileNotFoundError:
        # Its writer is joining them.
        return _read(file)
    data = bytearray(file.read() if file.exists() else b"")
    for offset, piece in pieces:
        # A part wins over what an evaluation in another process has added meanwhile.
        if offset <= len(data) and not data.startswith(piece, offset):
            data[offset:] = piece
    return bytes(data), parts


def _parts(file: Location) -> Location:
    return file.parent / f"{file.name}.parts"


class Appender:
    """Appends to a local file directly. For a remote one, a thread uploads what is new as `<name>.parts/<offset>`.

    So an update costs the same however long the file is, and `close` joins the parts.
    """

    def __init__(self, file: Location, patience: float | None, keep: int | None = None) -> None:
        """Open the file, cut to its first `keep` bytes or, with None, to its last whole line."""
        self._file, self._patience = file, patience
        self._unsent = bytearray()
        self._has_parts = False
        self._sending = threading.Lock()
        self._closed = threading.Event()
        self.size = self._sent = retrying(lambda: self._open(keep), "open", file, patience)
        if not file.is_local:
            threading.Thread(target=self._upload_now_and_then, name="structlit-upload", daemon=True).start()

    def _open(self, keep: int | None) -> int:
        stored, parts = _read(self._file)
        data = stored[: stored[:keep].rfind(b"\n") + 1]
        if self._file.is_local:
            os.makedirs(self._file.parent.url, exist_ok=True)
            self._local = open(self._file.url, "ab", buffering=0)  # noqa: SIM115
            if data != stored:
                self._local.truncate(len(data))
        elif parts or data != stored or not data:
            self._store_whole(data, parts)
        return len(data)

    def _store_whole(self, data: bytes, parts: list[Location]) -> None:
        self._file.replace(data)
        for part in parts:
            part.remove()
        if parts and not _parts(self._file).names():
            _parts(self._file).remove_folder()

    def append(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        if self._file.is_local:
            retrying(lambda: self._write_local(data), "write", self._file, 0)
            # Not a sum of lengths, because an evaluation in another process may have added lines.
            self.size = self._local.tell()
        else:
            self._unsent += data
            self.size += len(data)

    def _write_local(self, data: bytes) -> None:
        while data:
            data = data[self._local.write(data) :]

    def flush(self) -> None:
        """Make what has been appended durable, in one attempt. Any thread may call it."""
        with self._sending:
            if self._file.is_local:
                if not self._local.closed:
                    os.fsync(self._local.fileno())
            elif data := bytes(self._unsent):
                self._has_parts = True
                (_parts(self._file) / f"{self._sent:016d}").replace(data)
                del self._unsent[: len(data)]
                self._sent += len(data)

    def _upload_now_and_then(self) -> None:
        last_warning = float("-inf")
        while not self._closed.wait(_UPLOAD_EVERY):
            try:
                retrying(self.flush, "update", self._file, 0)
            except StorageError as error:
                if time.monotonic() - last_warning > 600:
                    last_warning = time.monotonic()
                    warn(f"{error}. The new lines are kept and will be sent later.")

    def close(self, wait: bool = True) -> None:
        """Store everything. Without `wait`, an outage is not waited out."""
        self._closed.set()
        if self._file.is_local:
            with self._sending:
                self._local.close()
            return

        def join() -> None:
            if self._has_parts:
                self.flush()
            with self._sending:
                data, parts = _read(self._file)
                # An attempt that failed late may have stored these lines already.
                rest = b"" if len(data) > self._sent and data.endswith(self._unsent) else self._unsent
                if parts or rest:
                    self._store_whole(data + rest, parts)

        retrying(join, "write", self._file, self._patience if wait else 0)
