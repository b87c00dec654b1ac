"""A file that grows while a run goes on, on storage that cannot append."""

import errno
import os
import threading
import time

from structlit.errors import StorageError, warn
from structlit.storage.location import Location
from structlit.storage.retry import retrying

_UPLOAD_EVERY = 15.0
_PART_SIZE = 256 * 2**10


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

    The newest part is written again with each update until it is full. So an update costs the same however long
    the file is, and the number of parts, which `close` joins, goes by the file's size and not by the run's length.
    """

    def __init__(self, file: Location, patience: float | None, keep: int | None = None) -> None:
        """Open the file, cut to its first `keep` bytes or, with None, to its last whole line."""
        self._file, self._patience = file, patience
        self._unsent = bytearray()
        self._newest_part = b""
        self._has_parts = False
        self._last_warning = float("-inf")
        self._writing = threading.Lock()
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
            _parts(self._file).remove_empty_folder()

    def append(self, text: str) -> None:
        """What cannot be written now is kept, for a later `append`, `flush` or `close`."""
        data = text.encode(errors="backslashreplace")
        self._unsent += data
        self.size += len(data)
        # Not blocking, because a signal handler that prints may have interrupted the holder.
        if not (data and self._file.is_local and self._writing.acquire(blocking=False)):
            return
        try:
            try:
                self._write_local()
                # Not a sum of lengths, because an evaluation in another process may have added lines.
                self.size = self._local.tell()
            finally:
                self._writing.release()
        except OSError as error:
            self._warn(f"Could not write {self._file}: {self._file.describe(error)}")

    def _write_local(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self._local.write(self._unsent[:_PART_SIZE])]
        except OSError as error:
            if error.errno == errno.ESTALE:
                # A stale handle stays stale.
                stale, self._local = self._local, open(self._file.url, "ab", buffering=0)  # noqa: SIM115
                stale.close()
            raise

    def _catch_up(self) -> None:
        with self._writing:
            self._write_local()

    def _warn(self, problem: str) -> None:
        if time.monotonic() - self._last_warning > 600:
            self._last_warning = time.monotonic()
            warn(f"{problem}. The new lines are kept and will be sent later.")

    def flush(self) -> None:
        """Make what has been appended durable, in one attempt. Any thread may call it."""
        with self._sending:
            if self._file.is_local:
                if not self._local.closed:
                    self._catch_up()
                    os.fsync(self._local.fileno())
            elif data := bytes(self._unsent):
                self._has_parts = True
                part = self._newest_part + data
                (_parts(self._file) / f"{self._sent - len(self._newest_part):016d}").replace(part)
                self._newest_part = part if len(part) < _PART_SIZE else b""
                del self._unsent[: len(data)]
                self._sent += len(data)

    def _upload_now_and_then(self) -> None:
        while not self._closed.wait(_UPLOAD_EVERY):
            try:
                retrying(self.flush, "update", self._file, 0)
            except StorageError as error:
                self._warn(str(error))

    def close(self, wait: bool = True) -> None:
        """Store everything. Without `wait`, an outage is not waited out."""
        self._closed.set()
        if self._file.is_local:
            try:
                retrying(self._catch_up, "write", self._file, self._patience if wait else 0)
            finally:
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
