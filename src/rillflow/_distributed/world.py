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
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from rillflow import _extras, _system
from rillflow._jit import cores

DEFAULT_TIMEOUT = 1800.0
HANDSHAKE, _FAREWELL = 1, 2  # Tags on the control communicator.
_SPIN_SECONDS, _LONGEST_NAP, _FAREWELL_SECONDS = 0.002, 0.002, 1.5
_OUTPUT_SECONDS = 0.5  # On an abort, mpiexec drops the output that it has not passed on yet.

_timeout: float | None = None


def _setting(default: int, *names: str) -> int:
    """The first of some launchers' environment variables that is set."""
    for name in (name for name in names if name in os.environ):
        if not os.environ[name].isdecimal():
            raise ValueError(f"{name} must be a whole number, got {os.environ[name]!r}")
        return int(os.environ[name])
    return default


@functools.cache
def rank() -> int:
    """This process's number in its job."""
    return _setting(0, "PMI_RANK", "OMPI_COMM_WORLD_RANK", "RANK")


@functools.cache
def size() -> int:
    """The number of processes in the job."""
    return _setting(1, "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE")


def local_rank() -> int:
    """This process's number among those on its host."""
    return _setting(rank(), "MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "LOCAL_RANK")


def local_size() -> int:
    """The number of the job's processes on this host."""
    return _setting(size(), *cores.LOCAL_SIZE_VARIABLES)


def timeout() -> float:
    """The seconds that a rank waits for others."""
    text = os.environ.get("RILLFLOW_TIMEOUT", DEFAULT_TIMEOUT)
    try:
        return _timeout or float(text)
    except ValueError:
        raise ValueError(f"RILLFLOW_TIMEOUT must be a number of seconds, got {text!r}") from None


def set_timeout(seconds: float | None) -> None:
    global _timeout
    _timeout = seconds


def _load_mpi() -> Any:
    if not any(name in os.environ for name in ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")):
        raise RuntimeError(
            f"this process is one of {size()} ranks, but no MPI launcher started it; use"
            " `python -m rillflow.distributed.launch` or `mpiexec`"
        )
    if local_size() == size():  # Nothing may listen beyond loopback.
        for name in ("FI_TCP_IFACE", "FI_SOCKETS_IFACE", "UCX_NET_DEVICES"):
            os.environ.setdefault(name, "lo")
    try:
        import mpi4py

        mpi4py.rc.initialize = mpi4py.rc.finalize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"several ranks need the `distributed` extra: {_extras.advice('distributed')}"
        ) from error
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
        self.control, self.messages = self.mpi.COMM_WORLD.Dup(), self.mpi.COMM_WORLD.Dup()
        self.control.Barrier()
        unlink_shared_memory(os.getpid())  # All ranks have it mapped by now.
        self.counts: collections.Counter[Hashable] = collections.Counter()
        self._departed: dict[int, collections.Counter[Hashable]] = {}
        self._unfinished: list[Any] = []
        self._process, self._failed, self._report = os.getpid(), False, sys.excepthook
        sys.excepthook = self._fail
        atexit.register(self._leave)

    def count(self, activity: Hashable) -> int:
        """Note that this rank takes part in an activity once more, and say how often it has."""
        if os.getpid() != self._process:
            raise RuntimeError("a process that a rank forked cannot communicate with other ranks")
        self.counts[activity] += 1
        return self.counts[activity]

    def keep(self, request: Any) -> Any:
        """Hold on to a request, and so to its buffer, for as long as MPI may use that."""
        self._unfinished = [*filter(None, self._unfinished), request]
        return request

    def wait(
        self, name: str, done: Callable[[], object], needs: Iterable[tuple[int, Hashable, int]]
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
            if waited > timeout():
                others = sorted({other for other, _, _ in needs} - {rank()})
                whom = f"the ranks {others}" if others else "any rank"
                raise RuntimeError(
                    f"{name}: waited {timeout():g} s for {whom}; RILLFLOW_TIMEOUT sets that limit"
                )
            time.sleep(min(waited / 16, _LONGEST_NAP))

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
            self.mpi.Finalize()
            return
        with socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as launcher:
            launcher.sendall(b"cmd=finalize\n")
            launcher.recv(64)


@functools.cache
def session() -> Session:
    return Session()
