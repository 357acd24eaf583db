"""A process's rank, its world size and where it meets the others, from launchers' variables."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from typing import NamedTuple

from rillflow import _cores, _lazy

ADVICE = "start the ranks with `python -m rillflow.distributed.launch` or `mpiexec`"

_MPI = ("PMI_RANK", "PMI_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
_SPECIAL_STEPS = 0xFFFFFFF0  # From here on, Slurm's steps are batch scripts and shells.


class Place(NamedTuple):
    rank: int
    size: int


def _int_variable(default: int, *names: str) -> int:
    """The value of the first of some variables that is set."""
    for name in (name for name in names if name in os.environ):
        if not os.environ[name].isdecimal():
            raise ValueError(f"{name} must be a whole number, got {os.environ[name]!r}")
        return int(os.environ[name])
    return default


def _slurm_tasks() -> int:
    """The processes that `srun` started, or 0 if it did not start this one.

    An allocation's script has `SLURM_NTASKS` too, and is only one process. So is a shell.
    """
    if "SLURM_PTY_PORT" in os.environ:
        return 1
    step = os.environ.get("SLURM_STEP_ID", os.environ.get("SLURM_STEPID", ""))
    if step and not (step.isdecimal() and int(step) < _SPECIAL_STEPS):
        return 0
    is_task = step or "PMIX_RANK" in os.environ or _int_variable(0, "SLURM_PROCID")
    return _int_variable(0, "SLURM_STEP_NUM_TASKS", *["SLURM_NTASKS"] * bool(is_task))


def is_started_by_multiprocessing() -> bool:
    """Such a process has the variables of its parent's launcher, but is none of its ranks."""
    process = sys.modules.get("multiprocessing.process")
    return process is not None and process.parent_process() is not None


def _from_variables() -> Place:
    """Launchers nest, as `torchrun` does in `srun`. An outer one's variables are still set."""
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and "RILLFLOW_LAUNCHED" not in os.environ
    has_own_job = "WORLD_SIZE" in os.environ and is_started_by_multiprocessing()
    for rank, size in () if under_torchrun or has_own_job else _MPI:
        if _int_variable(1, size) > 1:
            return Place(_int_variable(0, rank), _int_variable(1, size))
    if "WORLD_SIZE" in os.environ:
        outer = ("PMIX_RANK", "SLURM_PROCID") if _int_variable(1, "WORLD_SIZE") > 1 else ()
        return Place(_int_variable(0, "RANK", *outer), _int_variable(1, "WORLD_SIZE"))
    if any(size in os.environ for _, size in _MPI):
        return Place(0, 1)
    if tasks := _slurm_tasks():
        return Place(_int_variable(0, "SLURM_PROCID", "PMIX_RANK"), tasks)
    if "PMIX_RANK" in os.environ:
        raise RuntimeError(
            "a PMIx launcher started this process, and did not say among how many; set WORLD_SIZE,"
            f" or {ADVICE}"
        )
    return Place(_int_variable(0, "PMI_RANK", "OMPI_COMM_WORLD_RANK", "RANK", "SLURM_PROCID"), 1)


def place() -> Place:
    """This process's rank, and the number of ranks."""
    rank, size = stated = _from_variables()
    if rank >= size:
        raise ValueError(f"RANK must be below WORLD_SIZE, got rank {rank} of {size}; {ADVICE}")
    return stated


def mentions_mpi() -> bool:
    return any(name in os.environ for name in ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE"))


def speaks_mpi(job: Place) -> bool:
    """Whether the launcher that made this job can introduce its ranks to MPI."""
    sizes = [_int_variable(1, size) for _, size in _MPI if size in os.environ]
    return job.size in sizes if sizes else "PMIX_RANK" in os.environ or "PMI_RANK" in os.environ


def local_place(job: Place, found: Place | None = None) -> Place:
    """The same among the processes on this host. If nothing says otherwise, all are here.

    `found` is what the ranks saw when they met.
    """
    if found is not None:
        return (
            Place(
                _int_variable(found.rank, "LOCAL_RANK"),
                _int_variable(found.size, "LOCAL_WORLD_SIZE"),
            )
            if not is_started_by_multiprocessing()
            else found
        )
    if job.size > 1 and _slurm_tasks() == job.size:
        hosts = _int_variable(1, "SLURM_STEP_NUM_NODES", "SLURM_NNODES")
        job = Place(_int_variable(job.rank, "SLURM_LOCALID"), -(-job.size // hosts))
    return Place(
        _int_variable(job.rank, "MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "LOCAL_RANK"),
        _int_variable(job.size, *_cores.LOCAL_SIZE_VARIABLES),
    )


def _first_slurm_host(hosts: str) -> str:
    """The first of a list such as `node[03-07,09],other`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def _launchers_job(job: Place) -> tuple[str, bool]:
    """A name that the launcher of this job gave all its ranks, and whether it has `MASTER_PORT`."""
    variable = os.environ.get
    if is_started_by_multiprocessing():
        return "", False
    if "RILLFLOW_LAUNCHED" in os.environ and _int_variable(0, "PMI_SIZE") == job.size:
        return os.environ["RILLFLOW_LAUNCHED"], True
    if variable("TORCHELASTIC_USE_AGENT_STORE") == "True":
        names = "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"
        return " ".join(variable(name, "") for name in names), True
    if _int_variable(0, "OMPI_COMM_WORLD_SIZE") == job.size:
        return variable("PMIX_NAMESPACE") or variable("OMPI_MCA_ess_base_jobid", ""), False
    if _slurm_tasks() == job.size and "SLURM_JOB_ID" in os.environ:
        return f"{variable('SLURM_JOB_ID')}.{variable('SLURM_STEP_ID')}", False
    return "", False


def meeting_point(job: Place) -> str | tuple[str, int]:
    """What `env://` means: a file for ranks on one host, or rank 0's host and port."""
    name, port_is_taken = _launchers_job(job)
    digest = hashlib.sha256(name.encode()).hexdigest()[:24]
    host, port = os.environ.get("MASTER_ADDR"), _int_variable(-1, "MASTER_PORT")
    if name and local_place(job).size == job.size:
        if port_is_taken or port < 0:
            return os.path.join(_lazy.module("tempfile").gettempdir(), f"rillflow-job-{digest}")
        return "127.0.0.1", port
    if name and not host and "SLURM_STEP_NODELIST" in os.environ:
        host = _first_slurm_host(os.environ["SLURM_STEP_NODELIST"])
    if name and port < 0:
        port = 20000 + int(digest, 16) % 10000
    if not host or port < 0:
        raise ValueError(
            f"this is rank {job.rank} of {job.size}, but MASTER_{'PORT' if host else 'ADDR'}"
            f" is not set; set it, give init_process_group an init_method, or {ADVICE}"
        )
    return host, port + port_is_taken
