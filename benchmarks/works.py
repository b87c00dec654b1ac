"""The models and data that every loop is given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@dataclass
class Work:
    network: Callable[[], nn.Module]
    batches: Callable[[], Iterable[Any]]
    probe: tuple[torch.Tensor, torch.Tensor]
    """The batch on which the trained networks are compared."""
    device: str = "cpu"
    bf16: bool = False

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        return self.network().to(self.device)

    def score(self, net: nn.Module) -> float:
        with torch.no_grad():
            return loss_of(net.cpu(), self.probe).item()


def loss_of(net: Callable[..., torch.Tensor], batch: Any) -> torch.Tensor:
    logits = net(batch[0])
    return (
        F.cross_entropy(logits, batch[1])
        if logits.ndim == 2
        else F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())
    )


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))


def mlp_samples(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """With noisy labels, so that the loss stays away from zero and its slow denormal gradients."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count, 64, generator=generator)
    return x, (x[:, :10] + torch.randn(count, 10, generator=generator)).argmax(1)


def mlp_work(steps: int, device: str = "cpu") -> Work:
    x, y = mlp_samples(32 * steps)
    batches = list(zip(x.split(32), y.split(32), strict=True))
    return Work(mlp, lambda: batches, (x[:8192], y[:8192]), device)


def loader_work(steps: int) -> Work:
    x, y = mlp_samples(32 * steps)

    def batches() -> DataLoader[Any]:
        return DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True, generator=torch.Generator().manual_seed(0))

    return Work(mlp, batches, (x[:8192], y[:8192]))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm, self.qkv = nn.LayerNorm(width, bias=False), nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, bias=False),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """Over 65 tokens. By default it has 0.8M parameters."""

    def __init__(self, layers: int = 4, width: int = 128, heads: int = 4, block: int = 64) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(65, width))
        self.positions = nn.Parameter(0.02 * torch.randn(block, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width, bias=False))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.blocks(F.embedding(tokens, self.tokens) + self.positions) @ self.tokens.T


def gpt_work(steps: int, device: str = "cpu", bf16: bool = False, block: int = 64, **shape: int) -> Work:
    # Each token is the one before plus 0 to 3, which leaves something to learn.
    text = torch.randint(4, (steps, 12, block + 1), generator=torch.Generator().manual_seed(0)).cumsum(-1) % 65
    batches = [(rows[:, :-1].contiguous(), rows[:, 1:].contiguous()) for rows in text]
    return Work(partial(GPT, block=block, **shape), lambda: batches, batches[0], device, bf16)
