"""Every fsspec call."""

from structlit.storage.appender import Appender, read_appended
from structlit.storage.location import Location, redact
from structlit.storage.retry import retrying

__all__ = ["Appender", "Location", "read_appended", "redact", "retrying"]
