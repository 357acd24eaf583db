"""Collectives on a mesh of sockets.

Each is made of *exchanges*, in which every member sends one message to every other. A message is
labelled with its call, so all members see a disagreement in the same exchange.
"""

from __future__ import annotations

import hashlib
import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillflow._comm import reduction, world
from rillflow._comm.communicator import (
    Communicator,
    Message,
    Receive,
    Work,
    as_bytes,
    describe_array,
)
from rillflow._comm.sockets.mesh import COLLECTIVE, Mesh, Posted

_NOTHING = np.empty(0, np.uint8)
_SMALL_BYTES = 2**16  # Up to here, a second exchange costs more than sending all to all.
_CHUNK_BYTES = 2**21  # What a rank reduces at a time.


def _pickled(value: Any) -> np.ndarray:
    return np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)


def _unpickled(data: np.ndarray) -> Any:
    return pickle.loads(data.data)


class _SocketReceive:
    def __init__(self, mesh: Mesh, posted: Posted, nbytes: int | None, owner: Communicator) -> None:
        self._mesh, self._posted, self._nbytes, self._owner = mesh, posted, nbytes, owner

    def is_completed(self) -> bool:
        return self._mesh.is_settled(self._posted)

    def wait(self, *, cancel_on_error: bool) -> Message:
        try:
            self._mesh.wait("recv", [self._posted], self._owner.timeout)
        except BaseException:
            if not cancel_on_error or self._mesh.cancel(self._posted):
                raise
        frame = self._posted.frame
        assert frame is not None
        fits = self._nbytes is None or frame.data.size <= self._nbytes
        return Message(frame.source, frame.data if fits else None)


class SocketCommunicator(Communicator):
    """For two ranks or more. Those with the same ranks are told apart by their `name`."""

    def __init__(
        self,
        ranks: tuple[int, ...],
        name: str,
        timeout: float | None,
        connect: Callable[[], Mesh],
    ) -> None:
        super().__init__(ranks, timeout)
        self._channel = hashlib.blake2b(repr((ranks, name)).encode(), digest_size=16).digest()
        self._connect, self._place = connect, world.place()
        self._mesh: Mesh | None = None
        after = self.position + 1  # So that the members do not all write to the first at once.
        self._others = [*range(after, len(ranks)), *range(self.position)]

    def start(self) -> None:
        self._open("start")

    def close(self) -> None:
        pass

    def _open(self, name: str) -> Mesh:
        if self._mesh is None:
            if world.place() != self._place:
                raise RuntimeError(f"{name}: the group was made for another job than this one")
            self._mesh = self._connect()
        self._mesh.check_open(name)
        return self._mesh

    def _exchange(
        self, name: str, details: object, outgoing: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """The bytes from each member. This one's own are the very array that it gave."""
        mesh, call = self._open(name), f"{name} {details}".strip().encode()
        mesh.check_usable(name, self._channel)
        key, peers = (self._channel, COLLECTIVE), [self.ranks[i] for i in self._others]
        try:
            for position, peer in zip(self._others, peers, strict=True):
                mesh.send(name, peer, key, call, [outgoing[position]], self.timeout)
            frames = mesh.wait(name, [mesh.post(*key, [peer]) for peer in peers], self.timeout)
        except BaseException:
            mesh.abandon(self._channel, peers)
            raise
        calls, incoming = [call] * len(self.ranks), list(outgoing)
        for position, frame in zip(self._others, frames, strict=True):
            calls[position], incoming[position] = frame.label, frame.data
        if any(other != call for other in calls):
            raise self._disagreement(name, [other.decode() for other in calls])
        return incoming

    def _to_all(self, data: np.ndarray, *, sends: bool = True) -> list[np.ndarray]:
        return [data if sends else _NOTHING] * len(self.ranks)

    def _to_root(self, data: np.ndarray, root: int | None) -> list[np.ndarray]:
        return [data if root in (None, i) else _NOTHING for i in range(len(self.ranks))]

    def barrier(self, name: str = "barrier", details: object = "") -> None:
        self._exchange(name, details, self._to_all(_NOTHING))

    def all_gather_object(self, name: str, value: Any, details: object = "") -> list[Any]:
        return list(map(_unpickled, self._exchange(name, details, self._to_all(_pickled(value)))))

    def broadcast_object(self, name: str, value: Any, root: int = 0) -> Any:
        outgoing = self._to_all(_pickled(value) if root == self.position else _NOTHING)
        return _unpickled(self._exchange(name, f"from {self.ranks[root]}", outgoing)[root])

    def gather_object(self, name: str, value: Any, root: int) -> Any:
        found = self._exchange(name, f"to {self.ranks[root]}", self._to_root(_pickled(value), root))
        return list(map(_unpickled, found)) if root == self.position else None

    def scatter_object(self, name: str, values: Any, root: int) -> Any:
        outgoing = list(map(_pickled, values)) if root == self.position else self._to_all(_NOTHING)
        return _unpickled(self._exchange(name, f"from {self.ranks[root]}", outgoing)[root])

    def broadcast(self, array: np.ndarray, root: int, name: str = "broadcast") -> None:
        details, data = f"of {describe_array(array)} from {self.ranks[root]}", as_bytes(array)
        step = _CHUNK_BYTES * len(self.ranks)
        for start in range(0, max(data.size, 1), step):
            chunk = data[start : start + step]
            found = self._exchange(name, details, self._to_all(chunk, sends=root == self.position))
            if root != self.position:
                chunk[...] = found[root]

    def reduce(
        self, *arrays: np.ndarray, op: str = "SUM", root: int | None = None, name: str
    ) -> None:
        where = "" if root is None else f" to {self.ranks[root]}"
        details = f"{op} of {', '.join(map(describe_array, arrays))}{where}"
        for array in arrays:
            flat, step = array.reshape(-1), _CHUNK_BYTES * len(self.ranks) // array.itemsize
            for start in range(0, max(flat.size, 1), step):
                with np.errstate(all="ignore"):
                    self._reduce_chunk(name, details, flat[start : start + step], op, root)

    def _combined(self, terms: list[np.ndarray], dtype: np.dtype, op: str) -> np.ndarray:
        if self.position == 0 or op in ("MAX", "MIN"):  # Those would overwrite the caller's own.
            terms[self.position] = terms[self.position].copy()
        return reduction.combined([x.view(dtype) for x in terms], op).astype(dtype, copy=False)

    def _reduce_chunk(
        self, name: str, details: str, chunk: np.ndarray, op: str, root: int | None
    ) -> None:
        """If it is large, each member reduces one part, and sends the result to the others."""
        receives = root in (None, self.position)
        if chunk.nbytes <= _SMALL_BYTES:
            terms = self._exchange(name, details, self._to_root(as_bytes(chunk), root))
            if receives:
                chunk[...] = self._combined(terms, chunk.dtype, op)
            return
        bounds = [chunk.size * i // len(self.ranks) for i in range(len(self.ranks) + 1)]
        parts = [as_bytes(chunk[start:stop]) for start, stop in itertools.pairwise(bounds)]
        total = self._combined(self._exchange(name, details, parts), chunk.dtype, op)
        totals = self._exchange(name, details, self._to_root(as_bytes(total), root))
        for part, result in zip(parts, totals, strict=True) if receives else ():
            part[...] = result

    def all_to_all(
        self,
        name: str,
        outgoing: Sequence[np.ndarray | None],
        incoming: Sequence[int],
        details: str,
        *,
        compares_sizes: bool = True,
    ) -> list[np.ndarray]:
        distinct = {id(array): array for array in outgoing if array is not None}
        flat = {key: as_bytes(np.asarray(array, order="C")) for key, array in distinct.items()}
        parts = [flat.get(id(array), _NOTHING) for array in outgoing]
        parts[self.position] = parts[self.position].copy()
        if compares_sizes:
            sizes = [[part.size for part in parts], list(incoming)]
            self._check_sizes(name, self.all_gather_object(name, sizes, details))
        return self._exchange(name, details, parts)

    def isend(self, parts: Sequence[np.ndarray], destination: int, tag: int) -> Work:
        self._open("send").send("send", destination, (self._channel, tag), b"", parts, self.timeout)
        return Work(lambda: None, lambda: True)

    def irecv(self, nbytes: int | None, source: int | None, tag: int) -> Receive:
        sources = [self.ranks[i] for i in self._others] if source is None else [source]
        mesh = self._open("recv")
        return _SocketReceive(mesh, mesh.post(self._channel, tag, sources), nbytes, self)
