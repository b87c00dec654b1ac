"""Which devices the arguments choose, and what the overview says of them."""

from functools import partial

import pytest
import torch

from structlit import Engine
from structlit.devices import accelerator_count
from structlit.errors import ConfigurationError
from structlit.launch import placement
from structlit.launch.launchers import Launch
from structlit.settings import Settings, selection
from tests.simulator import simulated, with_simulator
from tests.support.processes import Child, on_ranks
from tests.support.tasks import Classifier, engine, loader

ALL = tuple(range(8))
ON_EIGHT = [
    ({}, (0,), 1),
    ({"gpus": 0}, (), 1),
    ({"gpus": 2}, (0, 1), 2),
    ({"gpus": [3, 2]}, (3, 2), 2),
    ({"gpus": "all"}, ALL, 8),
    ({"processes": 3}, (), 3),
    ({"accelerator": "gpu"}, (0,), 1),
    ({"accelerator": "simu", "devices": 2}, (0, 1), 2),
    ({"accelerator": "gpu", "gpus": 2}, (0, 1), 2),
    ({"accelerator": "cpu"}, (), 1),
    ({"accelerator": "cpu", "devices": 3}, (), 3),
    ({"accelerator": "cpu", "devices": "auto"}, (), 1),
    ({"accelerator": "cpu", "processes": 2}, (), 2),
    ({"devices": "auto"}, ALL, 8),
]


@simulated
def test_the_arguments_choose_devices_without_starting_the_driver():
    for arguments, ids, processes in ON_EIGHT:
        made = Engine(**arguments)
        assert (selection(made).ids, made.world_size) == (ids, processes), arguments
    assert not torch.simu.is_initialized()


@simulated
def test_each_spelling_of_devices_means_what_it_does_in_lightning():
    from unittest.mock import patch

    from lightning.fabric.utilities import device_parser

    for devices in (1, 3, -1, "-1", "2", " 2 ", [1], [2, 3], (5, 0), "0,1", "1, 3", "4,"):
        with patch.object(device_parser, "_get_all_available_gpus", return_value=list(ALL)):
            expected = device_parser._parse_gpu_ids(devices, include_cuda=True)
        assert list(selection(Engine(accelerator="gpu", devices=devices)).ids) == list(expected), devices


@simulated
def test_contradictions_are_refused_with_the_fix():
    for arguments, message in [
        ({"gpus": 2, "devices": 2}, "gpus=2 and devices=2 are both set"),
        ({"processes": 2, "devices": 2}, "processes=2 and devices=2 are both set"),
        ({"accelerator": "cpu", "gpus": 1}, "gpus=1 runs on a GPU"),
        ({"accelerator": "gpu", "gpus": 0}, "gpus=0 runs on the CPU"),
        ({"accelerator": "gpu", "processes": 2}, "processes=2 runs on the CPU"),
        ({"accelerator": "cuda"}, "this machine's is 'simu'"),
        ({"accelerator": "tpu"}, "accelerator='tpu' is not known"),
        ({"accelerator": "cpu", "devices": [0, 1]}, "on the CPU it must be a number of processes"),
        ({"devices": 9}, 'devices=9, but this machine has 8. Use devices=8, devices="auto", or processes=9'),
        ({"devices": "1,1"}, "names a GPU twice"),
        *(({"devices": bad}, "must be a count from 1") for bad in (0, -2, True, 1.0, "all", "", [], [-1], "0;1")),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            Engine(**arguments)


@pytest.mark.skipif(accelerator_count() > 0, reason="needs a machine without an accelerator")
def test_without_an_accelerator_devices_counts_processes_unless_a_gpu_was_asked_for():
    assert [Engine(devices=devices).world_size for devices in (None, "auto", -1, 2, "3")] == [1, 1, 1, 2, 3]
    for arguments in ({"accelerator": "gpu"}, {"accelerator": "xpu", "devices": 1}, {"gpus": "all"}):
        with pytest.raises(ConfigurationError, match="this machine has no GPU"):
            Engine(**arguments)


@pytest.mark.parametrize(
    ("name", "visible", "arguments", "index"),
    [
        ("mpirun", 4, {}, 1),
        ("mpirun", 4, {"devices": "auto"}, 1),
        ("mpirun", 4, {"gpus": [3, 2]}, 2),
        ("mpirun", 4, {"devices": "3,2"}, 2),
        ("SLURM", 2, {"gpus": "all"}, 1),
        ("SLURM", 1, {"gpus": "all"}, 0),
    ],
)
def test_each_local_rank_gets_its_device(name, visible, arguments, index):
    def place():
        launch, settings = Launch(name, 3, 4, 1, 2), Settings(**arguments)
        placement.check(launch, settings)
        return str(placement.device_of(settings, launch))

    assert Child(with_simulator(place, visible)).result() == f"simu:{index}"


@simulated
def test_a_launcher_that_contradicts_the_devices_is_refused():
    with pytest.raises(ConfigurationError, match="9 processes on this node, but there are 8 GPUs"):
        placement.device_of(Settings(), Launch("mpirun", 0, 9, 0, 9))
    with pytest.raises(ConfigurationError, match=r"devices=2 asks for 2 .* has 4 on this one.* leave devices out"):
        placement.check(Launch("mpirun", 0, 4, 0, 4), Settings(devices=2))


@pytest.mark.parametrize(
    ("visible", "gpus", "name", "unused"),
    [
        (8, None, "simulated accelerator", "7 of this machine's 8 simu devices unused"),
        (1, None, "simulated accelerator", None),
        (1, 0, "CPU", "this machine's 1 simu device unused"),
        (0, None, "CPU", None),
    ],
)
def test_the_overview_names_the_device_and_those_left_unused(visible, gpus, name, unused):
    def fit():
        engine(gpus=gpus, enable_progress_bar=True, max_steps=1).fit(Classifier(), loader(4, 4))

    child = Child(with_simulator(fit, visible))
    child.result()
    assert f"{name}, strategy" in child.output
    assert unused in child.output if unused else "unused" not in child.output


@simulated
def test_emulated_bfloat16_is_refused_and_float16_is_not():
    torch.simu.emulates_bf16 = True
    for precision in ("bf16-mixed", "bf16-true"):
        with pytest.raises(ConfigurationError, match=r'simulated accelerator, has no bfloat16. Use .*"16-mixed"'):
            engine(gpus=1, precision=precision).fit(Classifier(), loader(4, 4))
    assert engine(gpus=1, precision="16-mixed", max_steps=1).fit(Classifier(), loader(4, 4)).steps == 1


class Meeting(Classifier):
    def on_train_start(self):
        torch.distributed.barrier()


def fit_on(*choices):
    seen = []
    for gpus in choices:
        engine(gpus=gpus, max_steps=2).fit(module := Meeting(), loader(16, 4))
        seen.append((str(module.device), torch.simu.contexts()))
    return seen


def test_a_users_barrier_touches_only_the_ranks_own_device():
    assert on_ranks(2, with_simulator(partial(fit_on, [2, 3]))) == [[("simu:2", [2])], [("simu:3", [3])]]


def test_under_a_launcher_each_call_may_choose_other_devices():
    seen = on_ranks(2, with_simulator(partial(fit_on, 0, [2, 3], [2, 5], 0)))
    assert [[device for device, _ in calls] for calls in seen] == [
        ["cpu", "simu:2", "simu:2", "cpu"],
        ["cpu", "simu:3", "simu:5", "cpu"],
    ]
