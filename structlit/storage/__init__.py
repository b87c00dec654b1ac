"""Every fsspec call."""

from structlit.storage.appender import Appender, read_appended
from structlit.storage.location import Location, redact
from structlit.storage.retry import first_contact, retrying

__all__ = ["Appender", "Location", "first_contact", "read_appended", "redact", "retrying"]
