"""The trainer's read-only attributes that the loops do not need, under Lightning's names."""

import math
import os
from types import SimpleNamespace
from typing import Any

import torch

from structlit.errors import ConfigurationError
from structlit.utils.renamed import TRAINER_ATTRIBUTES, explain_lacking

_SETTINGS = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "fast_dev_run",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "log_every_n_steps",
    "num_sanity_val_steps",
    "precision",
)
_WHOLE_BY_DEFAULT = ("val_check_interval", *(f"limit_{kind}_batches" for kind in ("train", "val", "test", "predict")))


class TrainerView:
    """A part of Run. Each attribute is worked out when it is read, and none can be set."""

    @property
    def lightning_module(self: Any) -> Any:
        return self.module

    model = lightning_module

    @property
    def training(self: Any) -> bool:
        return bool(self.stage == "fit" and self.meters is self.train_meters and not self.sanity_checking)

    @property
    def validating(self: Any) -> bool:
        return self.stage in ("fit", "validate") and not self.training and not self.sanity_checking

    @property
    def testing(self: Any) -> bool:
        return bool(self.stage == "test")

    @property
    def predicting(self: Any) -> bool:
        return bool(self.stage == "predict")

    @property
    def evaluating(self: Any) -> bool:
        return bool(self.validating or self.testing or self.sanity_checking)

    @property
    def state(self: Any) -> Any:
        """`fn` is the call, and `stage` what it is doing. Lightning's enums compare equal to these strings."""
        phases = {"sanity_check": self.sanity_checking, "train": self.training, "validate": self.validating}
        return SimpleNamespace(fn=self.stage, stage=next((name for name, on in phases.items() if on), self.stage))

    @property
    def train_dataloader(self: Any) -> Any:
        return self.loaders.get("train")

    @property
    def val_dataloaders(self: Any) -> Any:
        return self.loaders.get("val")

    @property
    def test_dataloaders(self: Any) -> Any:
        return self.loaders.get("test")

    @property
    def predict_dataloaders(self: Any) -> Any:
        return self.loaders.get("predict")

    @property
    def num_training_batches(self: Any) -> Any:
        return _length(self.feed) if hasattr(self, "feed") else math.inf

    @property
    def num_val_batches(self: Any) -> list[Any]:
        return _lengths(self, "fit", "validate")

    @property
    def num_test_batches(self: Any) -> list[Any]:
        return _lengths(self, "test")

    @property
    def num_predict_batches(self: Any) -> list[Any]:
        return _lengths(self, "predict")

    @property
    def is_last_batch(self: Any) -> bool:
        """Whether the epoch's last step has begun."""
        if not hasattr(self, "feed"):
            return False
        if self.feed.length is None:
            raise ConfigurationError(
                "is_last_batch is unknown, because the training loader has no length. Use on_train_epoch_end."
            )
        return bool(self.feed.index >= self.feed.length)

    @property
    def lr_scheduler_configs(self: Any) -> list[Any]:
        return list(self.schedules)

    @property
    def logged_metrics(self: Any) -> dict[str, torch.Tensor]:
        values = self.callback_metrics
        return {n: v for n, v in values.items() if f"{n}_step" not in values and f"{n}_epoch" not in values}

    @property
    def progress_bar_metrics(self: Any) -> dict[str, float]:
        return dict(self.board.bar)

    @property
    def log_dir(self: Any) -> str:
        """The run folder, or the working folder in a call that has none."""
        return os.getcwd() if self.folder is None else str(self.folder.location.url)

    default_root_dir = log_dir

    @property
    def num_devices(self: Any) -> int:
        """The processes on each node."""
        return int(self.world.local_size)

    @property
    def num_nodes(self: Any) -> int:
        return int(self.world.size // self.num_devices)

    @property
    def node_rank(self: Any) -> int:
        return int(self.world.node_rank)

    def print(self: Any, *args: Any, **kwargs: Any) -> None:
        self.display.print(*args, **kwargs)


def _length(feed: Any) -> Any:
    return math.inf if feed.length is None else feed.length


def _lengths(run: Any, *stages: str) -> list[Any]:
    return [_length(feed) for _, feed in run.val_feeds] if run.stage in stages else []


def _setting(name: str, default: Any) -> property:
    return property(lambda run: default if (value := getattr(run.settings, name)) is None else value)


for _name in (*_SETTINGS, *_WHOLE_BY_DEFAULT):
    setattr(TrainerView, _name, _setting(_name, 1.0 if _name in _WHOLE_BY_DEFAULT else None))
explain_lacking(TrainerView, "trainer", TRAINER_ATTRIBUTES)
