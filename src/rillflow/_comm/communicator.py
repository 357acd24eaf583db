"""The interface through which ranks communicate, and its implementation for a single rank."""

from __future__ import annotations

import abc
import datetime
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from rillflow._comm import world
from rillflow._comm.errors import DistBackendError
from rillflow._comm.futures import Future
from rillflow._comm.waiting import attempts, seconds_in

T = TypeVar("T")


def as_bytes(array: np.ndarray) -> np.ndarray:
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)


def describe_array(array: np.ndarray) -> str:
    return f"{array.dtype} of shape {array.shape}"


class Work:
    """A communication that was started, and may not have finished."""

    def __init__(
        self,
        finish: Callable[[], Any],
        is_completed: Callable[[], bool],
        future: Future[list[Any]] | None = None,
    ) -> None:
        self._finish, self._is_completed = functools.cache(finish), is_completed
        self._future = future

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Block until its tensors may be used. An error that it met is raised here.

        After a `timeout` this raises, and the work goes on. Zero is the group's own limit.
        """
        if timeout and not any(self._is_completed() for _ in attempts(seconds_in(timeout))):
            raise DistBackendError(f"wait: timed out after {timeout.total_seconds():g} s")
        self._finish()
        return True

    def is_completed(self) -> bool:
        """Whether its tensors may be used. An error that it met is raised here too."""
        return self._is_completed() and self.wait()

    def get_future(self) -> Future[list[Any]]:
        """A future of the list of the tensors that a collective fills."""
        if self._future is None:
            raise RuntimeError("get_future: only a collective has a future, not a message")
        return self._future

    def result(self) -> list[Any]:
        """The tensors that a collective has filled."""
        return self.get_future().value()


class Message(NamedTuple):
    source: int
    data: np.ndarray | None
    """Its bytes, or None if they were more than the receiver had room for."""


class Receive(Protocol):
    """A receive that was posted."""

    def is_completed(self) -> bool: ...

    def wait(self, *, cancel_on_error: bool) -> Message:
        """Block until the message is there. If cancelled, the message goes to the next receive."""


class Communicator(abc.ABC):
    """Collectives and point-to-point messages among an ordered set of ranks.

    A `root`, and the entries of a list, go by position in `ranks`. `name` is the caller's, for
    errors. The ranks compare `name` and `details` first, and all raise if they differ. No call
    waits longer than `timeout`, or than the job's timeout if that is None.
    """

    allows_nccl: bool | None = None
    """Whether its collectives on GPUs may use NCCL. With None, the job says."""

    def __init__(self, ranks: tuple[int, ...], timeout: float | None = None) -> None:
        self.ranks, self.timeout = ranks, timeout
        self.position = ranks.index(world.rank()) if world.rank() in ranks else -1
        """This rank's index in `ranks`, or -1."""

    @abc.abstractmethod
    def start(self) -> None:
        """Initialise the transport now, from the main thread. Otherwise the first call does."""

    @abc.abstractmethod
    def close(self) -> None:
        """Free its resources. All members must, before it is used again."""

    @abc.abstractmethod
    def barrier(self, name: str = "barrier", details: object = "") -> None: ...

    @abc.abstractmethod
    def all_gather_object(self, name: str, value: Any, details: object = "") -> list[Any]: ...

    @abc.abstractmethod
    def broadcast_object(self, name: str, value: Any, root: int = 0) -> Any: ...

    @abc.abstractmethod
    def gather_object(self, name: str, value: Any, root: int) -> Any:
        """The list of all ranks' values on the root, and None elsewhere."""

    @abc.abstractmethod
    def scatter_object(self, name: str, values: Any, root: int) -> Any:
        """This rank's entry in the root's list."""

    @abc.abstractmethod
    def broadcast(self, array: np.ndarray, root: int, name: str = "broadcast") -> None:
        """Overwrite a contiguous array with the root's."""

    @abc.abstractmethod
    def reduce(
        self, *arrays: np.ndarray, op: str = "SUM", root: int | None = None, name: str
    ) -> None:
        """Reduce contiguous arrays in place, on all ranks if `root` is None.

        `op` is the value of a `ReduceOp`.
        """

    @abc.abstractmethod
    def all_to_all(
        self,
        name: str,
        outgoing: Sequence[np.ndarray | None],
        incoming: Sequence[int],
        details: str,
        *,
        compares_sizes: bool = True,
    ) -> list[np.ndarray]:
        """Send each rank an array, in any layout, and get the stated number of bytes from each.

        The same array for all makes it an all-gather; one for a single rank, a gather. The ranks
        need not compare sizes if `details` determine them.
        """

    @abc.abstractmethod
    def isend(self, parts: Sequence[np.ndarray], destination: int, tag: int) -> Work:
        """Start to send a copy of some byte arrays, as one message, to a rank of the job."""

    @abc.abstractmethod
    def irecv(self, nbytes: int | None, source: int | None, tag: int) -> Receive:
        """Post a receive from a rank of the job, or from any if `source` is None.

        Without `nbytes`, it first waits for a message to learn its size.
        """

    def fail_together(self, name: str, action: Callable[[], T]) -> T:
        """Run an action and return its result. If it raises on any rank, all ranks raise."""
        try:
            result = action()
        except Exception as error:
            self.all_gather_object(name, f"{type(error).__name__}: {error}")
            raise
        for rank, failure in zip(self.ranks, self.all_gather_object(name, None), strict=True):
            if failure is not None:
                raise RuntimeError(f"{name}: rank {rank} failed with {failure}")
        return result

    def _disagreement(self, name: str, calls: Sequence[str]) -> RuntimeError:
        firsts = {call: other for other, call in zip(self.ranks[::-1], calls[::-1], strict=True)}
        ordered = sorted((other, call) for call, other in firsts.items())
        listed = "; ".join(f"rank {other} calls {call}" for other, call in ordered)
        return RuntimeError(f"{name}: the ranks disagree: {listed}")

    def _check_sizes(self, name: str, sizes: Sequence[Sequence[Sequence[int]]]) -> None:
        """`sizes` has, for each rank, the bytes that it sends to each and expects from each."""
        for (i, (sends, _)), (j, (_, expects)) in itertools.product(enumerate(sizes), repeat=2):
            if sends[j] != expects[i]:
                raise RuntimeError(
                    f"{name}: rank {self.ranks[i]} sends {sends[j]} bytes to rank {self.ranks[j]},"
                    f" which expects {expects[i]}"
                )


class LocalCommunicator(Communicator):
    """For a single rank, which needs no transport."""

    def start(self) -> None:
        pass

    def close(self) -> None:
        pass

    def barrier(self, name: str = "barrier", details: object = "") -> None:
        pass

    def all_gather_object(self, name: str, value: Any, details: object = "") -> list[Any]:
        return [value]

    def broadcast_object(self, name: str, value: Any, root: int = 0) -> Any:
        return value

    def gather_object(self, name: str, value: Any, root: int) -> Any:
        return [value]

    def scatter_object(self, name: str, values: Any, root: int) -> Any:
        return values[0]

    def broadcast(self, array: np.ndarray, root: int, name: str = "broadcast") -> None:
        pass

    def reduce(
        self, *arrays: np.ndarray, op: str = "SUM", root: int | None = None, name: str
    ) -> None:
        pass

    def all_to_all(
        self,
        name: str,
        outgoing: Sequence[np.ndarray | None],
        incoming: Sequence[int],
        details: str,
        *,
        compares_sizes: bool = True,
    ) -> list[np.ndarray]:
        (array,) = outgoing
        data = np.empty(0, np.uint8) if array is None else as_bytes(array.copy())
        self._check_sizes(name, [[[data.size], incoming]])
        return [data]

    def isend(self, parts: Sequence[np.ndarray], destination: int, tag: int) -> Work:
        raise self._no_peer()

    def irecv(self, nbytes: int | None, source: int | None, tag: int) -> Receive:
        raise self._no_peer()

    def _no_peer(self) -> RuntimeError:
        return RuntimeError(f"the group must have a second rank, got only {list(self.ranks)}")
