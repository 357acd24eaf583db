"""How this process meets the other ranks, and which transport they then use.

Ranks that an MPI launcher introduced use MPI, if it is installed and understands that launcher.
All others meet through a store, and use sockets.
"""

from __future__ import annotations

import atexit
import contextlib
import datetime
import functools
import socket
import threading
import time
import urllib.parse
from typing import NamedTuple

from rillflow._comm import environment, world
from rillflow._comm.communicator import Communicator, LocalCommunicator
from rillflow._comm.environment import Place
from rillflow._comm.errors import DistNetworkError
from rillflow._comm.mpi import session
from rillflow._comm.mpi.communicator import MpiCommunicator
from rillflow._comm.sockets.communicator import SocketCommunicator
from rillflow._comm.sockets.mesh import Mesh
from rillflow._comm.sockets.rendezvous import Meeting
from rillflow._comm.stores.file import FileStore
from rillflow._comm.stores.store import HashStore, PrefixStore, Store
from rillflow._comm.stores.tcp import TCPStore
from rillflow._comm.waiting import attempts

_HANDOVER_SECONDS = 3.0  # The last job's rank 0 may be about to give the port back.


class _Job(NamedTuple):
    store: Store
    mesh: Mesh | None
    owns_store: bool
    is_implicit: bool = False
    """Whether a collective joined it, with no `init_process_group`."""


_job: _Job | None = None
_lock = threading.RLock()


def has_mpi_job() -> bool:
    """Whether a launcher started this very process as one of several that MPI can connect."""
    if environment.is_started_by_multiprocessing() or not environment.mentions_mpi():
        return False
    try:
        launched = environment.place()
    except RuntimeError:  # The launcher did not say how many there are, so the program must.
        return False
    return launched.size > 1 and environment.speaks_mpi(launched) and session.can_start()


def new_communicator(ranks: tuple[int, ...], name: str, timeout: float | None) -> Communicator:
    """The one place that picks a transport. All members must give the same `name`."""
    if len(ranks) == 1:
        return LocalCommunicator(ranks, timeout)
    if _job is None and has_mpi_job():
        return MpiCommunicator(ranks, name, timeout)
    return SocketCommunicator(ranks, name, timeout, _mesh)


def _mesh() -> Mesh:
    """Collectives need no `init_process_group`, if the environment says where to meet."""
    global _job
    with _lock:
        if _job is None:
            join("env://", world.place(), world.timeout())
            _job = _job and _job._replace(is_implicit=True)
        assert _job is not None and _job.mesh is not None
        return _job.mesh


def store() -> Store | None:
    """The store through which the ranks met."""
    return _job and _job.store


def open_store(url: str, place: Place, seconds: float) -> Store:
    """The store that an `init_method` names. Rank 0 serves one on TCP."""
    parts, timeout = urllib.parse.urlsplit(url), datetime.timedelta(seconds=seconds)
    made: Store
    if parts.scheme == "file":
        if not parts.path or parts.netloc not in ("", "localhost"):
            raise ValueError(f"init_method must be file:// and an absolute path, got {url!r}")
        made = FileStore(parts.path, place.size)
    elif parts.scheme == "tcp":
        if not parts.hostname or parts.port is None:
            raise ValueError(f"init_method must be tcp://HOST:PORT, got {url!r}")
        made = _tcp_store(parts.hostname, parts.port, place, timeout)
    elif place.size == 1:
        made = HashStore()
    elif isinstance(point := environment.meeting_point(place), str):
        made = FileStore(point, place.size)
        made._is_on_one_host = True
    else:
        made = _tcp_store(*point, place, timeout)
    made.set_timeout(timeout)
    return made


def _tcp_store(host: str, port: int, place: Place, timeout: datetime.timedelta) -> Store:
    if place.size == 1:
        return HashStore()
    if not port:
        raise ValueError("the port must be one that all ranks know, not 0")
    make = functools.partial(TCPStore, host, port, None, place.rank == 0, timeout, False, True)
    for _ in attempts(_HANDOVER_SECONDS) if place.rank == 0 else ():
        with contextlib.suppress(DistNetworkError):
            return make()
    return make()


def _close(store: Store) -> None:
    if isinstance(store, FileStore | TCPStore):
        store._close()


def _meet(
    source: str | Store, place: Place, seconds: float, prefix: str = ""
) -> tuple[Store, dict[int, socket.socket], list[str]]:
    """The store, a connection to each other rank, and every rank's host.

    The store of an earlier job may still have the port, and close it while a rank waits.
    """
    deadline = time.monotonic() + seconds
    for _ in attempts(float("inf")):
        left = max(round(deadline - time.monotonic(), 1), min(seconds, 0.1))
        with contextlib.ExitStack() as attempt:
            store = open_store(source, place, left) if isinstance(source, str) else source
            if store is not source:
                attempt.callback(_close, store)
            connections, hosts = {}, [""]
            if place.size > 1:
                meeting = Meeting(PrefixStore(prefix, store) if prefix else store, place, left)
                try:
                    connections, hosts = meeting.connections(), meeting.hosts
                except DistNetworkError:
                    if store is source or meeting.was_seen or time.monotonic() > deadline:
                        raise
                    continue
            attempt.pop_all()
            break
    return store, connections, hosts


def connect(name: str, url: str, place: Place, seconds: float) -> dict[int, socket.socket]:
    """Connections among processes that are numbered apart from the job, and may share its URL."""
    store, connections, _ = _meet(url, place, seconds, name)
    _close(store)  # A rank calls rank 0 only after its last read.
    return connections


def join(source: str | Store, place: Place, seconds: float) -> None:
    """Become a rank of the job that meets at a URL or in a store, unless this process is that."""
    global _job
    with _lock:
        if _job is not None and world.place() == place:
            return
        leave()
        store, connections, hosts = _meet(source, place, seconds)
        _job = _Job(store, Mesh(connections) if connections else None, store is not source)
        own = hosts[place.rank]
        world.settle(place, Place(hosts[: place.rank].count(own), hosts.count(own)))
        atexit.register(leave)
        try:  # Rank 0 must keep the store until all have read it.
            everyone = new_communicator(tuple(range(place.size)), "meeting", max(seconds, 10))
            everyone.barrier("init_process_group")
        except BaseException:
            leave()
            raise


def leave(*, unless_implicit: bool = False) -> None:
    """Undo `join`. The process is again what its environment says."""
    global _job
    with _lock:
        if (job := _job) is None or (unless_implicit and job.is_implicit):
            return
        _job = None
        atexit.unregister(leave)
        if job.owns_store:
            _close(job.store)
        if job.mesh is not None:
            job.mesh.close()
        world.settle(None, None)
        for listener in world.on_leave:
            listener()
