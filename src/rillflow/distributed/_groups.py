"""Starting, naming and ending groups, with PyTorch's signatures."""

from __future__ import annotations

import datetime
import os
import urllib.parse
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

from rillflow import _lazy
from rillflow._comm import environment, job, world
from rillflow._comm.environment import Place
from rillflow._comm.process_group import ProcessGroup, make_group, resolved, world_group
from rillflow._comm.stores.store import Store
from rillflow._core.checks import as_int, as_ints, check_choice, check_positive, describe
from rillflow._core.device import Device, usable_device
from rillflow._core.dispatch.errors import reporting

__all__ = [
    "Backend", "GroupMember", "default_pg_timeout", "destroy_process_group", "get_backend",
    "get_backend_config", "get_default_backend_for_device", "get_global_rank", "get_group_rank",
    "get_node_local_rank", "get_process_group_ranks", "get_rank", "get_world_size", "group",
    "init_process_group", "is_available", "is_backend_available", "is_gloo_available",
    "is_initialized", "is_mpi_available", "is_nccl_available", "is_torchelastic_launched",
    "is_ucc_available", "is_xccl_available", "new_group", "new_subgroups",
    "new_subgroups_by_enumeration",
]  # fmt: skip

default_pg_timeout = datetime.timedelta(seconds=world.DEFAULT_TIMEOUT)

_BACKENDS = "gloo", "mpi", "nccl", "ucc", "undefined"

_backend: str | None = None
_subgroups: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


class Backend(str):
    """The names that programs give. How the ranks met picks the transport between their hosts.

    With "gloo" or "mpi", tensors on GPUs take that way too, and not NCCL.
    """

    UNDEFINED, GLOO, MPI, NCCL, UCC, XCCL = "undefined", "gloo", "mpi", "nccl", "ucc", "xccl"
    backend_list: ClassVar[list[str]] = list(_BACKENDS)
    default_device_backend_map: ClassVar[dict[str, str]] = {"cpu": GLOO, "cuda": NCCL}

    def __new__(cls, name: str = UNDEFINED) -> Backend:
        _check_backend(name)
        return super().__new__(cls, name.lower())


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
        check_choice("backend", part.rpartition(":")[2], _BACKENDS)


def _allows_nccl(backend: str | None) -> bool | None:
    """None if it says nothing of GPUs."""
    parts = (part.rpartition(":") for part in (backend or "undefined").lower().split(","))
    names = [name for device, _, name in parts if device in ("", "cuda") and name != "undefined"]
    return "nccl" in names if names else None


def _gpu_named(device_id: Any) -> Any:
    if device_id is None or Device(device_id).type != "cuda":
        return None
    return usable_device(device_id)


def _connect(group: ProcessGroup, gpu: Any, name: str) -> None:
    if gpu is not None and group.rank() >= 0:
        _lazy.module("rillflow._comm.nccl.agreement").connect(group._communicator, gpu, name)


def _seconds(timeout: datetime.timedelta | None) -> float | None:
    if not isinstance(timeout, datetime.timedelta | None):
        raise TypeError(f"timeout must be a datetime.timedelta, got {timeout!r}")
    if timeout is None:
        return None
    check_positive("timeout", timeout.total_seconds(), ValueError)
    return timeout.total_seconds()


def _stated_place(url: str, rank: int, world_size: int) -> Place:
    """From the arguments, the URL's query, or else the environment."""
    query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(url).query))
    rank, size = (
        int(query[name]) if as_int(name, given) == -1 and name in query else int(given)
        for name, given in (("rank", rank), ("world_size", world_size))
    )
    if -1 in (rank, size):
        launched = environment.place()
        if rank == -1 and size > 1 and launched.size == 1 and "RANK" not in os.environ:
            raise ValueError(f"rank must be given, or RANK set, since world_size is {size}")
        rank, size = launched.rank if rank == -1 else rank, launched.size if size == -1 else size
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to below world_size, got rank {rank} of {size}")
    return Place(rank, size)


def _checked_url(init_method: str | None, store: Store | None) -> str:
    if not isinstance(store, Store | None):
        raise TypeError(f"store must be a Store, not {describe(store)}")
    if not isinstance(init_method, str | None):
        raise TypeError(f"init_method must be a URL, not {describe(init_method)}")
    if store is not None and init_method is not None:
        raise ValueError("only one of init_method and store may be given")
    if urllib.parse.urlsplit(url := init_method or "env://").scheme not in ("env", "tcp", "file"):
        raise ValueError(f"init_method must start with env://, tcp:// or file://, got {url!r}")
    return url


@reporting
def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: datetime.timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Store | None = None,
    group_name: str = "",
    pg_options: object = None,
    device_id: object = None,
) -> None:
    """Meet the other ranks, and become `rank` of `world_size`. By default the launcher says which.

    They meet in `store`, or where `init_method` says: `tcp://HOST:PORT`, `file:///PATH`, or `env://`
    for `MASTER_ADDR` and `MASTER_PORT`. Ranks that a launcher has introduced to MPI need neither.
    `timeout` limits the meeting, and the later waits of the whole job's group and of global
    tensors. Tensors on GPUs go over NCCL where they can, unless `backend` names another for them.
    With a GPU as `device_id`, which all ranks must then give, NCCL connects now and not at its
    first use. `group_name` and `pg_options` are only hints.
    """
    global _backend
    if _backend is not None:
        raise ValueError("it was called before; call destroy_process_group() first")
    _check_backend(backend)
    url, seconds = _checked_url(init_method, store), _seconds(timeout)
    place, gpu = _stated_place(url, rank, world_size), _gpu_named(device_id)
    launched = environment.place() if job.has_mpi_job() else None
    says_where = store is not None or not url.startswith("env")
    if launched is None or (says_where and place.size != launched.size):
        job.join(url if store is None else store, place, seconds or world.default_timeout())
    elif place != launched:
        raise ValueError(
            f"this process was started as rank {launched.rank} of {launched.size}, not"
            f" {place.rank} of {place.size}; a job of another size needs an init_method or a store"
        )
    world_group()._communicator.start()
    world.set_timeout(seconds)
    _backend = (backend or (Backend.MPI if job.store() is None else Backend.GLOO)).lower()
    world.allows_nccl = _allows_nccl(backend) is not False
    _connect(world_group(), gpu, "init_process_group")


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
    _backend, world.allows_nccl = None, True
    world.set_timeout(None)
    job.leave(unless_implicit=True)


@reporting
def new_group(
    ranks: Sequence[int] | None = None,
    timeout: datetime.timedelta | None = None,
    backend: str | None = None,
    pg_options: object = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: object = None,
    sort_ranks: bool = True,
) -> ProcessGroup:
    """A group of some ranks, or all. On the others, its collectives do nothing.

    `timeout` limits the waits in this group alone. By default it is `RILLFLOW_TIMEOUT`, or the
    job's if that is longer. Without `sort_ranks`, positions follow the order of `ranks`. Only the
    members need to call it. `backend` and `device_id` are as in `init_process_group`, and the
    other arguments are only hints.
    """
    members = list(range(world.size()) if ranks is None else as_ints("ranks", ranks))
    if not members or sorted(members) != sorted(set(members) & set(range(world.size()))):
        raise ValueError(f"ranks must be different ones from 0 to {world.size() - 1}, got {ranks}")
    _check_backend(backend)
    seconds = _seconds(timeout) or max(world.default_timeout(), world.timeout())
    _subgroups.add(made := make_group(sorted(members) if sort_ranks else members, seconds))
    made._communicator.allows_nccl = _allows_nccl(backend)
    _connect(made, _gpu_named(device_id), "new_group")
    return made


@reporting
def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Sequence[Sequence[int]],
    timeout: datetime.timedelta | None = None,
    backend: str | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
) -> tuple[ProcessGroup | None, list[ProcessGroup]]:
    """A `new_group` for each list of ranks. Gives this rank's own, or None, and all of them."""
    listed = [rank for ranks in ranks_per_subgroup_list for rank in ranks]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"the lists must have no rank in common, got {ranks_per_subgroup_list}")
    groups = [new_group(ranks, timeout, backend) for ranks in ranks_per_subgroup_list]
    return next((x for x in groups if x.rank() >= 0), None), groups


@reporting
def new_subgroups(
    group_size: int | None = None,
    group: ProcessGroup | None = None,
    timeout: datetime.timedelta | None = None,
    backend: str | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
) -> tuple[ProcessGroup | None, list[ProcessGroup]]:
    """Cut a group into runs of `group_size` ranks, by default as many as share a host."""
    ranks = get_process_group_ranks(group)
    size = world.local_size() if group_size is None else as_int("group_size", group_size)
    if size <= 0 or len(ranks) % size:
        raise ValueError(f"group_size must divide the group's {len(ranks)} ranks, got {size}")
    runs = [ranks[start : start + size] for start in range(0, len(ranks), size)]
    return new_subgroups_by_enumeration(runs, timeout, backend)


def is_initialized() -> bool:
    """Whether `init_process_group` is in force."""
    return _backend is not None


def get_backend(group: ProcessGroup | None = None) -> str:
    """The name that `init_process_group` was given."""
    return _backend or Backend.MPI


def get_backend_config(group: ProcessGroup | None = None) -> str:
    """`get_backend`, with its device, as in "cpu:gloo"."""
    device = "cuda" if (name := get_backend(group)) == Backend.NCCL else "cpu"
    return name if ":" in name else f"{device}:{name}"


def get_default_backend_for_device(device: object) -> str:
    """The name "gloo" for the CPU, and "nccl" for a GPU."""
    if (name := Backend.default_device_backend_map.get(str(device).partition(":")[0])) is None:
        raise ValueError(
            f"get_default_backend_for_device: device must be the CPU or a GPU, got {device}"
        )
    return name


def get_node_local_rank(fallback_rank: int | None = None) -> int:
    """`LOCAL_RANK`, or `fallback_rank` if that is not set."""
    if (rank := os.environ.get("LOCAL_RANK", fallback_rank)) is None:
        raise RuntimeError("get_node_local_rank: LOCAL_RANK must be set, or fallback_rank given")
    return int(rank)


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
    """Whether there is a GPU, and NVIDIA's NCCL. Without that, "nccl" goes through main memory."""
    return _lazy.module("rillflow._comm.nccl.library").is_available()


def is_ucc_available() -> bool:
    """False: that library is not used."""
    return False


is_xccl_available = is_ucc_available


def is_backend_available(backend: str) -> bool:
    """Whether it names a back end that is there: "gloo", "mpi" or maybe "nccl"."""
    names = (x.rpartition(":")[2] for x in backend.lower().split(","))
    return all(x in ("gloo", "mpi") or (x == "nccl" and is_nccl_available()) for x in names)


def is_torchelastic_launched() -> bool:
    """Whether `torchrun` started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ
