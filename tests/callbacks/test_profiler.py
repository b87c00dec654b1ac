import json
import pickle

import pytest
import torch

from structlit.callbacks import Profiler
from structlit.errors import ConfigurationError, StructlitWarning
from structlit.storage import Location
from tests.support.processes import on_ranks
from tests.support.tasks import Classifier, assert_same, engine, loader

PHASES = ("data", "forward", "backward", "optimizer", "validation")
STEP = ["data", "forward", "backward", "optimizer"]


def fit(profiler, module=None, run_dir="run", **options):
    module = module or Classifier(dropout=0.2)
    trainer = engine(run_dir=run_dir, callbacks=profiler, **{"max_epochs": 2, "seed": 0, **options})
    trainer.fit(module, loader(16, 4, shuffle=True), loader(8, 4), ckpt_path="auto")
    return module


def trace(name, run_dir="run"):
    """The labelled phases in order, and a function that gives the phases in which an operation ran."""
    events = json.loads((Location.of(run_dir) / "profile" / f"{name}.json").read())["traceEvents"]
    labels = sorted((event for event in events if event["name"] in PHASES), key=lambda event: event["ts"])

    def phases_of(operation):
        starts = [event["ts"] for event in events if operation in event["name"]]
        return {label["name"] for label in labels for ts in starts if label["ts"] <= ts <= label["ts"] + label["dur"]}

    return [label["name"] for label in labels], phases_of


@pytest.mark.parametrize("run_dir", ["run", "memory://profiler/run"])
def test_the_trace_has_the_chosen_steps_with_each_operation_in_its_phase(run_dir):
    assert_same(fit(profiler := Profiler(skip=2, steps=3), run_dir=run_dir), fit(None, run_dir="plain"))
    folder = Location.of(run_dir) / "profile"
    assert folder.names() == ["steps-3-5-rank-0.json", "steps-3-5-rank-0.txt"]
    phases, phases_of = trace("steps-3-5-rank-0", run_dir)
    assert phases == [*STEP, *STEP, "data", "validation", *STEP, "data"]
    assert phases_of("aten::stack") >= {"data"} and phases_of("aten::linear") == {"forward", "validation"}
    assert phases_of("AddmmBackward") == {"backward"} and phases_of("Optimizer.step") == {"optimizer"}
    assert b"aten::addmm" in (folder / "steps-3-5-rank-0.txt").read() and pickle.loads(pickle.dumps(profiler)).skip == 2


def test_several_optimizers_and_accumulation_are_labelled_too():
    class Two(Classifier):
        def training_step(self, batch, batch_idx):
            for name in "ab":
                yield name, torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return {name: torch.optim.SGD(self.net[i].parameters(), lr=0.1) for name, i in (("a", 0), ("b", 3))}

    fit(Profiler(skip=0, steps=1), Two(), accumulate_grad_batches=2)
    phases, phases_of = trace("steps-1-1-rank-0")
    assert (phases.count("backward"), phases.count("optimizer")) == (4, 2)
    assert phases_of("aten::linear") == {"forward"} and phases_of("Optimizer.step") == {"optimizer"}


def test_a_run_that_ends_or_resumes_inside_the_range_traces_what_it_has():
    for steps in (3, 6, 8):
        fit(Profiler(skip=1, steps=4), max_steps=steps)
    names = (Location.of("run") / "profile").names()
    assert [name for name in names if name.endswith(".json")] == ["steps-2-3-rank-0.json", "steps-4-5-rank-0.json"]
    assert not torch.autograd._profiler_enabled()


def test_every_rank_can_be_traced():
    on_ranks(2, lambda: fit(Profiler(skip=1, steps=1, all_ranks=True), processes=2))
    assert all(trace(f"steps-2-2-rank-{rank}")[0][:4] == STEP for rank in range(2))


def test_bad_input():
    with pytest.raises(ConfigurationError, match="Did you mean 'record_shapes'"):
        Profiler(record_shape=True)
    with pytest.raises(ConfigurationError, match="steps=0"):
        Profiler(steps=0)
    with pytest.warns(StructlitWarning, match="skips 10 steps, but the run had only 8"):
        fit(Profiler())
