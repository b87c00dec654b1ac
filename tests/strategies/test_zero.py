import torch

from tests.strategies.jobs import BATCH, Scenarios, Tower, assert_follows, failure, fit, plain_loop, whole_weights
from tests.support.tasks import loader

scenario = Scenarios()


def results(function):
    return scenario.results(function, 3)


class Counting(torch.optim.Optimizer):
    """Its state holds a plain number, and tensors inside a list and a tuple."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                state["recent"] = [*state.get("recent", [])[-1:], parameter.grad.clone()]
                state["first"] = state.get("first", (parameter.grad.clone(), 0.5))
                parameter -= (
                    group["lr"] * (sum(state["recent"]) + state["first"][0] * state["first"][1]) / state["count"]
                )


class Counted(Tower):
    def optimizer(self):
        return Counting(self.parameters())


@scenario
def odd_state():
    fit(Counted(), "zero", max_steps=3, run_dir="run")
    fit(Counted(), "zero", max_steps=6, run_dir="run", ckpt_path="auto")
    return fit(Counted(), "ddp", run_dir="run", ckpt_path="auto")


def test_optimizer_state_that_is_no_tensor_survives_a_resume():
    assert_follows(results(odd_state), plain_loop(Counted()))


class Measured(Tower):
    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def on_train_end(self):
        self.kept = {name: p.numel() for name, p in self.named_parameters() if self.optimizers().state.get(p)}


@scenario
def ownership():
    return fit(module := Measured(), "zero"), module.kept


def test_each_parameters_state_is_on_one_rank_and_the_shares_are_even():
    all_weights, kept = zip(*results(ownership), strict=True)
    assert_follows(all_weights, plain_loop(Measured()))
    assert sorted(name for own in kept for name in own) == sorted(dict(Tower().named_parameters()))
    sizes = [sum(own.values()) for own in kept]
    assert max(sizes) < 1.05 * min(sizes)


class OneTensor(Tower):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False).offset.requires_grad_(True)

    def optimizer(self):
        return torch.optim.AdamW([self.offset], lr=0.1, eps=1e-4)


@scenario
def owning_nothing():
    fit(OneTensor(), "zero", 48, max_steps=3, run_dir="run", precision="16-mixed")
    return fit(OneTensor(), "zero", 48, run_dir="run", ckpt_path="auto", precision="16-mixed")


def test_ranks_that_own_nothing_under_fp16():
    assert_follows(results(owning_nothing), plain_loop(OneTensor(), 48), 5e-3)


class OneCycle(Tower):
    def configure_optimizers(self):
        optimizer = self.optimizer()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=10)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


@scenario
def one_cycle():
    return fit(OneCycle(), "zero")


def test_a_scheduler_that_also_sets_momentum():
    assert_follows(results(one_cycle), plain_loop(OneCycle()))


class Bare(Tower):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()


@scenario
def bare():
    fit(Bare(), "zero", max_steps=3, run_dir="run")
    return fit(Bare(), "zero", max_epochs=1, run_dir="run", ckpt_path="auto")


def test_a_manual_step_on_the_bare_optimizer_is_sharded_too():
    module = Tower()
    optimizer = module.optimizer()
    for batch in loader(49, BATCH):
        optimizer.zero_grad()
        module.loss(batch).backward()
        optimizer.step()
    assert_follows(results(bare), whole_weights(module))


class Joint(Bare):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


@scenario
def joint():
    return failure(fit, Joint(), "zero")


def test_lbfgs_is_refused():
    assert all(message.startswith("ConfigurationError: LBFGS") for message in results(joint))
