"""Groups as users see them: the ranks of local tensors' collectives, run at once or behind."""

from __future__ import annotations

import collections
import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._comm import world
from rillflow._comm.communicator import Communicator
from rillflow._core.checks import as_int, describe


@functools.cache
def communicator_of(ranks: tuple[int, ...]) -> Communicator:
    return Communicator(ranks)


def world_communicator() -> Communicator:
    return communicator_of(tuple(range(world.size())))


class Work:
    """A communication that was started, and may not have finished."""

    def __init__(self, finish: Callable[[], Any], is_completed: Callable[[], bool]) -> None:
        self._finish, self._is_completed = functools.cache(finish), is_completed

    def wait(self) -> bool:
        """Block until its tensors may be used. An error that it met is raised here."""
        self._finish()
        return True

    def is_completed(self) -> bool:
        """Whether its tensors may be used. An error that it met is raised here too."""
        return self._is_completed() and self.wait()


class ProcessGroup:
    """Some of the job's ranks. All of them must call its collectives in the same order."""

    def __init__(self, ranks: Sequence[int], name: str, timeout: float | None = None) -> None:
        self._group, self._is_destroyed = Communicator(tuple(ranks), name, timeout), False
        self._last: concurrent.futures.Future[None] | None = None

    def __repr__(self) -> str:
        return f"ProcessGroup(ranks={list(self._group.ranks)})"

    def __deepcopy__(self, memo: object) -> ProcessGroup:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a ProcessGroup cannot be pickled: it belongs to a running job")

    def rank(self) -> int:
        """This process's position in the group, or -1."""
        return self._group.position

    def size(self) -> int:
        """The number of ranks in the group."""
        return len(self._group.ranks)

    def _position(self, name: str, rank: Any, group_rank: Any = None) -> int:
        """The position of a rank that is named by its number in the job, or by that position."""
        if (rank is None) == (group_rank is None):
            raise ValueError(f"exactly one of {name} and group_{name} must be given")
        choices = self._group.ranks if group_rank is None else range(self.size())
        if (given := as_int(name, group_rank if rank is None else rank)) not in choices:
            raise ValueError(f"{name} must be one of the group's {list(choices)}, got {given}")
        return choices.index(given)

    def _position_or_first(self, name: str, rank: Any, group_rank: Any) -> int:
        return 0 if rank is None and group_rank is None else self._position(name, rank, group_rank)

    @functools.cached_property
    def _behind(self) -> concurrent.futures.Executor:
        """MPI moves data only inside its calls, so work in the background needs a thread."""
        return concurrent.futures.ThreadPoolExecutor(1, "rillflow-collectives")

    def _run(self, job: Callable[[Communicator], None], async_op: bool = False) -> Work | None:
        """Ranks outside the group do nothing."""
        if self.rank() < 0:
            return None
        self._check_alive()
        if async_op:
            if self.size() > 1:
                world.session()  # MPI must start in the main thread.
            future = self._last = self._behind.submit(job, self._group)
            return Work(future.result, future.done)
        self._drain()
        job(self._group)
        return None

    def _check_alive(self) -> None:
        if self._is_destroyed:
            raise ValueError("group must be in use, but destroy_process_group() has ended it")

    def _drain(self) -> None:
        if self._last is not None:
            concurrent.futures.wait([self._last])

    def _destroy(self) -> None:
        self._drain()
        self._is_destroyed = True
        self._group.disconnect()
        if behind := vars(self).pop("_behind", None):
            behind.shutdown()


@functools.cache
def whole_job() -> ProcessGroup:
    return ProcessGroup(range(world.size()), "world")


_made: collections.Counter[tuple[str, tuple[int, ...]]] = collections.Counter()


def another_group(ranks: Sequence[int], timeout: float | None, kind: str = "group") -> ProcessGroup:
    """A group with a queue of its own. Its members make theirs in the same order."""
    _made[key := (kind, tuple(ranks))] += 1
    return ProcessGroup(ranks, f"{kind} {_made[key]}", timeout)


def resolved(group: ProcessGroup | None) -> ProcessGroup:
    if not isinstance(group, ProcessGroup | None):
        raise TypeError(f"group must come from new_group(), not be {describe(group)}")
    return whole_job() if group is None else group
