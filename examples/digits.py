"""Train a small convolutional network on scikit-learn's handwritten digits.

The data is the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
Run it again with the same --run-dir after a kill, and it goes on where it was.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from structlit import DataModule, Engine, TaskModule, seed_everything


class DigitClassifier(TaskModule):
    def __init__(self, width: int = 32, lr: float = 5e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.25),
            nn.Linear(width * 16, 10),
        )
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        images, labels = batch
        loss = F.cross_entropy(self.net(images), labels)
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        self.score(batch, "val")

    def test_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        self.score(batch, "test")

    def score(self, batch: list[torch.Tensor], split: str) -> None:
        images, labels = batch
        logits = self.net(images)
        self.accuracy.update(logits, labels)
        self.log(f"{split}/loss", F.cross_entropy(logits, labels))
        self.log(f"{split}/accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def digits(batch_size: int) -> DataModule:
    """70% to train on, 10% to choose the best checkpoint by, and 20% that only the final test sees."""
    data = load_digits()
    images, labels = torch.tensor(data.images / 16, dtype=torch.float32).unsqueeze(1), torch.tensor(data.target)
    rest, test = train_test_split(range(len(labels)), test_size=0.2, stratify=data.target, random_state=0)
    train, val = train_test_split(rest, test_size=0.125, stratify=data.target[rest], random_state=0)
    splits = [TensorDataset(images[rows], labels[rows]) for rows in (train, val, test)]
    return DataModule.from_datasets(splits[0], splits[1], splits[2], batch_size=batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, help="train on this many CPU processes")
    parser.add_argument("--gpus", type=int, help="train on this many GPUs")
    parser.add_argument("--run-dir", help="a path or fsspec URL (default: a new folder in runs/)")
    parser.add_argument("--epochs", type=int, default=15)
    args = parser.parse_args()

    seed_everything(0)
    engine = Engine(gpus=args.gpus, processes=args.processes, run_dir=args.run_dir, max_epochs=args.epochs)
    model, data = DigitClassifier(), digits(batch_size=max(48 // engine.world_size, 1))
    engine.fit(model, data, ckpt_path="auto" if args.run_dir else None)
    metrics = engine.test(model, data, ckpt_path="best")
    if engine.is_global_zero:
        print(f"test accuracy {metrics['test/accuracy']:.4f}")


if __name__ == "__main__":
    main()
