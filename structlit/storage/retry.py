"""Waiting out a storage outage."""

import errno
import math
import time
from collections.abc import Callable
from typing import TypeVar

from structlit.errors import StorageError, StructlitError, warn
from structlit.storage.location import Location

T = TypeVar("T")
_LONGEST_PAUSE = 8.0


def retrying(
    action: Callable[[], T],
    verb: str,
    where: Location,
    patience: float | None,
    on_failure: Callable[[], None] | None = None,
) -> T:
    """Repeat `action` with back-off for `patience` seconds (None: for ever), unless waiting cannot help."""
    start, pause = time.monotonic(), 0.25
    limit = math.inf if patience is None else patience
    while True:
        try:
            return action()
        except StructlitError:
            raise
        except Exception as error:
            cause, waited = where.describe(error), time.monotonic() - start
            if _is_lasting(error, where) or waited >= limit:
                tried = f" in {waited:.0f} s of trying" if waited >= 1 else ""
                # A backend's own error can quote credentials, so it is described and not chained.
                raise StorageError(f"Could not {verb} {where}{tried}: {cause}") from None
            if pause == 0.25:
                warn(f"Could not {verb} {where} ({cause}). Trying again for up to {limit:g} s.")
        if on_failure is not None:
            on_failure()
        time.sleep(min(pause, max(limit - waited, 0)))
        pause = min(pause * 2, _LONGEST_PAUSE)


def _is_lasting(error: Exception, where: Location) -> bool:
    if where.is_local:
        # Only a network filesystem recovers by itself.
        return getattr(error, "errno", None) not in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN)
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return True
    return isinstance(error, FileNotFoundError | PermissionError | NotImplementedError | TypeError | MemoryError)
