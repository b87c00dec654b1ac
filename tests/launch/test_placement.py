"""What the Engine makes of each launcher's variables."""

import pytest

from structlit import Engine
from structlit.errors import ConfigurationError
from structlit.launch import launchers, placement
from structlit.launch.store import format_ranges
from structlit.settings import Settings
from tests.support.tasks import Classifier, engine, loader

TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 GROUP_RANK=1 GROUP_WORLD_SIZE=2"
SRUN = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1 SLURM_NODEID=1 SLURM_STEP_ID=0 SLURM_TASKS_PER_NODE=4(x2)"
MPIRUN = " ".join(f"OMPI_COMM_WORLD_{each}" for each in ("RANK=5", "SIZE=8", "LOCAL_RANK=1", "LOCAL_SIZE=4"))
HYDRA = "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4"
OUTER = "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_LOCALID=0 SLURM_NODEID=1 SLURM_NNODES=2 SLURM_STEP_ID=0"


@pytest.fixture
def export(monkeypatch):
    return lambda text: [monkeypatch.setenv(*pair.split("=")) for pair in text.split()]


@pytest.mark.parametrize(
    "variables",
    [
        TORCHRUN,
        SRUN,
        MPIRUN,
        HYDRA,
        f"{SRUN} PMI_RANK=5 PMI_SIZE=8",
        *(f"{OUTER} {v}" for v in (TORCHRUN, MPIRUN, HYDRA)),
    ],
)
def test_the_innermost_launcher_gives_the_place(export, variables):
    export(variables)
    launch = placement.launched_as(Settings(processes=4, num_nodes=2))
    assert (launch.rank, launch.size, launch.local_rank, launch.local_size) == (5, 8, 1, 4)
    assert (engine().global_rank, engine().world_size) == (5, 8)


@pytest.mark.parametrize("variables", [TORCHRUN, SRUN, MPIRUN, HYDRA])
def test_contradictions_are_refused_with_both_values(export, variables):
    export(variables)
    with pytest.raises(ConfigurationError, match=r"processes=2 .* has 4 on this one"):
        Engine(processes=2)
    with pytest.raises(ConfigurationError, match=r"num_nodes=3, but .* has 2|8 in all for num_nodes=3"):
        Engine(processes=4, num_nodes=3)


def test_reported_slurm_with_fewer_tasks_than_tasks_per_node(export):
    export("SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_NTASKS_PER_NODE=2 SLURM_LOCALID=0")
    with pytest.raises(ConfigurationError, match="SLURM_NTASKS=1, but SLURM_NTASKS_PER_NODE=2"):
        Engine(processes=2)


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_JOB_ID=1 SLURM_NTASKS=4",
        "SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_STEP_ID=0",
        "SLURM_PROCID=0 SLURM_NTASKS=4 ENVIRONMENT=BATCH",
        "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=4294967290",
        "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_PTY_PORT=1",
        "RANK=0 WORLD_SIZE=4",
    ],
)
def test_a_shell_a_batch_script_or_one_task_starts_its_own_workers(export, variables):
    export(variables)
    assert placement.launched_as(Settings(processes=2)) is None
    assert Engine(processes=2).world_size == 2


def test_one_slurm_task_on_each_node_is_that_nodes_launcher(export):
    export(OUTER)
    assert placement.launched_as(Settings(gpus=0)).size == 2
    assert placement.launched_as(Settings(processes=4)) is None
    assert (Engine(processes=4).world_size, placement.own_node_rank(2)) == (8, 1)
    with pytest.raises(ConfigurationError, match="num_nodes=3, but SLURM has 2"):
        Engine(processes=4, num_nodes=3)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("", "NODE_RANK is not set"),
        ("NODE_RANK=2", "num_nodes=2, but NODE_RANK is 2"),
        ("NODE_RANK=one", "NODE_RANK='one'"),
        ("NODE_RANK=1", "MASTER_ADDR is not set"),
        ("NODE_RANK=1 MASTER_ADDR=127.0.0.1", "MASTER_PORT is not set"),
        ("NODE_RANK=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=70000", "at most 65535"),
    ],
)
def test_several_nodes_need_their_variables(export, variables, message):
    export(variables)
    with pytest.raises(ConfigurationError, match=message):
        engine(num_nodes=2).fit(Classifier(), loader(8, 4))


def test_a_slurm_job_meets_on_its_first_node_at_a_port_of_its_own(export):
    export("SLURM_STEP_NODELIST=rack[2-3]-gpu[07-09,12],big3 SLURM_JOB_ID=41 SLURM_STEP_ID=0")
    host, port = launchers.master_address(one_node=False)
    assert host == "rack2-gpu07"
    assert launchers.master_address(one_node=True) == ("127.0.0.1", port)
    export("SLURM_JOB_ID=42")
    assert launchers.master_address(one_node=False)[1] != port


def test_ranks_are_listed_as_spans():
    assert (format_ranges("rank", [3]), format_ranges("rank", [5, 0, 1, 2])) == ("rank 3", "ranks 0-2, 5")
