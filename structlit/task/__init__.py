"""The base class that users write their training task in."""

from structlit.task.module import TaskModule

__all__ = ["TaskModule"]
