"""Process groups, and the choice of a communicator for some ranks."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rillflow import _lazy
from rillflow._comm import world
from rillflow._comm.communicator import Communicator, Work
from rillflow._comm.futures import Future
from rillflow._core.checks import as_int, describe
from rillflow._core.modes import flush

if TYPE_CHECKING:
    import concurrent.futures


class _Thread(threading.local):
    serves: ProcessGroup | None = None
    """The group whose background work this thread does."""
    is_blocking = False


_thread = _Thread()


@contextlib.contextmanager
def blocking() -> Iterator[None]:
    """In the block, even a collective with `async_op` ends before its call returns.

    So callbacks run in this thread, and the collectives in them come in one order on all ranks.
    """
    before, _thread.is_blocking = _thread.is_blocking, True
    try:
        yield
    finally:
        _thread.is_blocking = before


def _new_communicator(ranks: tuple[int, ...], name: str, timeout: float | None) -> Communicator:
    from rillflow._comm import job  # Slow to import: it has all transports and stores.

    return job.new_communicator(ranks, name, timeout)


@functools.cache
def communicator_of(ranks: tuple[int, ...]) -> Communicator:
    """The one for the framework's own collectives, such as those of global tensors."""
    return _new_communicator(ranks, "", None)


def world_communicator() -> Communicator:
    return communicator_of(tuple(range(world.size())))


class ProcessGroup:
    """Some of the job's ranks. All of them must call its collectives in the same order."""

    def __init__(self, ranks: Sequence[int], name: str, timeout: float | None = None) -> None:
        self._communicator = _new_communicator(tuple(ranks), name, timeout)
        self._is_destroyed = False
        self._last: concurrent.futures.Future[None] | None = None
        self._last_on_gpu: Any = None

    def __repr__(self) -> str:
        return f"ProcessGroup(ranks={list(self._communicator.ranks)})"

    def __deepcopy__(self, memo: object) -> ProcessGroup:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a ProcessGroup cannot be pickled: it belongs to a running job")

    def rank(self) -> int:
        """This process's position in the group, or -1."""
        return self._communicator.position

    def size(self) -> int:
        """The number of ranks in the group."""
        return len(self._communicator.ranks)

    def _position(self, name: str, rank: Any, group_rank: Any = None) -> int:
        """The position of a rank that is named by its number in the job, or by that position."""
        if (rank is None) == (group_rank is None):
            raise ValueError(f"exactly one of {name} and group_{name} must be given")
        choices = self._communicator.ranks if group_rank is None else range(self.size())
        if (given := as_int(name, group_rank if rank is None else rank)) not in choices:
            raise ValueError(f"{name} must be one of the group's {list(choices)}, got {given}")
        return choices.index(given)

    def _position_or_first(self, name: str, rank: Any, group_rank: Any) -> int:
        return 0 if rank is None and group_rank is None else self._position(name, rank, group_rank)

    @functools.cached_property
    def _executor(self) -> concurrent.futures.Executor:
        """A transport computes only inside its calls, so work in the background needs a thread."""
        return _lazy.module("concurrent.futures").ThreadPoolExecutor(1, "rillflow-collectives")

    def _run(
        self,
        job: Callable[[Communicator], None],
        async_op: bool = False,
        filled: Iterable[Any] = (),
        used: Iterable[Any] = (),
    ) -> Work | None:
        """Run a collective after those already queued. Ranks outside the group do nothing.

        `filled` has the tensors that it writes, and `used` any others. A callback of its future may
        start another collective and wait for it, so in the group's thread that one runs at once.
        """
        if self.rank() < 0:
            return None
        self._check_alive()
        flush("a collective runs")  # Here, since another thread would not use compiled code.
        if not async_op:
            self._drain()
            self._follow_gpu()
            job(self._communicator)
            return None
        future: Future[list[Any]] = Future()
        tensors = [x for x in filled if x is not None]

        def run() -> list[Any]:
            job(self._communicator)
            return tensors

        if _thread.is_blocking or _thread.serves is self:
            self._drain()
            self._follow_gpu()
            future._settle_by(run)
        elif on_gpu := [x for x in (*tensors, *used) if x is not None and x.is_cuda]:
            self._drain()
            work = _lazy.module("rillflow._comm.gpu_work").GpuWork(run, on_gpu)
            self._last_on_gpu = work.order
            return work
        else:
            self._communicator.start()
            self._last = self._executor.submit(self._serve, future, run)
        return Work(future.wait, future.done, future)

    def _serve(self, future: Future[list[Any]], run: Callable[[], list[Any]]) -> None:
        _thread.serves = self
        try:
            future._settle_by(run)
        finally:
            _thread.serves = None

    def _check_alive(self) -> None:
        if self._is_destroyed:
            raise ValueError("group must be in use, but destroy_process_group() has ended it")

    def _drain(self) -> None:
        if self._last is not None and _thread.serves is not self:
            self._last.exception()  # It waits, and raises nothing.

    def _follow_gpu(self) -> None:
        """Have the current stream wait for the work that this group has queued apart."""
        order, self._last_on_gpu = self._last_on_gpu, None
        if order is not None:
            order()

    def _destroy(self) -> None:
        self._drain()
        self._is_destroyed = True
        self._communicator.close()
        if executor := vars(self).pop("_executor", None):
            executor.shutdown()


@functools.cache
def world_group() -> ProcessGroup:
    return ProcessGroup(range(world.size()), "world")


_group_counts: collections.Counter[tuple[str, tuple[int, ...]]] = collections.Counter()


def make_group(ranks: Sequence[int], timeout: float | None, kind: str = "group") -> ProcessGroup:
    """A new group, named by a count. So its members must create their groups in one order."""
    _group_counts[key := (kind, tuple(ranks))] += 1
    return ProcessGroup(ranks, f"{kind} {_group_counts[key]}", timeout)


def _forget_groups() -> None:
    communicator_of.cache_clear()
    world_group.cache_clear()
    _group_counts.clear()


world.on_leave.append(_forget_groups)
world.on_move.append(_forget_groups)


def resolved(group: ProcessGroup | None) -> ProcessGroup:
    if not isinstance(group, ProcessGroup | None):
        raise TypeError(f"group must come from new_group(), not be {describe(group)}")
    return world_group() if group is None else group
