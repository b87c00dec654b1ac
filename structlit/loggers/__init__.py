"""Where metrics, hyperparameters and images go."""

from structlit.loggers.base import Logger
from structlit.loggers.jsonl import JSONLinesLogger

__all__ = ["JSONLinesLogger", "Logger"]
