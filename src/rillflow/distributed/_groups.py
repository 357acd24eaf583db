"""Starting, naming and ending groups, with PyTorch's signatures."""

from __future__ import annotations

import datetime
import weakref
from collections.abc import Sequence

from rillflow._comm import environment, world
from rillflow._comm.process_group import ProcessGroup, make_group, resolved, world_group
from rillflow._core.checks import as_ints, check_choice, check_positive, describe
from rillflow._core.dispatch.errors import reporting

__all__ = [
    "Backend", "GroupMember", "default_pg_timeout", "destroy_process_group", "get_backend",
    "get_global_rank", "get_group_rank", "get_process_group_ranks", "get_rank", "get_world_size",
    "group", "init_process_group", "is_available", "is_gloo_available", "is_initialized",
    "is_mpi_available", "is_nccl_available", "new_group",
]  # fmt: skip

default_pg_timeout = datetime.timedelta(seconds=world.DEFAULT_TIMEOUT)

_backend: str | None = None
_subgroups: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


class Backend:
    """The names that programs give. MPI carries the messages under every one."""

    GLOO, MPI, NCCL, UCC = "gloo", "mpi", "nccl", "ucc"


class _Groups:
    @property
    def WORLD(self) -> ProcessGroup:
        """Every rank of the job."""
        return world_group()


group = GroupMember = _Groups()


def _check_backend(backend: str | None) -> None:
    if not isinstance(backend, str | None):
        raise TypeError(f"backend must be a name such as 'gloo', not {describe(backend)}")
    for part in (backend or "mpi").lower().split(","):  # As in "cpu:gloo,cuda:nccl".
        check_choice("backend", part.rpartition(":")[2], ("gloo", "mpi", "nccl", "ucc"))


def _seconds(timeout: datetime.timedelta | None) -> float | None:
    if not isinstance(timeout, datetime.timedelta | None):
        raise TypeError(f"timeout must be a datetime.timedelta, got {timeout!r}")
    if timeout is None:
        return None
    check_positive("timeout", timeout.total_seconds(), ValueError)
    return timeout.total_seconds()


@reporting
def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: datetime.timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: object = None,
) -> None:
    """Meet the other ranks. Collectives work without it too.

    The launcher has introduced the ranks already, so `backend`, `init_method` and `device_id` are
    only hints, and `world_size` and `rank` must agree with it. `timeout` limits the later waits
    of the whole job's group, and of global tensors.
    """
    global _backend
    if _backend is not None:
        raise ValueError("it was called before; call destroy_process_group() first")
    _check_backend(backend)
    world.check_place()
    if world_size not in (-1, world.size()) or rank not in (-1, world.rank()):
        raise ValueError(
            f"this process was started as rank {world.rank()} of {world.size()}, not {rank} of"
            f" {world_size}; {environment.ADVICE}"
        )
    seconds = _seconds(timeout)
    world_group()._communicator.start()
    world.set_timeout(seconds)
    _backend = (backend or Backend.MPI).lower()


@reporting
def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Wait for a group's unfinished work, and end it.

    For the whole job's, end every group from `new_group`, and undo `init_process_group`.
    """
    global _backend
    if (group := resolved(group)) is not world_group():
        return group._destroy()
    for subgroup in list(_subgroups):
        subgroup._destroy()
    group._drain()
    _backend = None
    world.set_timeout(None)


@reporting
def new_group(
    ranks: Sequence[int] | None = None,
    timeout: datetime.timedelta | None = None,
    backend: str | None = None,
) -> ProcessGroup:
    """A group of some ranks, or all. On the others, its collectives do nothing.

    `timeout` limits the waits in this group alone. By default it is `RILLFLOW_TIMEOUT`, or the
    job's if that is longer. `backend` is only a hint.
    """
    members = sorted(range(world.size()) if ranks is None else as_ints("ranks", ranks))
    if not members or members != sorted(set(members) & set(range(world.size()))):
        raise ValueError(f"ranks must be different ones from 0 to {world.size() - 1}, got {ranks}")
    _check_backend(backend)
    seconds = _seconds(timeout) or max(world.default_timeout(), world.timeout())
    _subgroups.add(made := make_group(members, seconds))
    return made


def is_initialized() -> bool:
    """Whether `init_process_group` is in force."""
    return _backend is not None


def get_backend(group: ProcessGroup | None = None) -> str:
    """The name that `init_process_group` was given."""
    return _backend or Backend.MPI


def get_rank(group: ProcessGroup | None = None) -> int:
    """This process's position in a group, or -1 outside it."""
    return resolved(group).rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    """The number of ranks in a group, or -1 outside it."""
    return -1 if resolved(group).rank() < 0 else resolved(group).size()


def get_process_group_ranks(group: ProcessGroup | None) -> list[int]:
    """The numbers that a group's ranks have in the job."""
    return list(resolved(group)._communicator.ranks)


@reporting
def get_group_rank(group: ProcessGroup, global_rank: int) -> int:
    """The position in a group of one of the job's ranks."""
    return resolved(group)._position("global_rank", global_rank)


@reporting
def get_global_rank(group: ProcessGroup, group_rank: int) -> int:
    """The rank in the job of a position in a group."""
    return get_process_group_ranks(group)[resolved(group)._position("rank", None, group_rank)]


def is_available() -> bool:
    """True: one process needs nothing more, and several say what they lack."""
    return True


is_mpi_available = is_gloo_available = is_available


def is_nccl_available() -> bool:
    """False: there are no collectives between GPUs."""
    return False
