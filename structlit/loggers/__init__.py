"""Where metrics, hyperparameters and images go."""

from structlit.loggers.base import Logger
from structlit.loggers.csv import CSVLogger
from structlit.loggers.jsonl import JSONLinesLogger
from structlit.loggers.mlflow import MLFlowLogger
from structlit.loggers.tensorboard import TensorBoardLogger
from structlit.loggers.wandb import WandbLogger

__all__ = ["CSVLogger", "JSONLinesLogger", "Logger", "MLFlowLogger", "TensorBoardLogger", "WandbLogger"]
