"""Every fsspec call."""

from structlit.storage.appender import Appender, read_appended
from structlit.storage.location import Location, names_a_secret, redact
from structlit.storage.retry import first_contact, retrying

__all__ = ["Appender", "Location", "first_contact", "names_a_secret", "read_appended", "redact", "retrying"]
