"""A training_step that yields a loss for each of several optimizers."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from structlit import TaskModule
from structlit.errors import ConfigurationError, NonFiniteError, StructlitWarning
from tests.support.killing import dying_at, killed_and_resumed
from tests.support.processes import on_ranks
from tests.support.tasks import assert_same, engine, loader, rows, weights

quiet = partial(engine, enable_checkpointing=False, logger=False, fuse_optimizer=False)


class Cycle(TaskModule):
    """Two generators and two critics. Every loss passes through another optimizer's parameters."""

    def __init__(self, every=1, shared=False, dropout=0.0, repeat=1, boost=1.0):
        super().__init__()
        self.every, self.shared, self.repeat, self.boost = every, shared, repeat, boost
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            self.stem = nn.Sequential(nn.Linear(6, 6), nn.Dropout(dropout))
            sizes = {"there": 6, "back": 6, "near": 1, "far": 1}
            self.nets = nn.ModuleDict({name: nn.Linear(6, size) for name, size in sizes.items()})

    def losses(self, x, step):
        nets = self.nets
        for _ in range(self.repeat):
            fake = nets.there(self.stem(x))
            yield "far", self.boost * (F.softplus(nets.far(fake)) + F.softplus(-nets.far(x))).float().mean()
        yield "near", F.softplus(nets.near(nets.back(self.stem(x)))).float().mean()
        if step % self.every == self.every - 1:
            yield "there", F.softplus(-nets.far(nets.there(self.stem(x)))).float().mean()
        yield "back", F.mse_loss(nets.back(nets.there(self.stem(x))).float(), x)

    def training_step(self, batch, batch_idx):
        for name, loss in self.losses(batch[0], self.global_step):
            self.log(name, loss, on_step=True, on_epoch=True)
            yield name, loss

    def configure_optimizers(self):
        found = {}
        for number, (name, net) in enumerate(self.nets.items()):
            parameters = [*net.parameters(), *(self.stem.parameters() if name == "there" or self.shared else ())]
            kind = partial(torch.optim.SGD, momentum=0.9) if number % 2 else torch.optim.AdamW
            optimizer = kind(parameters, lr=0.02)
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, number + 2, 0.8)
            found[name] = {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
        return found


def plain_loop(model, batches, accumulate=1, clip=None, dtype=None):
    """Each optimizer's sum is kept by hand and without the loss scale, so nothing can leak or go stale."""
    parts = model.configure_optimizers()
    scaler, skipped = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16), 0
    for step, first in enumerate(range(0, len(batches), accumulate)):
        window, sums = batches[first : first + accumulate], {}
        for place, (x, _) in enumerate(window):
            losses = model.losses(x, step)
            while True:
                with torch.autocast("cpu", dtype, enabled=dtype is not None):
                    name, loss = next(losses, (None, None))
                if name is None:
                    break
                optimizer = parts[name]["optimizer"]
                parameters = optimizer.param_groups[0]["params"]
                found = torch.autograd.grad(scaler.scale(loss / len(window)), parameters)
                found = [gradient / scaler.get_scale() for gradient in found]
                sums[name] = [a + b for a, b in zip(sums[name], found, strict=True)] if name in sums else found
                if place == len(window) - 1:
                    for parameter, gradient in zip(parameters, sums.pop(name), strict=True):
                        parameter.grad = gradient * scaler.get_scale()
                    scaler.unscale_(optimizer)
                    skipped += not all(parameter.grad.isfinite().all() for parameter in parameters)
                    if clip:
                        nn.utils.clip_grad_norm_(parameters, clip)
                    scaler.step(optimizer)
                    scaler.update()
        for part in parts.values():
            part["lr_scheduler"]["scheduler"].step()
    return skipped


@pytest.mark.filterwarnings("ignore:Detected call of:UserWarning")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize(
    ("options", "accumulate", "clip"),
    [
        ({}, 1, None),
        ({"every": 5, "dropout": 0.2}, 1, 0.1),
        ({"repeat": 3}, 1, 0.1),
        ({"shared": True}, 1, None),
        ({"every": 2}, 3, None),
        ({"shared": True, "dropout": 0.2}, 3, 0.5),
    ],
    ids=["plain", "left out", "yielded thrice", "shared", "accumulated", "shared and accumulated"],
)
def test_four_optimizers_equal_a_plain_loop_bit_for_bit(precision, options, accumulate, clip):
    # The boost overflows fp16 several times, so the scale falls while the other optimizers hold gradients.
    options = options | {"boost": 64.0 if precision == "16-mixed" else 1.0}
    batches, expected, module = list(loader(80, 4)), Cycle(**options), Cycle(**options)
    torch.manual_seed(5)
    dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(precision)
    skipped = plain_loop(expected, batches, accumulate, clip, dtype)
    assert (skipped > 0) == (precision == "16-mixed")
    torch.manual_seed(5)
    settings = {"precision": precision, "accumulate_grad_batches": accumulate, "gradient_clip_val": clip}
    result = quiet(max_epochs=1, **settings).fit(module, batches)
    assert_same(module, expected)
    assert result.steps == module.global_step == math.ceil(20 / accumulate)


@pytest.mark.filterwarnings("error:Detected call of:UserWarning")
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_fused_kernels_follow_the_unfused_ones(precision):
    modules = [Cycle(every=2, boost=16.0), Cycle(every=2, boost=16.0)]
    for module, fuse in zip(modules, (False, True), strict=True):
        quiet(max_epochs=1, fuse_optimizer=fuse, precision=precision, accumulate_grad_batches=2).fit(
            module, loader(48, 4)
        )
    assert_same(*modules, 1e-6 if precision == "32-true" else 1e-3)


class Pair(TaskModule):
    """Two numbers under SGD at rate 1, and a step that the test gives."""

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.a, self.b = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return (yield from self.step(self, batch, batch_idx))

    def configure_optimizers(self):
        return {"a": torch.optim.SGD([self.a], lr=1.0), "b": torch.optim.SGD([self.b], lr=1.0)}


def fit_pair(step, batches=((1.0,), (2.0,)), **options):
    module = Pair(step)
    quiet(max_epochs=1, **options).fit(module, [torch.tensor(batch) for batch in batches])
    return module.a.item(), module.b.item()


def test_one_loss_gives_no_gradient_to_another_optimizer():
    def step(self, x, _):
        yield "a", self.a + 100 * self.b
        assert self.b.grad is None or self.b.grad == 2
        yield "b", 100 * self.a + 2 * self.b

    assert fit_pair(step) == (-2, -4)
    assert fit_pair(step, accumulate_grad_batches=2, batches=[(1.0,)]) == (-1, -2)


def uneven_step(self, x, batch_idx):
    yield "a", {"loss": self.a * x.mean(), "weight": int(x[0])}
    if x[0] < 3:
        yield "b", self.b * x.mean()


@pytest.mark.parametrize(("ranks", "accumulate"), [(1, 4), (2, 2)])
def test_each_optimizer_averages_over_the_batches_that_gave_it_a_loss(ranks, accumulate):
    batches = [(1.0,), (4.0,), (2.0, 2.0), (3.0,)]
    fit = partial(fit_pair, uneven_step, batches, accumulate_grad_batches=accumulate)
    for a, b in on_ranks(ranks, fit):
        assert (a, b) == pytest.approx((-(1 + 16 + 4 + 9) / 10, -(1 + 2 + 2) / 3))


def test_a_window_whose_last_batch_leaves_an_optimizer_out_still_updates_it():
    assert fit_pair(uneven_step, [(2.0,), (6.0,)], accumulate_grad_batches=2) == pytest.approx((-5, -2))


def spoilt_step(self, x, batch_idx):
    yield "a", self.a * (math.nan if batch_idx == 1 else 1)
    yield "b", self.b * 1
    yield "a", self.a * 10


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_non_finite_loss_raises_or_drops_that_update_alone(precision):
    with pytest.raises(NonFiniteError, match="at step 2"):
        fit_pair(spoilt_step, precision=precision)
    with pytest.warns(StructlitWarning, match="Step 2 was skipped"):
        assert fit_pair(spoilt_step, precision=precision, on_non_finite="skip") == (-21, -2)


def test_hooks_get_each_optimizer_and_the_losses_by_name():
    seen = []

    class Watched(Pair):
        def on_before_optimizer_step(self, optimizer):
            seen.append(self.optimizers().index(optimizer))

        def on_train_batch_end(self, outputs, batch, batch_idx):
            seen.append({name: output["loss"].item() for name, output in outputs.items()})

    def step(self, x, _):
        yield "b", self.b + 3
        yield "a", self.a + 4

    quiet(max_epochs=1).fit(Watched(step), [torch.ones(1)])
    assert seen == [1, 0, {"b": 3, "a": 4}]


def under_no_grad(self, x, _):
    loss = self.a * 1
    with torch.no_grad():
        yield "a", loss


def under_autocast(self, x, _):
    with torch.autocast("cpu"):
        yield "a", self.a * 1


def returns_too(self, x, _):
    yield "a", self.a * 1
    return self.b * 1


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (lambda s, *_: [("aa", s.a * 1)], {}, "loss for 'aa'.*no optimizer of that name. Did you mean 'a'"),
        (lambda s, *_: [s.a * 1], {}, 'yielded a Tensor. Write `yield "name", loss`'),
        (lambda s, *_: [(s.a * 1, "a")], {}, 'Write `yield "name", loss`'),
        (lambda s, *_: [("a", s.b * 1)], {}, "'a' gives none of that optimizer's parameters a gradient"),
        (lambda s, *_: [("a", s.b * 1)], {"precision": "16-mixed"}, "'a' gives none"),
        (lambda s, *_: [("a", s.a.requires_grad_(False) + s.b)], {}, "'a' gives none"),
        (lambda s, *_: [("a", s.a * 1), ("a", s.a * 1)], {"accumulate_grad_batches": 2}, "'a' twice"),
        (under_no_grad, {}, "inside no_grad"),
        (under_autocast, {}, "inside autocast"),
        (returns_too, {}, "also returns a Tensor"),
    ],
)
def test_a_bad_yield_is_refused_with_the_fix(step, options, message):
    with pytest.raises(ConfigurationError, match=message):
        fit_pair(step, **options)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_a_graph_that_an_earlier_yield_used_up_is_explained():
    def step(self, x, _):
        both = (self.a + self.b).exp()
        yield "a", both
        yield "b", both

    with pytest.raises(RuntimeError, match=r"yielded for 'b'.*compute it again"):
        fit_pair(step)


def test_several_optimizers_with_one_returned_loss_are_refused():
    class Returning(Pair):
        def training_step(self, batch, batch_idx):
            return self.a + self.b

    with pytest.raises(ConfigurationError, match="yield 'a', loss"):
        quiet(max_epochs=1).fit(Returning(None), [torch.ones(1)])


def test_a_per_step_scheduler_of_a_named_optimizer_left_on_epochs_is_refused():
    class Forgetful(Pair):
        def configure_optimizers(self):
            found = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.OneCycleLR(found["b"], 0.1, total_steps=50)
            return found | {"b": {"optimizer": found["b"], "lr_scheduler": scheduler}}

    with pytest.raises(ConfigurationError, match=r'OneCycleLR.*"interval": "step"'):
        quiet(max_epochs=1).fit(Forgetful(uneven_step), [torch.ones(1)])


def test_ranks_that_yield_in_different_orders_are_told():
    def step(self, x, _):
        if self.global_rank == 0:
            yield "b", self.b * 1
        yield "a", self.a * 1

    with pytest.raises(ConfigurationError, match="'a' on one rank and 'b' on another"):
        on_ranks(2, partial(fit_pair, step))


def test_a_rank_may_yield_none():
    def step(self, x, _):
        yield "b", self.b * x[0] if self.global_rank else None
        yield "a", self.a * x[0]

    assert on_ranks(2, partial(fit_pair, step)) == [(-1.5, -2)] * 2


CASES = [
    (35, {"every": 2}, {}),
    (38, {"repeat": 2}, {"gradient_clip_val": 0.3}),
    (35, {"shared": True, "every": 2}, {"accumulate_grad_batches": 2}),
    (38, {"shared": True}, {"strategy": "ddp_find_unused_parameters_true", "accumulate_grad_batches": 3}),
]


def fit_cases(name, batch_size):
    found = []
    for number, (samples, options, settings) in enumerate(CASES):
        module, run_dir = Cycle(**options), f"{name}{number}"
        engine(max_epochs=2, run_dir=run_dir, log_every_n_steps=1, enable_checkpointing=False, **settings).fit(
            module, loader(samples, batch_size, shuffle=True)
        )
        found.append(weights(module))
    return found


def test_two_processes_follow_one_through_ragged_tails_and_idle_ranks():
    expected = on_ranks(1, partial(fit_cases, "one", 8))[0]
    first, second = on_ranks(2, partial(fit_cases, "two", 4))
    assert_same(first, second)
    assert_same(first, expected, 1e-5)
    for number in range(len(CASES)):
        for row, expected_row in zip(rows(f"two{number}"), rows(f"one{number}"), strict=True):
            assert row == pytest.approx(expected_row, abs=1e-5)


def train(run_dir, kill_at):
    module = Cycle(every=2, shared=True, dropout=0.2, boost=16.0)
    settings = {"precision": "16-mixed", "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    result = engine(max_epochs=2, run_dir=run_dir, callbacks=dying_at(kill_at), **settings).fit(
        module, loader(51, 4, shuffle=True), ckpt_path="auto"
    )
    return weights(module), result.metrics


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_ends_as_the_uninterrupted_one(ranks):
    expected, expected_metrics = on_ranks(ranks, partial(train, "whole", None))[0]
    for found, metrics in killed_and_resumed(ranks, train, 6):
        assert_same(found, expected)
        assert metrics == expected_metrics


def test_sharded_optimizers_and_synced_batchnorm_follow_one_process():
    def fit(batch_size, **options):
        module = Cycle(every=2)
        module.stem.append(nn.BatchNorm1d(6))
        module.stem[0].bias = None  # Before a BatchNorm its gradient is rounding noise, which Adam would amplify.
        quiet(max_epochs=2, sync_batchnorm=True, **options).fit(module, loader(19, batch_size))
        return weights(module)

    for found in on_ranks(2, partial(fit, 4, strategy="zero")):
        assert_same(found, fit(8), 1e-4)
