"""Promise 1, and what a step does with weights, precision and bad losses."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from structlit import Callback, ModelCheckpoint, TaskModule, seed_everything
from structlit.errors import ConfigurationError, NonFiniteError, StructlitWarning
from structlit.loops.steps import output
from tests.support.inside import call_of
from tests.support.processes import on_ranks
from tests.support.tasks import (
    Augmented,
    Classifier,
    assert_same,
    checkpoint_names,
    engine,
    loader,
    network,
    points,
    rows,
)

AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
TRUE = {"bf16-true": torch.bfloat16, "64-true": torch.float64}


def plain_loop(batches, epochs, precision="32-true", accumulate=1, clip=None, by="norm", device="cpu", fused=None):
    net = network(dropout=0.2).to(device, TRUE.get(precision, torch.float32))
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, fused=fused)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.8)
    scaler = torch.amp.GradScaler(device, enabled=precision == "16-mixed")
    for _ in range(epochs):
        for index, (x, y) in enumerate(batches):
            with torch.autocast(device, AUTOCAST.get(precision), enabled=precision in AUTOCAST):
                loss = F.cross_entropy(net(x.to(device, net[0].weight.dtype)), y.to(device))
            scaler.scale(loss / accumulate).backward()
            if (index + 1) % accumulate == 0:
                scaler.unscale_(optimizer)
                if clip:
                    (nn.utils.clip_grad_norm_ if by == "norm" else nn.utils.clip_grad_value_)(net.parameters(), clip)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                scheduler.step()
    return net


def fitted(batches, epochs, precision="32-true", accumulate=1, clip=None, by="norm", **options):
    module = Classifier(dropout=0.2, schedule=True)
    engine(
        max_epochs=epochs,
        precision=precision,
        accumulate_grad_batches=accumulate,
        gradient_clip_val=clip,
        gradient_clip_algorithm=by,
        **{"fuse_optimizer": False, **options},
    ).fit(module, batches, DataLoader(Augmented(9), batch_size=4))
    return module.net


SOURCES = {
    "list": lambda: list(loader(48, 4)),
    "tensors": lambda: loader(48, 4),
    "augmented": lambda: DataLoader(Augmented(48), batch_size=4),
    "shuffled": lambda: loader(48, 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed", "bf16-true", "64-true"])
@pytest.mark.parametrize("source", SOURCES)
def test_weights_equal_a_plain_loops_bit_for_bit(precision, source):
    choose = random.Random(precision + source).choice
    options = {"accumulate": choose([1, 2, 3]), "clip": choose([None, 0.1]), "by": choose(["norm", "value"])}
    seed_everything(7)
    expected = plain_loop(SOURCES[source](), 3, precision, **options)
    seed_everything(7)
    assert_same(fitted(SOURCES[source](), 3, precision, **options), expected)


def test_a_ragged_last_batch_is_a_plain_loops_too():
    expected = plain_loop(loader(10, 4), 2)
    seed_everything(0)
    assert_same(fitted(loader(10, 4), 2), expected)


def test_the_default_equals_a_loop_with_the_fused_optimizer():
    expected = plain_loop(loader(48, 4), 3, fused=True)
    seed_everything(0)
    assert_same(fitted(loader(48, 4), 3, fuse_optimizer=True), expected)


class Tokens(Classifier):
    """Each batch is one sequence, whose items the loss is the mean of."""

    as_tensor = False

    def training_step(self, batch, batch_idx):
        x, y = batch[0][0], batch[1][0]
        loss = (F.cross_entropy(self(x), y, reduction="none")).sum() / len(y)
        self.log("loss", loss)
        return {"loss": loss, "weight": torch.tensor(len(y)) if self.as_tensor else len(y)}

    def on_before_optimizer_step(self, optimizer):
        self.gradients = [parameter.grad.clone() for parameter in self.parameters()]


def uneven_window(sizes, accumulate, kind, run_dir):
    module, (x, y) = Tokens() if kind != "samples" else Samples(), points(sum(sizes)).tensors
    module.as_tensor = kind in ("tensor", "accelerator")
    batches = list(zip(x.split(sizes), y.split(sizes), strict=True))
    with pytest.MonkeyPatch.context() as patch:
        # The path for counts on a GPU, which never reads them.
        patch.setattr(output, "on_accelerator", lambda tensor: kind == "accelerator")
        engine(accumulate_grad_batches=accumulate, log_every_n_steps=1, run_dir=run_dir).fit(
            module, batches if kind == "samples" else [(x[None], y[None]) for x, y in batches]
        )
    return module.gradients


class Samples(Tokens):
    def training_step(self, batch, batch_idx):
        return super().training_step((batch[0][None], batch[1][None]), batch_idx)["loss"]


@pytest.mark.parametrize("kind", ["samples", "number", "tensor", "accelerator"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_micro_batches_of_2_200_and_17_give_the_joint_gradient(kind, ranks):
    net, (x, y) = network(), points(219).tensors
    loss = F.cross_entropy(net(x), y)
    expected = list(torch.autograd.grad(loss, list(net.parameters())))

    def run():
        return uneven_window([2, 200, 17], 4, kind, "run")

    for gradients in [run()] if ranks == 1 else on_ranks(ranks, run):
        torch.testing.assert_close(gradients, expected, rtol=0, atol=1e-5)
    assert rows("run") == [{"step": 1, "epoch": 0, "loss": pytest.approx(loss.item(), abs=1e-6)}]


@pytest.mark.parametrize("kind", ["number", "tensor"])
def test_a_micro_batch_without_items_leaves_no_trace(kind):
    expected = uneven_window([5, 3], 4, kind, "without")
    torch.testing.assert_close(uneven_window([0, 5, 0, 3], 4, kind, "with"), expected)
    assert rows("with") == rows("without")


class Scalar(TaskModule):
    """Plain SGD on a loss of `weight @ batch`, so that the gradient is the batch."""

    def __init__(self, size=1, lr=0.1):
        super().__init__()
        self.weight, self.lr = nn.Parameter(torch.zeros(size)), lr

    def training_step(self, batch, batch_idx):
        return (self.weight * batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


def test_reported_short_window():
    module = Scalar()
    engine(accumulate_grad_batches=4).fit(module, [torch.ones(1)] * 5)
    assert module.weight.item() == pytest.approx(-0.2)


def test_reported_clipping_after_unscaling():
    module = Scalar(size=2, lr=1.0)
    engine(precision="16-mixed", gradient_clip_val=1.0).fit(module, [torch.tensor([3.0, 4.0])])
    assert module.weight.tolist() == pytest.approx([-0.6, -0.8])


def test_reported_token_counts_across_ranks():
    class Counted(Scalar):
        def training_step(self, batch, batch_idx):
            loss = ((self.weight + 1) * batch).mean()
            self.log("loss", loss)
            return {"loss": loss, "weight": batch.numel()}

    def run():
        module = Counted(lr=1.0)
        result = engine(run_dir="run").fit(module, [torch.tensor([[4.0]]), torch.zeros(1, 3)])
        return result.metrics["loss"], module.weight.item()

    assert on_ranks(2, run) == [(1.0, -1.0)] * 2


def test_none_skips_the_batch_as_continue_would():
    class Picky(Classifier):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx == 1 else loss

    batches, picky, reference = list(loader(12, 4)), Picky(), Classifier()
    result = engine().fit(picky, batches)
    expected = engine().fit(reference, [batches[0], batches[2]])
    assert_same(picky, reference)
    assert result.metrics["loss_epoch"] == expected.metrics["loss_epoch"]


def poisoned(step, value=float("nan")):
    batches = [[x.clone(), y] for x, y in loader(40, 4)]
    batches[step - 1][0][0, 0] = value
    return batches


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_non_finite_loss_names_its_step_and_reaches_no_checkpoint(ranks):
    def run():
        policy = ModelCheckpoint(every_n_train_steps=1, save_top_k=-1, filename="{step}")
        engine(run_dir="run", callbacks=policy).fit(Classifier(), poisoned(4 * ranks))

    with pytest.raises(NonFiniteError, match="at step 4, " + ".*on rank 1" * (ranks > 1)):
        run() if ranks == 1 else on_ranks(ranks, run)
    assert checkpoint_names("run") == ["step=1", "step=2", "step=3"]


@pytest.mark.parametrize("checkpointing", [True, False])
def test_a_non_finite_loss_between_logging_steps_is_still_found(checkpointing):
    with pytest.raises(NonFiniteError, match="at step 7,"):
        engine(enable_checkpointing=checkpointing, log_every_n_steps=1000).fit(Classifier(), poisoned(7))


@pytest.mark.parametrize("checkpointing", [True, False])
def test_a_finite_loss_with_a_non_finite_gradient_is_found(checkpointing, tmp_path):
    class Root(Scalar):
        def training_step(self, batch, batch_idx):
            return self.weight.sqrt().sum()

    with pytest.raises(NonFiniteError, match=r"weight is non-finite .* after step 1"):
        engine(enable_checkpointing=checkpointing).fit(Root(), [torch.ones(1)])
    assert not list(tmp_path.rglob("manifest.json"))


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_skipping_a_non_finite_step_equals_never_having_seen_it(precision):
    def normed():
        module = Classifier()
        module.net.insert(0, nn.BatchNorm1d(6))
        return module

    batches, skipping, reference = poisoned(3), normed(), normed()
    with pytest.warns(StructlitWarning, match="Step 3 was skipped"):
        result = engine(on_non_finite="skip", precision=precision).fit(skipping, batches)
    expected = engine(precision=precision).fit(reference, batches[:2] + batches[3:])
    assert_same(skipping, reference)
    assert result.metrics == expected.metrics


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda loss: loss.item(), "returned a float"),
        (lambda loss: loss.detach(), "has no gradient"),
        (lambda loss: loss.expand(3), r"shape \(3,\)"),
        (lambda loss: {"total": loss}, 'under "loss"'),
        (lambda loss: {"loss": loss, "weight": -1}, "0 or more"),
    ],
)
def test_bad_step_outputs(returned, message):
    class Odd(Classifier):
        def training_step(self, batch, batch_idx):
            return returned(super().training_step(batch, batch_idx))

    with pytest.raises(ConfigurationError, match=message):
        engine().fit(Odd(), loader(8, 4))


class Reads(torch.overrides.TorchFunctionMode):
    """Counts the reads of tensor values made by structlit itself."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__", "numpy", "cpu")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}, {"precision": 16}])
def test_no_value_is_read_between_logging_steps(options):
    reads, counts = Reads(), {}

    class Counter(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            counts[trainer.global_step] = reads.count

    with reads:
        engine(callbacks=Counter(), log_every_n_steps=100, enable_progress_bar=True, max_steps=101, **options).fit(
            Classifier(schedule=True), list(loader(1000, 4))
        )
    assert counts[0] == counts[99] < counts[100]


@pytest.mark.parametrize(("strategy", "collectives"), [("ddp", 1), ("ddp_find_unused_parameters_true", 3)])
def test_an_ordinary_step_has_at_most_one_collective_beside_the_gradients(strategy, collectives):
    """A search for unused parameters adds one for its result, as it does inside torch's DDP."""

    class Counting(Classifier):
        def training_step(self, batch, batch_idx):
            self.counts[self.global_step] = call_of(self.trainer).world.pulse.collectives
            return super().training_step(batch, batch_idx)

    def run():
        module = Counting()
        module.counts = {}
        engine(accumulate_grad_batches=3, strategy=strategy, run_dir="run").fit(module, loader(480, 4))
        return module.counts[15] - module.counts[5]

    assert on_ranks(2, run) == [10 * collectives] * 2


def test_a_gradient_that_is_non_finite_at_every_fp16_scale_stops_the_run():
    class Root(Scalar):
        def training_step(self, batch, batch_idx):
            return self.weight.sqrt().sum()

    with pytest.raises(NonFiniteError, match="By step 50 the fp16 loss scale has collapsed"):
        engine(precision="16-mixed").fit(Root(), [torch.ones(1)] * 200)


def test_a_hook_that_edits_gradients_runs_on_a_rank_without_a_batch():
    class Masked(Scalar):
        def on_after_backward(self):
            self.weight.grad[0] = 0

    def run():
        module = Masked(size=2, lr=1.0)
        engine(run_dir="run").fit(module, [torch.ones(2)] * 3)
        return module.weight.tolist()

    assert on_ranks(2, run) == [[0, -2]] * 2
