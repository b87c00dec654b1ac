"""Double the resolution of photographs with a GAN: two optimizers, logged images, and the best checkpoint by PSNR.

The two photographs ship with scikit-learn. They are by the Flickr users danielbuechele and vultilion (CC BY 2.0).
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchmetrics.image import PeakSignalNoiseRatio

from structlit import DataModule, Engine, ModelCheckpoint, TaskModule, seed_everything

PATCH = 32


def enlarged(small: Tensor) -> Tensor:
    return F.interpolate(small, scale_factor=2, mode="bicubic")


class SuperResolution(TaskModule):
    def __init__(self, width: int = 32, adversarial_weight: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.generator = nn.Sequential(
            nn.Conv2d(3, width, 5, padding=2),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 12, 3, padding=1),
            nn.PixelShuffle(2),
        )
        self.critic = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=2),
            nn.LeakyReLU(0.2),
            nn.Conv2d(16, 32, 4, stride=2),
            nn.LeakyReLU(0.2),
            nn.Conv2d(32, 1, 3),
        )
        self.psnr, self.bicubic_psnr = PeakSignalNoiseRatio(data_range=1.0), PeakSignalNoiseRatio(data_range=1.0)

    def forward(self, small: Tensor) -> Tensor:
        detail: Tensor = self.generator(small - 0.5)
        return enlarged(small) + detail

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Iterator[tuple[str, Tensor]]:
        small, real = batch
        fake = self(small)
        critic_loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean()
        yield "critic", critic_loss
        # The critic has been updated by now.
        pixel_loss, fooling_loss = F.l1_loss(fake, real), F.softplus(-self.critic(fake)).mean()
        self.log_dict({"train/critic": critic_loss, "train/pixels": pixel_loss, "train/fooling": fooling_loss})
        yield "generator", pixel_loss + self.hparams.adversarial_weight * fooling_loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        small, real = batch
        fake, bicubic = self(small).clamp(0, 1), enlarged(small).clamp(0, 1)
        self.psnr.update(fake, real)
        self.bicubic_psnr.update(bicubic, real)
        self.log_dict({"val/psnr": self.psnr, "val/bicubic_psnr": self.bicubic_psnr}, prog_bar=True)
        if batch_idx == 0:
            self.log_image("bicubic, generated, real", torch.cat([bicubic, fake, real], dim=3))

    def configure_optimizers(self) -> dict[str, Any]:
        return {
            "critic": torch.optim.Adam(self.critic.parameters(), lr=2e-4, betas=(0.5, 0.999)),
            "generator": torch.optim.Adam(self.generator.parameters(), lr=2e-3),
        }


def patches(photos: Tensor, stride: int) -> TensorDataset:
    real = photos.unfold(2, PATCH, stride).unfold(3, PATCH, stride).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    return TensorDataset(F.avg_pool2d(real, 2), real.contiguous())


def photographs() -> DataModule:
    """A strip of rows from each photograph is held out, so that no validation pixel is trained on."""
    photos = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
    above, strip, below = photos.tensor_split([192, 256], dim=2)
    return DataModule.from_datasets(patches(above, 16) + patches(below, 16), patches(strip, PATCH), batch_size=16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--run-dir", help="a path or fsspec URL (default: a new folder in runs/)")
    args = parser.parse_args()

    seed_everything(0)
    best = ModelCheckpoint(monitor="val/psnr", mode="max")
    engine = Engine(max_steps=args.steps, run_dir=args.run_dir, callbacks=best)
    result = engine.fit(SuperResolution(), photographs(), ckpt_path="auto" if args.run_dir else None)
    print(f"images are in {result.run_dir}/images, and the best checkpoint is {result.best_checkpoint}")
    print(f"bicubic PSNR {result.best_metrics['val/bicubic_psnr']:.2f}")
    print(f"best PSNR {result.best_metrics['val/psnr']:.2f}")


if __name__ == "__main__":
    main()
