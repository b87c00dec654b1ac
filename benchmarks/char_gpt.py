"""The character-level GPT example, beside a plain loop over the same module and loader."""

import tempfile
from itertools import islice
from pydoc_data.topics import topics
from typing import Any

import torch

from benchmarks.harness import Tick, check_same_loss, in_turns, print_table
from examples.char_gpt import CharGPT, loaders
from structlit import Engine

TEXT, STEPS = "".join(topics.values()), 2 * 63 + 1


def build(tick: Tick) -> Any:
    torch.manual_seed(0)
    module = CharGPT(len(set(TEXT)), STEPS)
    module.register_forward_pre_hook(lambda module, _: tick() if torch.is_grad_enabled() else None)
    return module


@torch.no_grad()
def score(module: CharGPT) -> float:
    return module(next(iter(loaders(TEXT)[1]))).item()


def plain(tick: Tick) -> float:
    module = build(tick)
    configured = module.configure_optimizers()
    for batch in islice(loaders(TEXT)[0], STEPS):
        configured["optimizer"].zero_grad()
        module(batch).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        configured["optimizer"].step()
        configured["lr_scheduler"]["scheduler"].step()
    return score(module)


def structlit(tick: Tick) -> float:
    module = build(tick)
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(gpus=0, max_steps=STEPS, gradient_clip_val=1.0, run_dir=folder, enable_progress_bar=False)
        engine.fit(module, loaders(TEXT)[0])
    return score(module)


if __name__ == "__main__":
    times, losses = in_turns({"plain loop": plain, "structlit": structlit}, 2, 3)
    print_table("A step of examples/char_gpt.py", times, "plain loop", losses)
    check_same_loss(losses, 0.1)
