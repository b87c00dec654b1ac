"""Data modules, and the helper that splits a stream among ranks and workers."""

from structlit.data.module import DataModule
from structlit.data.multi import MultiDataModule
from structlit.data.shard import shard

__all__ = ["DataModule", "MultiDataModule", "shard"]
