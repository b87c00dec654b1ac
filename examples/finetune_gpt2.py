"""Fine-tune a pretrained Hugging Face language model on paragraphs of very different lengths.

Each micro-batch returns its count of tokens as "weight", so every token of an accumulation window counts alike.
Without --text it learns from the manual pages that ship with Python. It needs the transformers package.
Afterwards, `structlit export RUN_DIR` writes the weights as safetensors.
"""

import argparse
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import fsspec
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from structlit import DataModule, Engine, TaskModule, seed_everything


class LanguageModel(TaskModule):
    def __init__(self, name: str = "distilbert/distilgpt2", lr: float = 5e-5) -> None:
        super().__init__()
        self.save_hyperparameters()
        # It loads in eval mode, and the Engine keeps each submodule's mode.
        self.model: Any = AutoModelForCausalLM.from_pretrained(name).train()

    def score(self, batch: Any, name: str) -> dict[str, Tensor]:
        logits = self.model(**batch).logits
        real = batch["attention_mask"][:, 1:].bool()
        targets = batch["input_ids"][:, 1:].masked_fill(~real, -100)
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten())
        self.log(name, loss)
        return {"loss": loss, "weight": real.sum()}

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        return self.score(batch, "train_loss")

    def validation_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        return self.score(batch, "val_loss")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


def paragraphs(text: str, model: str, held_out: int) -> DataModule:
    parts = list(dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n") if len(part.split()) > 4))
    if len(parts) <= held_out:
        raise SystemExit(f"The text has {len(parts)} paragraphs, but more than {held_out} are needed.")
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    encode = partial(tokenizer, padding=True, truncation=True, max_length=64, return_tensors="pt")
    return DataModule.from_datasets(parts[:-held_out], parts[-held_out:], batch_size=2, collate_fn=encode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", help="a UTF-8 text file, as a path or URL")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--held-out", type=int, default=32, help="paragraphs at the text's end to validate on")
    parser.add_argument("--run-dir", help="a path or fsspec URL (default: a new folder in runs/)")
    args = parser.parse_args()

    text = "\n\n".join(topics.values())
    if args.text:
        with fsspec.open(args.text, "rt", encoding="utf-8-sig") as file:
            text = file.read()
    seed_everything(0)
    module, data = LanguageModel(args.model), paragraphs(text, args.model, args.held_out)
    before = Engine().validate(module, data, verbose=False)["val_loss"]
    engine = Engine(
        max_steps=args.steps,
        accumulate_grad_batches=4,
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        run_dir=args.run_dir,
    )
    result = engine.fit(module, data, ckpt_path="auto" if args.run_dir else None)
    print(f"validation loss {before:.4f} before, {result.metrics['val_loss']:.4f} after")


if __name__ == "__main__":
    main()
