"""Code that runs at fixed points of a call."""

from structlit.callbacks.base import Callback
from structlit.callbacks.checkpoint import ModelCheckpoint

__all__ = ["Callback", "ModelCheckpoint"]
