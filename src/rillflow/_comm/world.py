"""This process's place in its job, and its session with MPI.

MPI starts at the first communication, so one process, and a loader's workers, never need it.
Nothing here waits without a deadline. A rank that ends says farewell with a count of all that it
took part in, so another that waits for more than that fails at once.

Long waits nap here, not in MPI, which spins only while data moves. MPICH's own "heavy yield" is
left off: where ranks share cores, it doubles the time of an exchange.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import os
import socket
import sys
import threading
import time
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from rillflow import _extras, _system
from rillflow._comm import launchers

DEFAULT_TIMEOUT = 1800.0
_FAREWELL, _GAVE_UP, _FIRST_FREE_TAG = range(3)  # Tags on the control communicator.
_SPIN_SECONDS, _LONGEST_NAP, _FAREWELL_SECONDS = 0.002, 0.002, 1.5
_OUTPUT_SECONDS = 0.5  # On an abort, mpiexec drops the output that it has not passed on yet.

_timeout: float | None = None


@functools.cache
def _place() -> launchers.Place:
    return launchers.place()


@functools.cache
def rank() -> int:
    """This process's number in its job."""
    return _place().rank


@functools.cache
def size() -> int:
    """The number of processes in the job."""
    return _place().size


def local_rank() -> int:
    """This process's number among those on its host."""
    return launchers.local_place(_place()).rank


def local_size() -> int:
    """The number of the job's processes on this host."""
    return launchers.local_place(_place()).size


def check_place() -> None:
    """A program may set `RANK` and `WORLD_SIZE` itself, after they were read."""
    if (now := launchers.place()) != _place():
        raise RuntimeError(
            f"this process was started as rank {rank()} of {size()}, and cannot become rank"
            f" {now.rank} of {now.size}; {launchers.ADVICE}"
        )


def default_timeout() -> float:
    text = os.environ.get("RILLFLOW_TIMEOUT", DEFAULT_TIMEOUT)
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"RILLFLOW_TIMEOUT must be a number of seconds, got {text!r}") from None


def timeout() -> float:
    """The seconds that a rank waits for others, in a group with no limit of its own."""
    return _timeout or default_timeout()


def set_timeout(seconds: float | None) -> None:
    global _timeout
    _timeout = seconds


def _cannot_join(reason: str) -> RuntimeError:
    return RuntimeError(
        f"this process is rank {rank()} of {size()}, but {reason}; {launchers.ADVICE}"
    )


def _load_mpi() -> Any:
    if not launchers.speaks_mpi(_place()):
        raise _cannot_join("no MPI launcher started it")
    if local_size() == size():
        os.environ.setdefault("UCX_TLS", "self,sm")  # Shared memory has no port for a stranger.
        for name in ("FI_TCP_IFACE", "FI_SOCKETS_IFACE", "UCX_NET_DEVICES"):
            os.environ.setdefault(name, "lo")  # Any other transport stays on loopback.
    try:
        import mpi4py

        mpi4py.rc.initialize = mpi4py.rc.finalize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"several ranks need the `distributed` extra: {_extras.advice('distributed')}"
        ) from error
    if "PMI_FD" in os.environ or "PMI_PORT" in os.environ:
        if "PMIX_RANK" in os.environ:  # That is from an outer launcher, and would mislead MPICH.
            os.environ.setdefault("MPIR_CVAR_PMI_VERSION", "1")
    elif "PMIX_RANK" in os.environ and not MPI.Is_initialized():
        build = MPI.Get_library_version().lower()
        if "mpich configure" in build and "pmix" not in build:  # Its start would end the process.
            raise _cannot_join(
                "its launcher speaks PMIx, and this MPICH does not (`srun` needs `--mpi=pmi2`)"
            )
    return MPI


def unlink_shared_memory(process: int) -> None:
    """Take the names from what MPI has mapped in a process, so that no end can leave it behind."""
    with contextlib.suppress(OSError):
        for path in _system.mapped_files(process, r"/dev/shm/mpich_\w+"):
            path.unlink(missing_ok=True)


class Session:
    """MPI, from its start to this process's end."""

    def __init__(self) -> None:
        self.mpi = _load_mpi()
        self._owned = not self.mpi.Is_initialized()
        if self._owned:
            self.mpi.Init_thread(self.mpi.THREAD_MULTIPLE)
        found = self.mpi.COMM_WORLD.Get_rank(), self.mpi.COMM_WORLD.Get_size()
        if found != _place():
            raise _cannot_join(f"MPI takes it for rank {found[0]} of {found[1]}")
        self._tags = self.mpi.COMM_WORLD.Get_attr(self.mpi.TAG_UB) + 1 - _FIRST_FREE_TAG
        self.control, self.messages = self.mpi.COMM_WORLD.Dup(), self.mpi.COMM_WORLD.Dup()
        self.control.Barrier()
        unlink_shared_memory(os.getpid())  # All ranks have it mapped by now.
        self.counts: collections.Counter[Hashable] = collections.Counter()
        self._departed: dict[int, collections.Counter[Hashable]] = {}
        self._gave_up: dict[Hashable, int] = {}
        self._unfinished: list[Any] = []
        self._lock = threading.Lock()
        self._process, self._failed, self._report = os.getpid(), False, sys.excepthook
        sys.excepthook = self._fail
        atexit.register(self._leave)

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("a process that a rank forked cannot communicate with other ranks")

    def count(self, activity: Hashable) -> int:
        """Note that this rank takes part in an activity once more, and say how often it has."""
        self.check_process()
        with self._lock:
            self.counts[activity] += 1
            return self.counts[activity]

    def keep(self, request: Any) -> Any:
        """Hold on to a request, and so to its buffer, for as long as MPI may use that."""
        with self._lock:
            self._unfinished = [*filter(None, self._unfinished), request]
        return request

    def tag(self, channel: str, number: int = 0) -> int:
        """A tag that ranks agree on without meeting. Each channel's tags start at its hash."""
        return _FIRST_FREE_TAG + (zlib.crc32(channel.encode()) + number) % self._tags

    def free(self, communicator: Any, activity: Hashable) -> None:
        """MPI has room for only about 2000. Freeing one waits for no other rank.

        One in which a rank gave up is kept: MPI would hand its unread messages to a later one.
        """
        if os.getpid() != self._process or self.mpi.Is_finalized():
            return
        if self.who_gave_up(activity) is None:
            communicator.Free()

    @contextlib.contextmanager
    def explaining(self, name: str) -> Iterator[None]:
        """MPI's exception holds only a code, whose text later errors overwrite. So read it now."""
        try:
            yield
        except self.mpi.Exception as error:
            raise RuntimeError(f"{name}: MPI failed: {' '.join(str(error).split())}") from None

    def wait(
        self,
        name: str,
        done: Callable[[], object],
        needs: Iterable[tuple[int, Hashable, int]],
        limit: float | None,
    ) -> None:
        """Poll until `done()`. A need is a rank, an activity, and how often it must take part."""
        start, needs = time.monotonic(), list(needs)
        while not done():
            waited = time.monotonic() - start
            if waited < _SPIN_SECONDS:
                _system.yield_core()
                continue
            self._hear_farewells()
            for other, activity, times in needs:
                if (
                    other in self._departed
                    and self._departed[other][activity] < times
                    and not done()
                ):
                    raise RuntimeError(f"{name}: rank {other} ended without taking part")
            if waited > (seconds := limit or timeout()):
                others = sorted({other for other, _, _ in needs} - {rank()})
                whom = f"the ranks {others}" if others else "any rank"
                raise RuntimeError(
                    f"{name}: waited {seconds:g} s for {whom}; the group's timeout or"
                    " RILLFLOW_TIMEOUT sets that limit"
                )
            time.sleep(min(waited / 16, _LONGEST_NAP))

    def give_up(self, activity: Hashable, ranks: Iterable[int]) -> None:
        """Tell the ranks that may yet come that this one no longer waits for them."""
        self._gave_up[activity] = rank()
        for other in set(ranks) - {rank(), *self._departed}:
            self.keep(self.control.isend((activity, rank()), other, _GAVE_UP))

    def who_gave_up(self, activity: Hashable) -> int | None:
        while message := self.control.improbe(tag=_GAVE_UP):
            self._gave_up.setdefault(*message.recv())
        return self._gave_up.get(activity)

    def _hear_farewells(self) -> None:
        while message := self.control.improbe(tag=_FAREWELL):
            other, counts = message.recv()
            self._departed[other] = counts

    def _fail(self, *exception: Any) -> None:
        self._failed = True
        self._report(*exception)

    def _leave(self) -> None:
        if os.getpid() != self._process or not self._owned or self.mpi.Is_finalized():
            return
        ours = "RILLFLOW_LAUNCHED" in os.environ
        if self._failed:  # Our launcher ends the job on seeing the exit status. Others are told.
            if not ours:
                sys.stdout.flush()
                time.sleep(_OUTPUT_SECONDS)
                self.mpi.COMM_WORLD.Abort(1)
            elif self._departed:  # One of those may be the cause, so its status should come first.
                time.sleep(1.5 * _FAREWELL_SECONDS)
            return
        others = [other for other in range(size()) if other != rank()]
        farewells = [self.control.isend((rank(), self.counts), r, _FAREWELL) for r in others]
        # Finalising waits for every rank, which would hide a failing exit status from our launcher.
        deadline = time.monotonic() + (_FAREWELL_SECONDS if ours else float("inf"))
        while time.monotonic() < deadline:
            self._hear_farewells()
            if self.mpi.Request.Testall(farewells) and len(self._departed) == len(others):
                break
            time.sleep(_LONGEST_NAP)
        if not ours:
            self.who_gave_up(None)  # MPI complains of messages that were never read.
            self.mpi.Finalize()
            return
        with socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as launcher:
            launcher.sendall(b"cmd=finalize\n")
            launcher.recv(64)


@functools.cache
def session() -> Session:
    return Session()
