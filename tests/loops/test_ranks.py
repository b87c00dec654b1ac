"""Promise 3: any number of processes follows one."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, f1_score, log_loss, roc_auc_score
from torch.utils.checkpoint import checkpoint
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score

from structlit import DataModule
from tests.support.processes import on_ranks
from tests.support.tasks import Classifier, assert_same, engine, loader, network, points, rows, weights


class Scored(Classifier):
    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(3, average="micro")
        self.f1 = MulticlassF1Score(3)
        self.auroc = MulticlassAUROC(3)

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("loss", F.cross_entropy(logits, batch[1]))
        self.log("plain_accuracy", (logits.argmax(1) == batch[1]).float().mean())
        self.log("count", len(logits), reduce_fx="sum")
        for name in ("accuracy", "f1", "auroc"):
            getattr(self, name).update(logits, batch[1])
            self.log(name, getattr(self, name))


def score(samples, batch_size):
    return engine().validate(Scored(), loader(samples, batch_size))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_101_samples_score_as_scikit_learn_does(ranks):
    x, y = points(101).tensors
    probabilities = network()(x).softmax(1).detach().double().numpy()
    probabilities /= probabilities.sum(1, keepdims=True)
    accuracy = accuracy_score(y, probabilities.argmax(1))
    expected = {
        "loss": log_loss(y, probabilities),
        "plain_accuracy": accuracy,
        "count": 101,
        "accuracy": accuracy,
        "f1": f1_score(y, probabilities.argmax(1), average="macro"),
        "auroc": roc_auc_score(y, probabilities, multi_class="ovr"),
    }
    for metrics in on_ranks(ranks, partial(score, 101, 8)):
        assert metrics == pytest.approx(expected, abs=1e-6)


@pytest.mark.filterwarnings("ignore:No .* samples in targets")
def test_2_samples_on_3_processes():
    x, y = points(2).tensors
    probabilities = network()(x).softmax(1).detach().numpy()
    for metrics in on_ranks(3, partial(score, 2, 1)):
        assert metrics == pytest.approx(score(2, 1), abs=1e-6)
        assert metrics["count"] == 2
        assert metrics["loss"] == pytest.approx(log_loss(y, probabilities, labels=[0, 1, 2]), abs=1e-6)
        assert metrics["accuracy"] == accuracy_score(y, probabilities.argmax(1))


def train(run_dir, samples, batch_size, **options):
    module = Classifier(schedule=True)
    engine(max_epochs=3, gradient_clip_val=0.3, run_dir=run_dir, log_every_n_steps=1, **options).fit(
        module, loader(samples, batch_size, shuffle=True), loader(13, 4)
    )
    return weights(module)


@pytest.mark.parametrize("samples", [32, 35, 38], ids=["even", "one rank idle", "ranks unequal"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_two_processes_with_batch_4_follow_one_with_batch_8(samples, accumulate):
    expected = train("one", samples, 8, accumulate_grad_batches=accumulate)
    first, second = on_ranks(2, partial(train, "two", samples, 4, accumulate_grad_batches=accumulate))
    assert_same(first, expected, 1e-5)
    assert_same(first, second)
    for row, expected_row in zip(rows("two"), rows("one"), strict=True):
        assert row == pytest.approx(expected_row, abs=1e-5)


def test_each_rank_resumes_with_its_own_data_modules_state():
    class Counting(DataModule):
        seen = 0

        def train_dataloader(self):
            return loader(16, 2)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.seen += 1 + self.trainer.global_rank
            return batch

        def state_dict(self):
            self.trainer.strategy.barrier()  # Every rank must be asked equally often.
            return {"seen": self.seen}

        def load_state_dict(self, state_dict):
            self.seen = state_dict["seen"]

    def seen(steps):
        data = Counting()
        engine(max_steps=steps, run_dir="run").fit(Classifier(), data, ckpt_path="auto")
        return data.seen

    assert on_ranks(2, lambda: (seen(2), seen(4))) == [(2, 4), (4, 8)]


def test_synced_batchnorm_may_be_recomputed_in_autograds_own_thread():
    """Where a backward pass runs on a GPU."""

    class Recomputed(Classifier):
        automatic_optimization = False

        def __init__(self, threaded):
            super().__init__()
            self.net.insert(1, torch.nn.BatchNorm1d(16))
            self.threaded = threaded

        def training_step(self, batch, batch_idx):
            loss = checkpoint(self.net, batch[0], use_reentrant=False).square().mean()
            with ThreadPoolExecutor(1) as pool:
                pool.submit(loss.backward).result() if self.threaded else loss.backward()

    def gradient(threaded):
        module = Recomputed(threaded)
        engine(sync_batchnorm=True, max_steps=1).fit(module, loader(8, 4))
        return module.net[0].weight.grad

    for threaded, plain in on_ranks(2, lambda: (gradient(True), gradient(False))):
        assert torch.equal(threaded, plain) and plain.any()
