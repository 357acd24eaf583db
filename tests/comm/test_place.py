"""What a process makes of each launcher's environment: its place, or a refusal."""

import os
import sys

import pytest

from rillflow import distributed as dist
from rillflow._comm import environment
from tests.distributed.jobs import finished, launch, started

PREFIXES = "PMI", "OMPI_", "SLURM_", "MPI_LOCAL", "LOCAL_", "RANK", "WORLD_SIZE", "TORCHELASTIC_"
SBATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0"
SRUN = "SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3"
PMIX = "PMIX_NAMESPACE=slurm.pmix.7.0 PMIX_RANK=3"


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.fixture(autouse=True)
def given(monkeypatch):
    for name in [name for name in os.environ if name.startswith(PREFIXES)]:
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


def test_a_place_that_the_program_sets_too_late(given):
    assert dist.get_world_size() == 1
    given("RANK=1 WORLD_SIZE=2")
    with pytest.raises(RuntimeError, match="cannot become rank 1 of 2"):
        dist.init_process_group("gloo")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SRUN, "no MPI launcher started it"),
        (f"{SRUN} {PMIX}", "its launcher speaks PMIx"),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4", "MPI takes it for rank 0 of 1"),
    ],
)
def test_a_rank_that_cannot_join_its_job_refuses(text, message):
    program = "import rillflow; rillflow.distributed.init_process_group()"
    with started(sys.executable, "-c", program, env=variables(text)) as process:
        last_line = finished(process).stderr.splitlines()[-1]
    assert last_line.startswith("RuntimeError") and f"rank 3 of 4, but {message}" in last_line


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
