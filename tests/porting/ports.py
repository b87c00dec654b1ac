"""Modules as people write them for Lightning. Each function gives a module, its data and its Trainer's arguments."""

import argparse
import copy
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score, MulticlassPrecision

from tests.support.tasks import loader, points


def mlp(inputs=6, outputs=3, width=12):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def loaders(train=32, val=14):
    return {"train_dataloaders": loader(train, 8), "val_dataloaders": loader(val, 4, seed=1)}


def classifier(kit):
    """torchmetrics objects, BatchNorm, a DataModule with a ragged last batch, and a per-epoch scheduler."""

    class Points(kit.DataModule):
        def __init__(self, batch_size=8):
            super().__init__()
            self.save_hyperparameters()

        def setup(self, stage):
            generator = torch.Generator().manual_seed(7)
            self.train_set, self.val_set, self.test_set = random_split(points(56), [30, 15, 11], generator)

        def train_dataloader(self):
            return DataLoader(self.train_set, batch_size=self.hparams.batch_size)

        def val_dataloader(self):
            return DataLoader(self.val_set, batch_size=4)

        def test_dataloader(self):
            return DataLoader(self.test_set, batch_size=4)

        predict_dataloader = test_dataloader

    class Classifier(kit.Module):
        def __init__(self, width=12, lr=0.02):
            super().__init__()
            self.save_hyperparameters()
            self.example_input_array = torch.zeros(2, 6)
            self.net = nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 3))
            self.accuracy = MulticlassAccuracy(3, average="micro")
            metrics = MetricCollection({"f1": MulticlassF1Score(3), "precision": MulticlassPrecision(3)})
            self.val_metrics, self.test_metrics = metrics.clone(prefix="val_"), metrics.clone(prefix="test_")

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, batch_idx):
            x, y = batch
            logits = self(x)
            loss = F.cross_entropy(logits, y)
            self.accuracy(logits, y)
            self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True, sync_dist=True, enable_graph=False)
            self.log("accuracy", self.accuracy, on_step=True, on_epoch=True, metric_attribute="accuracy")
            return loss

        def validation_step(self, batch, batch_idx):
            x, y = batch
            self.val_metrics.update(self(x), y)
            self.log("val_loss", F.cross_entropy(self(x), y), sync_dist_group=None)
            self.log_dict(self.val_metrics)

        def test_step(self, batch, batch_idx):
            self.test_metrics.update(self(batch[0]), batch[1])
            self.log_dict(self.test_metrics)

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return self(batch[0]).softmax(1)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
            return [optimizer], [lr_scheduler.MultiStepLR(optimizer, [1, 2], gamma=0.5)]

    return Classifier(), {"datamodule": Points()}, {"max_epochs": 3}


def autoencoder(kit):
    """Its own loaders, a namespace of hyperparameters, noise in the step, and values gathered for the epoch's end."""

    class Autoencoder(kit.Module):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.encoder, self.decoder = mlp(6, 2 * self.hparams.latent), mlp(self.hparams.latent, 6)
            self.errors = []

        def training_step(self, batch):
            mean, log_variance = self.encoder(batch[0]).chunk(2, dim=1)
            code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
            error = F.mse_loss(self.decoder(code), batch[0])
            divergence = (mean**2 + log_variance.exp() - log_variance - 1).mean() / 2
            self.errors.append(error.detach())
            self.log_dict({"error": error, "divergence": divergence})
            return {"loss": error + self.hparams.beta * divergence, "code": code.detach()}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("largest_code", outputs["code"].abs().max(), on_step=False, on_epoch=True, reduce_fx="max")

        def on_train_epoch_end(self):
            self.log("median_error", torch.stack(self.errors).median())
            self.errors.clear()

        def train_dataloader(self):
            return loader(24, 8)

        def configure_optimizers(self):
            return torch.optim.RMSprop(self.parameters(), lr=0.01)

    return Autoencoder(argparse.Namespace(latent=2, beta=0.1)), {}, {"max_epochs": 3}


def gan(kit):
    """Manual optimization, with toggling, clipping, and a scheduler stepped on the last batch."""

    class GAN(kit.Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator, self.critic = mlp(6, 6), mlp(6, 1)

        def training_step(self, batch, batch_idx):
            real, noise = batch[0], batch[0].flip(0).sin()
            for_generator, for_critic = self.optimizers()
            self.toggle_optimizer(for_generator)
            generator_loss = F.softplus(-self.critic(self.generator(noise))).mean()
            self.manual_backward(generator_loss)
            for_generator.step()
            for_generator.zero_grad()
            self.untoggle_optimizer(for_generator)

            self.toggle_optimizer(for_critic)
            critic_loss = (F.softplus(self.critic(self.generator(noise))) + F.softplus(-self.critic(real))).mean()
            self.manual_backward(critic_loss)
            self.clip_gradients(for_critic, gradient_clip_val=0.1, gradient_clip_algorithm="norm")
            for_critic.step()
            for_critic.zero_grad()
            self.untoggle_optimizer(for_critic)
            self.log_dict({"generator": generator_loss, "critic": critic_loss}, prog_bar=True)
            if self.trainer.is_last_batch:
                self.lr_schedulers().step()

        def configure_optimizers(self):
            optimizers = [torch.optim.Adam(p.parameters(), 0.01, (0.5, 0.99)) for p in (self.generator, self.critic)]
            return optimizers, [lr_scheduler.ExponentialLR(optimizers[1], 0.5)]

    return GAN(), {"train_dataloaders": loader(28, 8)}, {"max_epochs": 3}


def language_model(kit):
    """Tied weights, dict batches, two parameter groups, accumulation, clipping, and warm-up sized by the trainer."""

    class LanguageModel(kit.Module):
        def __init__(self, vocabulary=11, warm_up=0.25, **kwargs):
            super().__init__()
            self.save_hyperparameters()
            self.embedding, self.rnn = nn.Embedding(vocabulary, 8), nn.GRU(8, 8, batch_first=True)
            self.head = nn.Linear(8, vocabulary, bias=False)
            self.head.weight = self.embedding.weight

        def loss(self, tokens):
            logits = self.head(self.rnn(self.embedding(tokens[:, :-1]))[0])
            return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

        def training_step(self, batch, batch_idx):
            self.log("lr", self.trainer.lr_scheduler_configs[0].scheduler.get_last_lr()[0])
            loss = self.loss(batch["tokens"])
            self.log("loss", loss, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("perplexity", self.loss(batch["tokens"]).exp(), batch_size=batch["tokens"].numel())

        def configure_optimizers(self):
            total = self.trainer.estimated_stepping_batches
            warm = int(self.hparams.warm_up * total)
            groups = [
                {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": self.hparams.decay},
                {"params": [p for p in self.parameters() if p.ndim == 1], "weight_decay": 0.0},
            ]
            optimizer = torch.optim.AdamW(groups, lr=0.05)
            scheduler = lr_scheduler.LambdaLR(
                optimizer, lambda step: min((step + 1) / warm, (1 + math.cos(math.pi * step / total)) / 2)
            )
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    texts = [{"tokens": row} for row in torch.randint(11, (31, 7), generator=torch.Generator().manual_seed(0))]
    data = {"train_dataloaders": DataLoader(texts[:24], 4), "val_dataloaders": DataLoader(texts[24:], 4)}
    return LanguageModel(decay=0.1), data, {"max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}


def plateau(kit):
    """A plateau scheduler, and early stopping from `configure_callbacks`."""

    class Regression(kit.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

        def on_train_epoch_start(self):
            self.log("lr", self.optimizers().param_groups[0]["lr"])

        def configure_callbacks(self):
            return kit.EarlyStopping("val_loss", patience=5, min_delta=0.05)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.05)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}

    return Regression(), loaders(), {"max_epochs": 20}


def several_loaders(kit):
    """A dict of training loaders of unequal length, and two validation loaders."""

    class SemiSupervised(kit.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch, batch_idx):
            (x, y), (unlabelled,) = batch["labelled"], batch["unlabelled"]
            entropy = torch.distributions.Categorical(logits=self.net(unlabelled)).entropy().mean()
            loss = F.cross_entropy(self.net(x), y) + 0.1 * entropy
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            hits = (self.net(batch[0]).argmax(1) == batch[1]).float()
            self.log("accuracy", hits.mean())
            self.log(f"hits_{dataloader_idx}", hits.sum(), reduce_fx="sum", add_dataloader_idx=False)

        def configure_optimizers(self):
            return {"optimizer": torch.optim.Adagrad(self.parameters(), lr=0.1)}

    train = {"labelled": loader(12, 4), "unlabelled": DataLoader(TensorDataset(points(40, 2).tensors[0]), 8)}
    data = {"train_dataloaders": train, "val_dataloaders": [loader(10, 4, seed=3), loader(7, 4, seed=4)]}
    return SemiSupervised(), data, {"max_epochs": 3}


def stream(kit):
    """An endless stream, run and validated by steps, with a one-cycle schedule."""

    class Endless(IterableDataset):
        def __iter__(self):
            generator = torch.Generator().manual_seed(5)
            while True:
                x = torch.randn(6, generator=generator)
                yield x, x[:3].argmax()

    class Online(kit.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=self.trainer.max_steps)
            return [optimizer], [{"scheduler": scheduler, "interval": "step", "name": "cycle"}]

    data = loaders() | {"train_dataloaders": DataLoader(Endless(), batch_size=4)}
    return Online(), data, {"max_steps": 12, "val_check_interval": 4, "check_val_every_n_epoch": None}


def custom_hooks(kit):
    """Warm-up in `optimizer_step`, a teacher kept by hooks, batch transforms, and a callback with state that logs."""

    class RunningLoss(kit.Callback):
        def __init__(self):
            self.total = 0.0

        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            self.total += trainer.callback_metrics["loss"].item()

        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            pl_module.log("gradient", pl_module.student[0].weight.grad.norm())

        def on_train_epoch_end(self, trainer, pl_module):
            self.log("total", self.total)

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state_dict):
            self.total = state_dict["total"]

    class Distillation(kit.Module):
        def __init__(self):
            super().__init__()
            self.student = mlp()
            self.teacher = copy.deepcopy(self.student).requires_grad_(False)
            self.seen = 0

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * (1.5 if self.trainer.training else 1.0), batch[1]

        def training_step(self, batch, batch_idx):
            x, y = batch
            self.seen += len(x)
            loss = F.cross_entropy(self.student(x), y) + F.mse_loss(self.student(x), self.teacher(x).detach())
            self.log_dict({"loss": loss, "seen": float(self.seen)})
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", F.cross_entropy(self.teacher(batch[0]), batch[1]))

        def on_before_zero_grad(self, optimizer):
            for kept, live in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                kept.lerp_(live.detach(), 0.25)

        def on_after_backward(self):
            self.student[0].bias.grad.mul_(0.5)

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.step(closure=optimizer_closure)
            for group in optimizer.param_groups:
                group["lr"] = 0.2 * min(1.0, (self.trainer.global_step + 1) / 6) / (1 + epoch + batch_idx / 10)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["seen"] = self.seen

        def on_load_checkpoint(self, checkpoint):
            self.seen = checkpoint["seen"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.student.parameters(), lr=0.01, momentum=0.5)

    return Distillation(), loaders(), {"max_epochs": 3, "callbacks": [RunningLoss()]}


def fine_tuning(kit):
    """Layers built in `configure_model`, a backbone that thaws into a new group, and a metric computed by hand."""

    class Thaw(kit.Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            if trainer.current_epoch == 1:
                pl_module.backbone.requires_grad_(True).train()
                trainer.optimizers[0].add_param_group({"params": pl_module.backbone.parameters(), "lr": 0.003})

    class FineTuned(kit.Module):
        def __init__(self, backbone, classes=3):
            super().__init__()
            self.save_hyperparameters(ignore=["backbone"])
            self.backbone, self.head, self.mean_loss = backbone.requires_grad_(False).eval(), None, MeanMetric()

        def configure_model(self):
            if self.head is None:
                self.head = nn.Linear(8, self.hparams.classes)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.head(self.backbone(batch[0])), batch[1])

        def validation_step(self, batch, batch_idx):
            self.mean_loss.update(F.cross_entropy(self.head(self.backbone(batch[0])), batch[1], reduction="none"))

        def on_validation_epoch_end(self):
            if not self.trainer.sanity_checking:
                self.log("val_loss", self.mean_loss.compute())
            self.mean_loss.reset()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.head.parameters(), lr=0.03)

    module = FineTuned(nn.Sequential(mlp(6, 8), nn.BatchNorm1d(8)))
    options = {"val_check_interval": 0.5, "limit_train_batches": 4, "limit_val_batches": 0.5}
    return module, loaders(48), {"max_epochs": 3, "callbacks": [Thaw()], **options}


def mixed_precision(kit):
    """bfloat16 autocast, clipping by value, chained schedulers, dropout, and bare tensors as batches."""

    class Contrastive(kit.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Dropout(0.2), mlp(6, 4))
            self.log_temperature = nn.Parameter(torch.zeros(()))

        def training_step(self, batch, batch_idx):
            one, other = F.normalize(self.net(batch.repeat(2, 1))).chunk(2)
            labels = torch.arange(len(batch), device=self.device)
            loss = F.cross_entropy(one @ other.T / self.log_temperature.exp(), labels)
            self.log("loss", loss, on_epoch=True)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9, nesterov=True)
            parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 4)]
            scheduler = lr_scheduler.SequentialLR(optimizer, parts, [2])
            return [{"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "epoch"}}]

    options = {"precision": "bf16-mixed", "gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}
    return Contrastive(), {"train_dataloaders": DataLoader(points(18).tensors[0], 6)}, {"max_epochs": 4, **options}


PORTS = [
    classifier,
    autoencoder,
    gan,
    language_model,
    plateau,
    several_loaders,
    stream,
    custom_hooks,
    fine_tuning,
    mixed_precision,
]
