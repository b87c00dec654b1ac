"""Train a character-level GPT of 0.8M parameters on any text, and score it on the text's last tenth.

Without --text it learns from the manual pages that ship with Python.
Run it again with the same --run-dir after a kill, and it goes on where it was.
"""

import argparse
import math
from pydoc_data.topics import topics
from typing import Any

import fsspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

from structlit import Engine, ModelCheckpoint, TaskModule, seed_everything

BLOCK, BATCH, WARM_UP = 64, 12, 100
PADDING = -100


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.qkv, self.attention_out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x)).chunk(3, -1)
        )
        x = x + self.attention_out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x))))


class CharGPT(TaskModule):
    def __init__(self, characters: int, steps: int, layers: int = 4, heads: int = 4, width: int = 128) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.tokens, self.positions = nn.Embedding(characters, width), nn.Embedding(BLOCK, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width, bias=False), nn.Linear(width, characters, bias=False)
        self.head.weight = self.tokens.weight
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                # Each layer adds twice to the residual stream, whose variance should not grow with the depth.
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers) if "_out." in name else 0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each character of the windows from those before it."""
        x = self.tokens(windows[:, :-1].clamp(min=0)) + self.positions.weight
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten(), ignore_index=PADDING)

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        loss: Tensor = self(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        self.log("val_loss", self(batch), batch_size=(batch[:, 1:] != PADDING).sum())

    def rate_factor(self, step: int) -> float:
        """Up to 1 in a line, then down to a tenth on a cosine."""
        if step < WARM_UP:
            return (step + 1) / WARM_UP
        return 0.55 + 0.45 * math.cos(math.pi * (step - WARM_UP) / max(self.hparams.steps - WARM_UP, 1))

    def configure_optimizers(self) -> dict[str, Any]:
        groups = [
            {"params": [p for p in self.parameters() if p.ndim == 2], "weight_decay": 0.1},
            {"params": [p for p in self.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.rate_factor(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def loaders(text: str, batch_size: int = BATCH) -> tuple[DataLoader[Any], DataLoader[Any]]:
    """Windows that start anywhere in the first nine tenths, and windows that cover the last tenth once."""
    if len(text) < 10 * BLOCK:
        raise SystemExit(f"The text has {len(text)} characters, but at least {10 * BLOCK} are needed.")
    number = {character: index for index, character in enumerate(sorted(set(text)))}
    train, val = torch.tensor([number[character] for character in text]).tensor_split([len(text) * 9 // 10])
    starts: Any = train.unfold(0, BLOCK + 1, 1)
    whole: Any = F.pad(val, (0, -(len(val) - 1) % BLOCK), value=PADDING).unfold(0, BLOCK + 1, BLOCK)
    return DataLoader(starts, batch_size, sampler=RandomSampler(starts)), DataLoader(whole, 64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="a UTF-8 text file, as a path or URL")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=250, help="steps between checkpoints")
    parser.add_argument("--processes", type=int, help="train on this many CPU processes")
    parser.add_argument("--gpus", type=int, help="train on this many GPUs")
    parser.add_argument("--run-dir", help="a path or fsspec URL (default: a new folder in runs/)")
    args = parser.parse_args()

    text = "".join(topics.values())
    if args.text:
        with fsspec.open(args.text, "rt", encoding="utf-8-sig") as file:
            text = file.read()
    seed_everything(0)
    engine = Engine(
        gpus=args.gpus,
        processes=args.processes,
        run_dir=args.run_dir,
        max_steps=args.steps,
        gradient_clip_val=1.0,
        check_val_every_n_epoch=None,
        callbacks=ModelCheckpoint(every_n_train_steps=args.save_every),
    )
    train, val = loaders(text, max(BATCH // engine.world_size, 1))
    result = engine.fit(CharGPT(len(set(text)), args.steps), train, val, ckpt_path="auto" if args.run_dir else None)
    if engine.is_global_zero:
        print(f"validation loss {result.metrics['val_loss']:.4f}")


if __name__ == "__main__":
    main()
