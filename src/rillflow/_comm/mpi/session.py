"""This process's session with MPI: starting it, waiting with a deadline, and finalising it.

MPI starts at the first communication, so one process, and a loader's workers, never need it.
Each rank counts the collectives and messages that it takes part in, and sends these counts to the
others in an *exit notice*. A rank that waits for more than was counted then fails at once.

Long waits sleep here, not in MPI, which spins only while data moves. MPICH's own "heavy yield" is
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

from rillflow import _system
from rillflow._comm import environment, world
from rillflow._comm.errors import DistBackendError, PeerEndedError

_EXIT_NOTICE, _ABANDONED, _FIRST_FREE_TAG = range(3)  # Tags on the control communicator.
_SPIN_SECONDS, _LONGEST_SLEEP, _EXIT_SECONDS = 0.002, 0.002, 1.5
_OUTPUT_SECONDS = 0.5  # On an abort, mpiexec drops the output that it has not passed on yet.


def _cannot_join(reason: str) -> RuntimeError:
    return RuntimeError(
        f"this process is rank {world.rank()} of {world.size()}, but {reason}; {environment.ADVICE}"
    )


def _import_mpi() -> Any:
    """This loads the library, and does not start it."""
    import mpi4py

    mpi4py.rc.initialize = mpi4py.rc.finalize = False
    from mpi4py import MPI

    return MPI


def _speaks_pmi() -> bool:
    return "PMI_FD" in os.environ or "PMI_PORT" in os.environ


@functools.cache
def can_start() -> bool:
    """Whether an MPI is installed that understands the launcher. Another would end the process."""
    if world.local_size() == world.size():
        os.environ.setdefault("UCX_TLS", "self,sm")  # Shared memory opens no network port.
        for name in ("FI_TCP_IFACE", "FI_SOCKETS_IFACE", "UCX_NET_DEVICES"):
            os.environ.setdefault(name, "lo")  # Any other transport stays on loopback.
    try:
        mpi = _import_mpi()
    except (ImportError, RuntimeError):
        return False
    if mpi.Is_initialized():
        return mpi.COMM_WORLD.Get_size() > 1
    build = mpi.Get_library_version().lower()
    if _speaks_pmi():
        return "open mpi" not in build
    return "mpich configure" not in build or ("pmix" in build and "PMIX_RANK" in os.environ)


def _load_mpi() -> Any:
    if _speaks_pmi() and "PMIX_RANK" in os.environ:  # An outer launcher's would mislead MPICH.
        os.environ.setdefault("MPIR_CVAR_PMI_VERSION", "1")
    return _import_mpi()


def unlink_shared_memory(process: int) -> None:
    """Unlink the shared memory that MPI has mapped in a process, so that no crash leaks it."""
    with contextlib.suppress(OSError):
        for path in _system.mapped_files(process, r"/dev/shm/mpich_\w+"):
            path.unlink(missing_ok=True)


class Session:
    """The state of MPI in this process. An *activity* is a key under which it counts calls."""

    def __init__(self) -> None:
        self.mpi = _load_mpi()
        self._owned = not self.mpi.Is_initialized()
        if self._owned:
            self.mpi.Init_thread(self.mpi.THREAD_MULTIPLE)
        found = self.mpi.COMM_WORLD.Get_rank(), self.mpi.COMM_WORLD.Get_size()
        if found != world.place():
            raise _cannot_join(f"MPI takes it for rank {found[0]} of {found[1]}")
        self._tags = self.mpi.COMM_WORLD.Get_attr(self.mpi.TAG_UB) + 1 - _FIRST_FREE_TAG
        self.control, self.messages = self.mpi.COMM_WORLD.Dup(), self.mpi.COMM_WORLD.Dup()
        self.control.Barrier()
        unlink_shared_memory(os.getpid())  # All ranks have it mapped by now.
        self.counts: collections.Counter[Hashable] = collections.Counter()
        self._exited: dict[int, collections.Counter[Hashable]] = {}
        self._abandoned: dict[Hashable, int] = {}
        self._unfinished: list[Any] = []
        self._lock = threading.Lock()
        self._process, self._failed, self._excepthook = os.getpid(), False, sys.excepthook
        sys.excepthook = self._note_failure
        atexit.register(self._finalize)

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("a process that a rank forked cannot communicate with other ranks")

    def count(self, activity: Hashable) -> int:
        """Increment this rank's count for an activity, and return it."""
        self.check_process()
        with self._lock:
            self.counts[activity] += 1
            return self.counts[activity]

    def keep_alive(self, request: Any) -> Any:
        """Keep a reference to a request, and so to its buffer, until it completes."""
        with self._lock:
            self._unfinished = [*filter(None, self._unfinished), request]
        return request

    def tag(self, channel: str, number: int = 0) -> int:
        """A tag that ranks derive without communicating: a channel's tags start at its hash."""
        return _FIRST_FREE_TAG + (zlib.crc32(channel.encode()) + number) % self._tags

    def free(self, communicator: Any, activity: Hashable) -> None:
        """Free an MPI communicator, of which there can be only about 2000. This does not block.

        An abandoned one is kept: MPI would deliver its unread messages to a later one.
        """
        if os.getpid() != self._process or self.mpi.Is_finalized():
            return
        if self.abandoned_by(activity) is None:
            communicator.Free()

    @contextlib.contextmanager
    def translating_errors(self, name: str) -> Iterator[None]:
        """Raise an MPI error as RuntimeError, at once, since later errors overwrite its text."""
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
        """Poll until `done()`. Each need is a rank, an activity, and the count it must reach."""
        start, needs = time.monotonic(), list(needs)
        while not done():
            waited = time.monotonic() - start
            if waited < _SPIN_SECONDS:
                _system.yield_core()
                continue
            self._read_exit_notices()
            for other, activity, times in needs:
                if other in self._exited and self._exited[other][activity] < times and not done():
                    raise PeerEndedError(f"{name}: rank {other} ended without taking part")
            if waited > (seconds := limit or world.timeout()):
                others = sorted({other for other, _, _ in needs} - {world.rank()})
                whom = f"the ranks {others}" if others else "any rank"
                raise DistBackendError(
                    f"{name}: waited {seconds:g} s for {whom}; the group's timeout or"
                    " RILLFLOW_TIMEOUT sets that limit"
                )
            time.sleep(min(waited / 16, _LONGEST_SLEEP))

    def abandon(self, activity: Hashable, ranks: Iterable[int]) -> None:
        """Tell the ranks that are still running that this one has stopped waiting for them."""
        self._abandoned[activity] = world.rank()
        for other in set(ranks) - {world.rank(), *self._exited}:
            self.keep_alive(self.control.isend((activity, world.rank()), other, _ABANDONED))

    def abandoned_by(self, activity: Hashable) -> int | None:
        while message := self.control.improbe(tag=_ABANDONED):
            self._abandoned.setdefault(*message.recv())
        return self._abandoned.get(activity)

    def _read_exit_notices(self) -> None:
        while message := self.control.improbe(tag=_EXIT_NOTICE):
            other, counts = message.recv()
            self._exited[other] = counts

    def _note_failure(self, *exception: Any) -> None:
        self._failed = True
        self._excepthook(*exception)

    def _finalize(self) -> None:
        if os.getpid() != self._process or not self._owned or self.mpi.Is_finalized():
            return
        ours = "RILLFLOW_LAUNCHED" in os.environ
        if self._failed:  # Our launcher ends the job on seeing the exit status. Others are told.
            if not ours:
                sys.stdout.flush()
                time.sleep(_OUTPUT_SECONDS)
                self.mpi.COMM_WORLD.Abort(1)
            elif self._exited:  # One of those may be the cause, so its status should come first.
                time.sleep(1.5 * _EXIT_SECONDS)
            return
        others = [other for other in range(world.size()) if other != world.rank()]
        notices = [self.control.isend((world.rank(), self.counts), r, _EXIT_NOTICE) for r in others]
        # Finalising waits for every rank, which would hide a failing exit status from our launcher.
        deadline = time.monotonic() + (_EXIT_SECONDS if ours else float("inf"))
        while time.monotonic() < deadline:
            self._read_exit_notices()
            if self.mpi.Request.Testall(notices) and len(self._exited) == len(others):
                break
            time.sleep(_LONGEST_SLEEP)
        if not ours:
            self.abandoned_by(None)  # MPI complains of messages that were never read.
            self.mpi.Finalize()
            return
        with socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as launcher:
            launcher.sendall(b"cmd=finalize\n")
            launcher.recv(64)


@functools.cache
def current_session() -> Session:
    return Session()
