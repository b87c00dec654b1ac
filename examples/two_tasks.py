"""Two of scikit-learn's data sets share a trunk. two_tasks.yaml drives it; run these from this folder:

    structlit fit --config two_tasks.yaml --then_test
    structlit predict runs/two_tasks

The UCI Wine data is by M. Forina and others. The UCI Breast Cancer Wisconsin (Diagnostic) data is by W. Wolberg,
N. Street and O. Mangasarian.
"""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from structlit import DataModule, TaskModule


class Table(DataModule):
    def __init__(self, name: Literal["wine", "cancer"], batch_size: int = 16) -> None:
        self.save_hyperparameters()

    def setup(self, stage: str) -> None:
        x, y = (load_wine if self.hparams.name == "wine" else load_breast_cancer)(return_X_y=True)
        rest, test = train_test_split(range(len(y)), test_size=0.2, stratify=y, random_state=0)
        train, val = train_test_split(rest, test_size=0.2, stratify=y[rest], random_state=0)
        x = (x - x[train].mean(0)) / x[train].std(0)
        rows = TensorDataset(torch.tensor(x, dtype=torch.float32), torch.tensor(y), torch.arange(len(y)))
        self.train, self.val, self.test = (Subset(rows, part) for part in (train, val, sorted(test)))

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.val, 64)

    def test_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.test, 64)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.test_dataloader()


class SharedTrunk(TaskModule):
    def __init__(self, features: dict[str, int], classes: dict[str, int], width: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.stems = nn.ModuleDict({name: nn.Linear(count, width) for name, count in features.items()})
        self.trunk = nn.Sequential(nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, width), nn.ReLU())
        self.heads = nn.ModuleDict({name: nn.Linear(width, count) for name, count in classes.items()})

    def logits(self, x: Tensor) -> Tensor:
        name = str(self.trainer.dataset_name)
        logits: Tensor = self.heads[name](self.trunk(self.stems[name](x)))
        return logits

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self.logits(batch[0]), batch[1])
        self.log(f"train_loss/{self.trainer.dataset_name}", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("val_loss", F.cross_entropy(self.logits(batch[0]), batch[1]))

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("accuracy", (self.logits(batch[0]).argmax(1) == batch[1]).float().mean())

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> dict[str, Tensor]:
        probability, label = self.logits(batch[0]).softmax(1).max(1)
        return {"row": batch[2], "label": label, "probability": probability}
