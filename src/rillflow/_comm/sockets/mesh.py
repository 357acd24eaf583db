"""A connection to every other rank, and the matching of messages with receives.

A thread reads each connection, so a send never waits for its receive, and the end of a rank is
known as soon as the system closes its sockets.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow import _system
from rillflow._comm import world
from rillflow._comm.errors import DistBackendError, PeerEndedError

COLLECTIVE, _ABANDONED = -1, -2  # Users' tags are not negative.
_HEADER = struct.Struct("<16sqQQ")  # The channel, the tag, and the bytes of the label and the data.
_JOINED_BYTES = 2**14
_BUFFER_BYTES = 2**22
_TICK_SECONDS, _CLOSING_SECONDS = 0.25, 5.0

_open: weakref.WeakSet[Mesh] = weakref.WeakSet()


class Frame(NamedTuple):
    source: int
    label: bytes
    data: np.ndarray


class Posted:
    """A receive from any of some ranks."""

    def __init__(self, channel: bytes, tag: int, sources: Sequence[int]) -> None:
        self.key, self.sources = (channel, tag), sources
        self.frame: Frame | None = None


def _fill(connection: socket.socket, buffer: Any) -> None:
    rest = memoryview(buffer)
    while rest.nbytes:
        try:
            count = connection.recv_into(rest)
        except TimeoutError as error:
            if error.errno is not None:  # TCP gave up; without a number, a tick has passed.
                raise
            continue
        if not count:
            raise ConnectionResetError
        rest = rest[count:]


def _take_first(queues: dict[Any, list[Any]], key: Any, matches: Any) -> Any:
    for index, entry in enumerate(queue := queues.get(key, [])):
        if matches(entry):
            del queue[index]
            if not queue:
                del queues[key]
            return entry
    return None


def _timed_out(name: str, seconds: float, ranks: Sequence[int]) -> DistBackendError:
    return DistBackendError(
        f"{name}: waited {seconds:g} s for the ranks {sorted(ranks)}; the group's timeout or"
        " RILLFLOW_TIMEOUT sets that limit"
    )


def _ended(name: str, ranks: Sequence[int]) -> PeerEndedError:
    return PeerEndedError(f"{name}: rank {ranks[0]} ended without taking part")


class Mesh:
    """A *channel* is 16 bytes that name a communicator."""

    def __init__(self, connections: dict[int, socket.socket]) -> None:
        self._connections, self._process = connections, os.getpid()
        self._sending = {rank: threading.Lock() for rank in connections}
        self._changed = threading.Condition()
        self._arrived: dict[tuple[bytes, int], list[Frame]] = {}
        self._posted: dict[tuple[bytes, int], list[Posted]] = {}
        self._ended: set[int] = set()
        self._abandoned: dict[bytes, int] = {}
        self._is_closed = False
        _open.add(self)
        for rank, connection in connections.items():
            connection.settimeout(_TICK_SECONDS)
            if connection.family in (socket.AF_INET, socket.AF_INET6):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            else:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            name = f"rillflow-rank-{rank}"
            threading.Thread(target=self._read, args=(rank,), name=name, daemon=True).start()

    def _read(self, rank: int) -> None:
        connection, header = self._connections[rank], bytearray(_HEADER.size)
        try:
            with contextlib.suppress(OSError):
                while True:
                    _fill(connection, header)
                    channel, tag, label_bytes, data_bytes = _HEADER.unpack(header)
                    _fill(connection, label := bytearray(label_bytes))
                    _fill(connection, data := np.empty(data_bytes, np.uint8))
                    self._deliver(channel, tag, Frame(rank, bytes(label), data))
                    del data
        finally:
            with self._changed:
                self._ended.add(rank)
                self._changed.notify_all()
            self._hang_up(rank)

    def _deliver(self, channel: bytes, tag: int, frame: Frame) -> None:
        with self._changed:
            if tag == _ABANDONED:
                self._abandoned.setdefault(channel, frame.source)
            elif posted := _take_first(
                self._posted, (channel, tag), lambda x: frame.source in x.sources
            ):
                posted.frame = frame
            else:
                self._arrived.setdefault((channel, tag), []).append(frame)
            self._changed.notify_all()

    def _hang_up(self, rank: int) -> None:
        with contextlib.suppress(OSError):
            self._connections[rank].shutdown(socket.SHUT_WR)

    def check_open(self, name: str) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("a process that a rank forked cannot communicate with other ranks")
        if self._is_closed:
            raise RuntimeError(f"{name}: destroy_process_group() has ended this group's job")

    def send(
        self,
        name: str,
        rank: int,
        key: tuple[bytes, int],
        label: bytes,
        parts: Sequence[np.ndarray],
        limit: float | None,
    ) -> None:
        """Hand some byte arrays to the system, as one message. `key` is a channel and a tag."""
        size = sum(part.size for part in parts)
        pieces: list[Any] = [_HEADER.pack(*key, len(label), size) + label, *parts]
        with self._sending[rank]:
            try:
                for piece in [b"".join(pieces)] if size <= _JOINED_BYTES else pieces:
                    self._write(name, rank, memoryview(piece), limit)
            except BaseException as error:
                self._hang_up(rank)  # Nothing can follow a part of a message.
                if isinstance(error, OSError):
                    raise _ended(name, [rank]) from None
                raise

    def _write(self, name: str, rank: int, rest: memoryview, limit: float | None) -> None:
        stalled = 0.0
        while rest.nbytes:
            try:
                rest, stalled = rest[self._connections[rank].send(rest) :], 0.0
            except TimeoutError:
                if (stalled := stalled + _TICK_SECONDS) > (seconds := limit or world.timeout()):
                    raise _timed_out(name, seconds, [rank]) from None

    def post(self, channel: bytes, tag: int, sources: Sequence[int]) -> Posted:
        """Receives take messages in the order in which they were posted."""
        posted = Posted(channel, tag, sources)
        with self._changed:
            posted.frame = _take_first(self._arrived, posted.key, lambda x: x.source in sources)
            if posted.frame is None:
                self._posted.setdefault(posted.key, []).append(posted)
        return posted

    def cancel(self, posted: Posted) -> bool:
        """False if its message came first."""
        with self._changed:
            _take_first(self._posted, posted.key, lambda x: x is posted)
            return posted.frame is None

    def is_settled(self, posted: Posted) -> bool:
        """Whether its message has come, or never will."""
        return posted.frame is not None or self._ended.issuperset(posted.sources)

    def wait(self, name: str, receives: Sequence[Posted], limit: float | None) -> list[Frame]:
        start = time.monotonic()
        with self._changed:
            while pending := [x for x in receives if x.frame is None]:
                for posted in filter(self.is_settled, pending):
                    raise _ended(name, posted.sources)
                if pending[0].key[1] == COLLECTIVE:
                    self.check_usable(name, pending[0].key[0])
                if (left := start + (seconds := limit or world.timeout()) - time.monotonic()) < 0:
                    raise _timed_out(name, seconds, [r for x in pending for r in x.sources])
                self._changed.wait(min(left, _TICK_SECONDS))
        return [x.frame for x in receives if x.frame is not None]

    def abandon(self, channel: bytes, ranks: Sequence[int]) -> None:
        """Tell the other members that this one has stopped waiting for them in a collective."""
        if channel not in self._abandoned:
            self._abandoned[channel] = world.rank()
            for rank in ranks:
                with contextlib.suppress(DistBackendError):
                    self.send("", rank, (channel, _ABANDONED), b"", (), _CLOSING_SECONDS)

    def check_usable(self, name: str, channel: bytes) -> None:
        if (rank := self._abandoned.get(channel)) is not None:
            raise PeerEndedError(
                f"{name}: rank {rank} gave up waiting in this group, which cannot be used again"
            )

    def close(self) -> None:
        """Others hang up in turn. Closing sooner would have TCP drop what is still on its way."""
        if os.getpid() != self._process or self._is_closed:
            return
        self._is_closed = True
        for rank in self._connections:
            self._hang_up(rank)
        with self._changed:
            self._changed.wait_for(lambda: self._ended >= set(self._connections), _CLOSING_SECONDS)
        self._drop()

    def _drop(self) -> None:
        for connection in self._connections.values():
            connection.close()


def _drop_in_child() -> None:
    """A worker's copies of the sockets would hide the end of its rank from the others."""
    for mesh in list(_open):
        mesh._drop()


_system.around_fork(after_in_child=_drop_in_child)
