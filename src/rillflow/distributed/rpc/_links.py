"""Ordered messages to every worker, this one included.

A thread writes to each connection, so a message can be posted from anywhere: under a lock, in a
finalizer, or by the thread that reads.
"""

from __future__ import annotations

import contextlib
import enum
import math
import pickle
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillflow._comm.errors import DistBackendError
from rillflow._comm.sockets.mesh import Frame, Mesh

_CHANNEL = b"rpc"
_FLUSHING_SECONDS = 5.0


class Kind(enum.IntEnum):
    REQUEST = enum.auto()
    REPLY = enum.auto()
    GATHER = enum.auto()
    RETURN_LOAN = enum.auto()
    CLOSE_CONTEXT = enum.auto()


class Links(Mesh):
    """`on_message(rank, kind, header, data)` runs in the thread that reads, and must not wait.

    `on_end(rank)` follows the last message of a connection.
    """

    def __init__(
        self,
        rank: int,
        on_message: Callable[[int, Kind, Any, np.ndarray], None],
        on_end: Callable[[int], None],
        size: int,
    ) -> None:
        self._rank, self._on_message, self._on_end = rank, on_message, on_end
        self._outboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(size)]
        self._writers = [
            threading.Thread(target=self._empty, args=(to,), name="rillflow-rpc-link", daemon=True)
            for to in range(size)
        ]

    def start(self, connections: dict[int, socket.socket]) -> None:
        super().__init__(connections)
        for writer in self._writers:
            writer.start()

    def tell(self, rank: int, kind: Kind, header: Any, parts: Sequence[bytes] = ()) -> None:
        """`header` is plain data. A message to a worker that has ended is dropped."""
        self._outboxes[rank].put((kind, header, parts))

    def _empty(self, rank: int) -> None:
        while (message := self._outboxes[rank].get()) is not None:
            self._transmit(rank, *message)
            del message

    def _transmit(self, rank: int, kind: Kind, header: Any, parts: Sequence[bytes]) -> None:
        if rank == self._rank:
            return self._on_message(rank, kind, header, np.frombuffer(b"".join(parts), np.uint8))
        arrays = [np.frombuffer(part, np.uint8) for part in parts]
        with contextlib.suppress(DistBackendError):  # The reader reports the end.
            self.send("rpc", rank, (_CHANNEL, kind), pickle.dumps(header), arrays, math.inf)

    def _deliver(self, channel: bytes, tag: int, frame: Frame) -> None:
        self._on_message(frame.source, Kind(tag), pickle.loads(frame.label), frame.data)

    def _read(self, rank: int) -> None:
        try:
            super()._read(rank)
        finally:
            self._on_end(rank)

    def close(self) -> None:
        """What has been posted goes out first."""
        for outbox in self._outboxes:
            outbox.put(None)
        deadline = time.monotonic() + _FLUSHING_SECONDS
        for writer in self._writers:
            writer.join(max(deadline - time.monotonic(), 0))
        super().close()
