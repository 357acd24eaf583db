"""Collectives on MPI.

Each starts with a non-blocking all-reduce in which the ranks compare their calls. So a missing
rank or a different call gives an error, and the blocking MPI call that follows cannot hang.

The MPI handle, here the *handle*, is created at the first collective. If a member then has
too many, all free it after the call, so any number of groups and placements fits in MPI's limit.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rillflow._backends.cpu.runtime import allocator
from rillflow._comm import reduction, world
from rillflow._comm.communicator import Communicator, Receive, Work, as_bytes, describe_array
from rillflow._comm.mpi import messages
from rillflow._comm.mpi.session import current_session

_BYTE = np.dtype(np.uint8)
_CHUNK_BYTES = 2**20  # MPI reduces chunks that stay in cache twice as fast as one large array.
_BOOLEAN = {"SUM": "LOR", "MAX": "LOR", "BOR": "LOR", "BXOR": "LXOR"}
_MOST_HANDLES = 256

_connected: weakref.WeakSet[MpiCommunicator] = weakref.WeakSet()
_unfinished: dict[int, np.ndarray] = {}
"""The buffers of comparisons under way. MPI may still write to one that timed out."""


class MpiCommunicator(Communicator):
    """For two ranks or more. Those with the same ranks are told apart by their `name`."""

    def __init__(self, ranks: tuple[int, ...], name: str, timeout: float | None = None) -> None:
        super().__init__(ranks, timeout)
        self._identity = hashlib.blake2b(repr((ranks, name)).encode(), digest_size=12).hexdigest()
        self._handle: Any = None

    def start(self) -> None:
        current_session()

    def _wait(self, name: str, requests: Sequence[Any]) -> None:
        """If waiting fails, the requests stay pending, so no member may use this one again."""
        session = current_session()
        times = session.count(self._identity)
        needs = [(other, self._identity, times) for other in self.ranks]
        try:
            session.wait(name, lambda: all(x.Test() for x in requests), needs, self.timeout)
        except BaseException:
            for request in requests:
                session.keep_alive(request)
            session.abandon(self._identity, self.ranks)
            raise
        self._check_usable(name)

    def _check_usable(self, name: str) -> None:
        if (other := current_session().abandoned_by(self._identity)) is not None:
            raise RuntimeError(
                f"{name}: rank {other} gave up waiting in this group, which cannot be used again"
            )

    def _connect(self, name: str) -> None:
        """Create the handle among the members. The tag separates those created concurrently."""
        session = current_session()
        control, tag = session.control, session.tag(self._identity)
        others = [other for other in self.ranks if other != world.rank()]
        requests = [control.Isend(b"", other, tag) for other in others]
        self._wait(name, requests + [control.Irecv(bytearray(), other, tag) for other in others])
        everybody = control.Get_group()
        members = everybody.Incl(self.ranks)
        self._handle = control.Create_group(members, tag)
        everybody.Free()
        members.Free()
        self._free = weakref.finalize(self, session.free, self._handle, self._identity)
        self._free.atexit = False
        _connected.add(self)

    def close(self) -> None:
        if self._handle is not None:
            self._handle = None
            _connected.discard(self)
            self._free()

    @contextlib.contextmanager
    def _collective(self, name: str, details: object = "") -> Iterator[Any]:
        """Yield the handle, once all ranks have arrived with the same call."""
        session, call = current_session(), f"{name} {details}".strip()
        session.check_process()
        with session.translating_errors(name):
            self._check_usable(name)
            if is_new := self._handle is None:
                self._connect(name)
            handle, code = self._handle, zlib.crc32(call.encode())
            votes = np.array([code, -code, is_new and len(_connected) > _MOST_HANDLES])
            _unfinished[id(votes)] = votes
            self._wait(name, [handle.Iallreduce(session.mpi.IN_PLACE, votes, session.mpi.MAX)])
            highest, lowest_negated, is_crowded = _unfinished.pop(id(votes)).tolist()
            try:
                if highest != -lowest_negated:
                    raise self._disagreement(name, handle.allgather(call))
                yield handle
            finally:
                if is_crowded:
                    self.close()

    def barrier(self, name: str = "barrier", details: object = "") -> None:
        with self._collective(name, details):
            pass

    def all_gather_object(self, name: str, value: Any, details: object = "") -> list[Any]:
        with self._collective(name, details) as handle:
            return handle.allgather(value)

    def broadcast_object(self, name: str, value: Any, root: int = 0) -> Any:
        with self._collective(name, f"from {self.ranks[root]}") as handle:
            return handle.bcast(value, root)

    def gather_object(self, name: str, value: Any, root: int) -> Any:
        with self._collective(name, f"to {self.ranks[root]}") as handle:
            return handle.gather(value, root)

    def scatter_object(self, name: str, values: Any, root: int) -> Any:
        with self._collective(name, f"from {self.ranks[root]}") as handle:
            return handle.scatter(values, root)

    def broadcast(self, array: np.ndarray, root: int, name: str = "broadcast") -> None:
        with self._collective(
            name, f"of {describe_array(array)} from {self.ranks[root]}"
        ) as handle:
            handle.Bcast(as_bytes(array), root)

    def reduce(
        self, *arrays: np.ndarray, op: str = "SUM", root: int | None = None, name: str
    ) -> None:
        where = "" if root is None else f" to {self.ranks[root]}"
        details = f"{op} of {', '.join(map(describe_array, arrays))}{where}"
        with self._collective(name, details) as handle, np.errstate(all="ignore"):
            for array in arrays:
                flat, step = array.reshape(-1), _CHUNK_BYTES // array.itemsize
                for start in range(0, flat.size, step):
                    self._reduce_chunk(handle, flat[start : start + step], op, root)

    def _reduce_chunk(self, handle: Any, chunk: np.ndarray, op: str, root: int | None) -> None:
        mpi, receives = current_session().mpi, root in (None, self.position)
        averages, op = op == "AVG", op.replace("AVG", "SUM")
        operation = getattr(mpi, _BOOLEAN.get(op, "LAND") if chunk.dtype == bool else op)
        is_half = reduction.is_half(chunk.dtype)
        values = chunk.astype(np.float32) if is_half else chunk
        with reduction.as_sort_keys(values, op) as terms:
            if root is None:
                handle.Allreduce(mpi.IN_PLACE, terms, operation)
            elif receives:
                handle.Reduce(mpi.IN_PLACE, terms, operation, root)
            else:
                handle.Reduce(terms, None, operation, root)
        if averages and receives:
            values /= len(self.ranks)
        if is_half and receives:
            chunk[...] = values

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
        ends = itertools.accumulate(array.nbytes for array in distinct.values())
        sent = allocator.empty((sum(array.nbytes for array in distinct.values()),), _BYTE)
        starts = {id(None): 0}
        for (key, array), end in zip(distinct.items(), ends, strict=True):
            starts[key] = end - array.nbytes
            sent[starts[key] : end].view(array.dtype).reshape(array.shape)[...] = array
        counts = [0 if array is None else array.nbytes for array in outgoing]
        with self._collective(name, details) as handle:
            if compares_sizes:
                self._check_sizes(name, handle.allgather([counts, list(incoming)]))
            received, bounds = allocator.empty((sum(incoming),), _BYTE), [0, *np.cumsum(incoming)]
            layout = counts, [starts[id(array)] for array in outgoing]
            handle.Alltoallv([sent, layout], [received, (incoming, bounds[:-1])])
        return [received[start:stop] for start, stop in itertools.pairwise(bounds)]

    def isend(self, parts: Sequence[np.ndarray], destination: int, tag: int) -> Work:
        return messages.isend(self, self._identity, parts, destination, tag)

    def irecv(self, nbytes: int | None, source: int | None, tag: int) -> Receive:
        return messages.MpiReceive(self, self._identity, nbytes, source, tag)
