"""A process's rank and world size, from the environment variables that launchers set."""

from __future__ import annotations

import os
from typing import NamedTuple

from rillflow import _cores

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


def _from_variables() -> Place:
    """Launchers nest, as `torchrun` does in `srun`. An outer one's variables are still set."""
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and "RILLFLOW_LAUNCHED" not in os.environ
    for rank, size in () if under_torchrun else _MPI:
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


def speaks_mpi(job: Place) -> bool:
    """Whether the launcher that made this job can introduce its ranks to MPI."""
    sizes = [_int_variable(1, size) for _, size in _MPI if size in os.environ]
    return job.size in sizes if sizes else "PMIX_RANK" in os.environ or "PMI_RANK" in os.environ


def local_place(job: Place) -> Place:
    """The same among the processes on this host. If nothing says otherwise, all are here."""
    if job.size > 1 and _slurm_tasks() == job.size:
        hosts = _int_variable(1, "SLURM_STEP_NUM_NODES", "SLURM_NNODES")
        job = Place(_int_variable(job.rank, "SLURM_LOCALID"), -(-job.size // hosts))
    return Place(
        _int_variable(job.rank, "MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "LOCAL_RANK"),
        _int_variable(job.size, *_cores.LOCAL_SIZE_VARIABLES),
    )
