"""What the tests of checkpoints share."""

import json
from pathlib import Path

from torch.utils.data import DataLoader

from structlit import Callback, ModelCheckpoint
from tests.support.tasks import Augmented, Classifier, engine, loader, weights


def train(run_dir="run", *callbacks, ckpt_path="auto", steps=12, every=2, module=None, **options):
    """A run with shuffling, dropout, augmentation and a scheduler, of 10 steps an epoch. Returns weights and result."""
    module = module or Classifier(dropout=0.3, schedule=True)
    if not any(isinstance(callback, ModelCheckpoint) for callback in callbacks):
        callbacks = (ModelCheckpoint(every_n_train_steps=every), *callbacks)
    result = engine(
        max_steps=steps, run_dir=run_dir, log_every_n_steps=1, seed=0, callbacks=list(callbacks), **options
    ).fit(module, DataLoader(Augmented(40), batch_size=4, shuffle=True), loader(4, 4), ckpt_path=ckpt_path)
    return weights(module), result


class At(Callback):
    """Calls `action(trainer)` after a step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step == self.step:
            self.action(trainer)


class Steps(Callback):
    """The steps that this call took."""

    def __init__(self):
        self.taken = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.taken.append(trainer.global_step)


def manifest(folder):
    return json.loads((Path(folder) / "manifest.json").read_text())


def saved_steps(parent="run/checkpoints"):
    return sorted(manifest(folder)["step"] for folder in Path(parent).iterdir())


def flip(file, offset=None, bit=1):
    data = bytearray(Path(file).read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= bit
    Path(file).write_bytes(data)


def fill_disk(folder, name="optimizers.pt"):
    """Make the kernel answer a write to this file with ENOSPC."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    (Path(folder) / name).symlink_to("/dev/full")
