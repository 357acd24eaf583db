"""Point-to-point messages on MPI.

All communicators send through one of MPI's, since creating another takes every member. Each has a
range of tags, and starts its messages with its identity, so that a collision of tags is an error.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import numpy as np

from rillflow._comm import world
from rillflow._comm.communicator import Communicator, Message, Work
from rillflow._comm.mpi.session import current_session

_PREFIX_BYTES = 64  # The identity, padded so that what follows is aligned.


def _prefix(identity: str) -> bytes:
    return identity.encode().ljust(_PREFIX_BYTES)


def isend(
    owner: Communicator, identity: str, parts: Sequence[np.ndarray], destination: int, tag: int
) -> Work:
    session = current_session()
    tag = session.tag(identity, tag)
    data = np.concatenate([np.frombuffer(_prefix(identity), np.uint8), *parts])
    session.count(("sent to", destination, tag))
    with session.translating_errors("send"):
        request = session.keep_alive(session.messages.Isend(data, destination, tag))

    def is_completed() -> bool:
        with session.translating_errors("send"):
            return request.Test()

    needs = [(destination, "never counted", 1)]  # So any exit of the destination ends the wait.
    return Work(lambda: session.wait("send", is_completed, needs, owner.timeout), is_completed)


class MpiReceive:
    def __init__(
        self, owner: Communicator, identity: str, nbytes: int | None, source: int | None, tag: int
    ) -> None:
        session = self._session = current_session()
        session.check_process()
        self._owner, self._identity, self._source = owner, identity, source
        self._tag = tag = session.tag(identity, tag)
        self._status, self._fits = session.mpi.Status(), True
        self._needs = [] if source is None else self._count(source)
        origin = session.mpi.ANY_SOURCE if source is None else source
        with session.translating_errors("recv"):
            if nbytes is None:
                arrived = functools.partial(session.messages.Iprobe, origin, tag, self._status)
                session.wait("recv", arrived, self._needs, owner.timeout)
            size = self._status.count if nbytes is None else _PREFIX_BYTES + nbytes
            self._buffer = np.empty(size, np.uint8)
            self._request = session.keep_alive(session.messages.Irecv(self._buffer, origin, tag))

    def _count(self, source: int) -> list[tuple[int, Hashable, int]]:
        """Count this receive, and return the count of sends that the source must reach."""
        times = self._session.count(("received from", source, self._tag))
        return [(source, ("sent to", world.rank(), self._tag), times)]

    def is_completed(self) -> bool:
        mpi = self._session.mpi
        with self._session.translating_errors("recv"):
            try:
                return not self._request or self._request.Test(self._status)
            except mpi.Exception as error:
                if error.Get_error_class() != mpi.ERR_TRUNCATE:
                    raise
        self._fits = False
        return True

    def _cancel(self) -> bool:
        """False if the message arrived first."""
        self._request.Cancel()
        self._request.Wait(self._status)
        if is_cancelled := self._status.Is_cancelled():
            self._session.counts["received from", self._source, self._tag] -= 1
        return is_cancelled

    def wait(self, *, cancel_on_error: bool) -> Message:
        try:
            self._session.wait("recv", self.is_completed, self._needs, self._owner.timeout)
        except RuntimeError:
            if not cancel_on_error or not self._request or self._cancel():
                raise
        if (source := self._source) is None:
            source = self._source = self._status.source
            self._count(source)
        prefix, data = np.split(self._buffer, [_PREFIX_BYTES])
        if self._fits and prefix.tobytes() != _prefix(self._identity):
            raise RuntimeError(
                f"recv: rank {source} sent a message in another group, whose tag MPI cannot tell"
                " from this one; use another tag"
            )
        return Message(source, data if self._fits else None)
