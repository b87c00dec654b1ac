"""Waiting out a storage outage."""

import errno
import math
import pickle
import time
from collections.abc import Callable
from typing import TypeVar

from structlit.errors import StorageError, StructlitError, warn
from structlit.storage.location import Location

T = TypeVar("T")
_LONGEST_PAUSE = 8.0
FIRST_CONTACT = 15.0
_FIRST_CONTACT_IF_BUSY = 120.0
_BUGS = (NotImplementedError, TypeError, NameError, AssertionError, pickle.PicklingError)
"""Raised by the action itself, and not by storage that is down."""


def retrying(
    action: Callable[[], T],
    verb: str,
    where: Location,
    patience: float | None,
    on_failure: Callable[[Exception], float | None] | None = None,
) -> T:
    """Repeat `action` with back-off for `patience` seconds (None: for ever), unless waiting cannot help.

    The clock starts at the first failure, since a healthy attempt may take any time. `on_failure` hears of each
    failed attempt, and may return another patience.
    """
    start: float | None = None
    pause = 0.25
    limit = math.inf if patience is None else patience
    while True:
        try:
            return action()
        except StructlitError:
            raise
        except Exception as error:
            start = time.monotonic() if start is None else start
            cause, waited = where.describe(error), time.monotonic() - start
            if on_failure is not None and (other := on_failure(error)) is not None:
                limit = other
            if _is_lasting(error, where) or waited >= limit:
                tried = f" in {waited:.0f} s of trying" if waited >= 1 else ""
                # A remote backend's own error can quote credentials, so it is described and not chained.
                raise StorageError(f"Could not {verb} {where}{tried}: {cause}") from (error if where.is_local else None)
            if pause == 0.25:
                warn(f"Could not {verb} {where} ({cause}). Trying again for up to {limit:g} s.")
        time.sleep(min(pause, max(limit - waited, 0)))
        pause = min(pause * 2, _LONGEST_PAUSE)


def first_contact(action: Callable[[], T], verb: str, where: Location) -> T:
    """`retrying` before a run has begun, when a failure is more likely a typo than an outage, unless it says 503."""

    def patience(error: Exception) -> float | None:
        busy = getattr(error, "errno", None) == errno.EBUSY or _status(error) in (429, 503)
        return _FIRST_CONTACT_IF_BUSY if busy else None

    return retrying(action, verb, where, FIRST_CONTACT, patience)


def _status(error: Exception) -> int:
    """The HTTP status, as aiohttp and gcsfs give it."""
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else 0


def _is_lasting(error: Exception, where: Location) -> bool:
    if where.is_local:
        # Only a network filesystem recovers by itself.
        return getattr(error, "errno", None) not in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN)
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return True
    if _status(error) in (400, 401, 403, 405, 410, 507):
        return True
    return isinstance(error, (FileNotFoundError, PermissionError, MemoryError, *_BUGS))
