"""A task whose logged values are known beforehand."""

import torch

from structlit import Callback, ModelCheckpoint
from tests.support.inside import call_of
from tests.support.tasks import Classifier, engine, loader

ODD = "précision/top1,top5"
PICTURE = torch.arange(3 * 5 * 7, dtype=torch.uint8).reshape(3, 5, 7)


class Counting(Classifier):
    """Logs the square of each step's number, and a picture at step 3."""

    def training_step(self, batch, batch_idx):
        step = self.global_step + 1
        self.log_dict({"square": float(step**2), ODD: step / 4})
        if self.global_step == 3:
            self.log_image("samples/grid", PICTURE)
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])


class Settle(Callback):
    """Waits until all that has been logged is stored, so that a kill is sure to leave steps past the checkpoint."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        call_of(trainer).checkpointer.saver.finish_alone()
        call_of(trainer).loggers.flush()


def fit(logger, *callbacks, module=None, **options):
    """Ten steps into the folder "run", resuming, with a checkpoint at every fourth."""
    options = {"run_dir": "run", "max_steps": 10, "log_every_n_steps": 1, **options}
    trainer = engine(logger=logger, callbacks=[ModelCheckpoint(every_n_train_steps=4), *callbacks], **options)
    trainer.fit(module or Counting(), loader(80, 4), ckpt_path="auto")
    return trainer


SQUARES = [(step, step**2) for step in range(1, 11)]
