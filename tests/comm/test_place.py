"""What a process makes of each launcher's environment: its place, or a refusal."""

import os
import sys

import pytest

from rillflow._comm import environment
from tests.distributed.jobs import finished, launch, started

PREFIXES = "PMI", "OMPI_", "SLURM_", "MPI_LOCAL", "LOCAL_", "RANK", "WORLD_SIZE", "TORCHELASTIC_"
SBATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0"
SRUN = "SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3"
PMIX = "PMIX_NAMESPACE=slurm.pmix.7.0 PMIX_RANK=3"
HOSTS = "SLURM_JOB_ID=7 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[03-04,09],other"
MPIRUN = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=job"
AGENT = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=first MASTER_PORT=7 TORCHELASTIC_USE_AGENT_STORE=True"


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.fixture(autouse=True)
def given(monkeypatch):
    for name in [name for name in os.environ if name.startswith((*PREFIXES, "MASTER_"))]:
        monkeypatch.delenv(name)
    return lambda text: [monkeypatch.setenv(*pair) for pair in variables(text).items()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", (0, 1)),
        (SBATCH, (0, 1)),
        (f"{SBATCH} SLURM_STEP_ID=4294967290", (0, 1)),
        (f"{SRUN} SLURM_PROCID=0 SLURM_PTY_PORT=5", (0, 1)),
        (f"{SBATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0", (0, 1)),
        (SRUN, (3, 4)),
        (f"{SRUN} {PMIX}", (3, 4)),
        (f"{SBATCH} PMIX_RANK=0", (0, 4)),
        (f"{SRUN} WORLD_SIZE=4", (3, 4)),
        (f"{SRUN} {PMIX} WORLD_SIZE=1", (0, 1)),
        (f"{SRUN} {PMIX} PMI_RANK=1 PMI_SIZE=2", (1, 2)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 WORLD_SIZE=1", (1, 2)),
        ("PMI_RANK=0 PMI_SIZE=1 RANK=1 WORLD_SIZE=2", (1, 2)),
        ("PMI_RANK=0 PMI_SIZE=2 RANK=1 WORLD_SIZE=8 TORCHELASTIC_RUN_ID=a", (1, 8)),
    ],
)
def test_places(text, expected, given):
    given(text)
    assert environment.place() == expected


def test_slurm_says_which_ranks_share_a_host(given):
    given(f"{SRUN} SLURM_STEP_NUM_NODES=2 SLURM_LOCALID=1")
    assert environment.local_place(environment.place()) == (1, 2)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("PMIX_RANK=0", RuntimeError, "did not say among how many"),
        ("RANK=1", ValueError, "got rank 1 of 1"),
        ("WORLD_SIZE=two", ValueError, "whole number"),
    ],
)
def test_environments_that_give_no_place(text, error, message, given):
    given(text)
    with pytest.raises(error, match=message):
        environment.place()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=first MASTER_PORT=7", ("first", 7)),
        (f"{SRUN} {HOSTS} MASTER_PORT=7", ("gpu03", 7)),
        (f"{SRUN} {HOSTS} MASTER_ADDR=first MASTER_PORT=7", ("first", 7)),
        (f"{AGENT} LOCAL_WORLD_SIZE=1", ("first", 8)),
        (f"{AGENT} LOCAL_WORLD_SIZE=2", "a file"),
        (f"{SRUN} SLURM_JOB_ID=7", "a file"),
        (f"{SRUN} SLURM_JOB_ID=7 MASTER_ADDR=first MASTER_PORT=7", ("127.0.0.1", 7)),
        (f"{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=2", "a file"),
    ],
)
def test_where_ranks_meet(text, expected, given):
    given(text)
    point = environment.meeting_point(environment.place())
    assert ("a file" if isinstance(point, str) else point) == expected


def test_slurms_steps_meet_at_ports_of_their_own(given):
    points = set()
    for rank, step in (0, 0), (3, 0), (0, 1):
        given(f"{SRUN} {HOSTS} SLURM_PROCID={rank} SLURM_STEP_ID={step}")
        points.add(environment.meeting_point(environment.place()))
    assert len(points) == 2


def test_hosts_that_do_not_know_where_to_meet(given):
    given(f"{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=1")
    with pytest.raises(ValueError, match="rank 1 of 2, but MASTER_ADDR is not set"):
        environment.meeting_point(environment.place())


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "SLURM_JOB_ID={job} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={rank}",
        pytest.param(
            "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE={job}",
            marks=pytest.mark.repetition,
        ),
    ],
    ids=["srun", "mpirun"],
)
def test_ranks_join_under_a_launcher_that_our_mpi_does_not_understand(text):
    program = "import rillflow as f; f.comm.all_reduce(x := f.ones(1)); print(int(x))"
    first, second = (variables(text.format(rank=rank, job=os.getpid())) for rank in range(2))
    with (
        started(sys.executable, "-c", program, env=first) as one,
        started(sys.executable, "-c", program, env=second) as other,
    ):
        assert [(x.stdout, x.stderr) for x in map(finished, (one, other))] == [("2\n", "")] * 2


PORTS = """
import os, pathlib, rillflow as flow
flow.comm.all_reduce(x := flow.ones(1))
links = {os.path.basename(os.path.realpath(fd)) for fd in pathlib.Path("/proc/self/fd").iterdir()}
tables = pathlib.Path("/proc/net").glob("tcp*")
rows = [line.split() for table in tables for line in table.read_text().splitlines()]
assert not [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]
assert x.item() == 2
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_ranks_on_one_host_open_no_port_and_ignore_an_outer_launcher():
    command = "--nproc_per_node", 2, "--no_python", sys.executable, "-c", PORTS
    job = launch(*command, env=variables(f"{SRUN} {PMIX}"))
    assert (job.returncode, job.stderr) == (0, "")
