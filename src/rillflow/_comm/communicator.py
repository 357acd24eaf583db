"""Collectives on contiguous arrays.

Before each, the ranks meet and compare what they are about to do. So a missing rank or a
different call gives an error, and the blocking MPI call that follows cannot hang.

A group gets its communicator when it is first used. If a member then has too many, all give it
back after the call, so any number of groups and placements fits in what MPI offers.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from rillflow._backends.cpu.runtime import allocator
from rillflow._comm import world

T = TypeVar("T")

_BYTE = np.dtype(np.uint8)
_PIECE_BYTES = 2**20  # MPI reduces pieces that stay in cache twice as fast as one large array.
_BOOLEAN = {"SUM": "LOR", "MAX": "LOR", "BOR": "LOR", "BXOR": "LXOR"}
_MOST_COMMUNICATORS = 256

_connected: weakref.WeakSet[Communicator] = weakref.WeakSet()


def as_bytes(array: np.ndarray) -> np.ndarray:
    assert array.flags.c_contiguous
    return array.reshape(-1).view(_BYTE)


def _described(array: np.ndarray) -> str:
    return f"{array.dtype} of shape {array.shape}"


def _flip_negatives(bits: np.ndarray) -> None:
    """Make the bits of floats sort, as integers, like the floats. It is its own inverse."""
    bits ^= (bits >> 8 * bits.itemsize - 1) & np.iinfo(bits.dtype).max


@contextlib.contextmanager
def _ordered(values: np.ndarray, op: str) -> Iterator[np.ndarray]:
    """What MPI should reduce in place of some values.

    Its MAX and MIN keep a NaN, or the sign of a zero, depending on which operand comes first. So
    floats go as integers, among which a NaN is the winning extreme.
    """
    if op not in ("MAX", "MIN") or values.dtype.kind != "f":
        yield values
        return
    nans, keys = np.isnan(values), values.view(f"i{values.itemsize}")
    _flip_negatives(keys)
    keys[nans] = np.iinfo(keys.dtype).max if op == "MAX" else np.iinfo(keys.dtype).min
    try:
        yield keys
    finally:
        _flip_negatives(keys)


class Communicator:
    """Some ranks, in an order. Roots and lists go by position in that order.

    Without a `timeout` of its own, it has the job's.
    """

    def __init__(
        self, ranks: tuple[int, ...], name: str = "", timeout: float | None = None
    ) -> None:
        self.ranks, self.timeout = ranks, timeout
        self.identity = hashlib.blake2b(repr((ranks, name)).encode(), digest_size=12).hexdigest()
        self.position = ranks.index(world.rank()) if world.rank() in ranks else -1
        self._communicator: Any = None

    def _wait(self, name: str, requests: Sequence[Any]) -> None:
        """A rank that stops waiting leaves its requests behind, which spoils the group for good."""
        session = world.session()
        times = session.count(self.identity)
        needs = [(other, self.identity, times) for other in self.ranks]
        try:
            session.wait(name, lambda: all(x.Test() for x in requests), needs, self.timeout)
        except BaseException:
            for request in requests:
                session.keep(request)
            session.give_up(self.identity, self.ranks)
            raise
        self._check_whole(name)

    def _check_whole(self, name: str) -> None:
        if (other := world.session().who_gave_up(self.identity)) is not None:
            raise RuntimeError(
                f"{name}: rank {other} gave up waiting in this group, which cannot be used again"
            )

    def _connect(self, name: str) -> None:
        """Only the members take part. The tag keeps apart groups that form at the same time."""
        session = world.session()
        control, tag = session.control, session.tag(self.identity)
        others = [other for other in self.ranks if other != world.rank()]
        requests = [control.Isend(b"", other, tag) for other in others]
        self._wait(name, requests + [control.Irecv(bytearray(), other, tag) for other in others])
        everybody = control.Get_group()
        members = everybody.Incl(self.ranks)
        self._communicator = control.Create_group(members, tag)
        everybody.Free()
        members.Free()
        self._free = weakref.finalize(self, session.free, self._communicator, self.identity)
        self._free.atexit = False
        _connected.add(self)

    def disconnect(self) -> None:
        """Give the communicator back. All members must, before the group is used again."""
        if self._communicator is not None:
            self._communicator = None
            _connected.discard(self)
            self._free()

    @contextlib.contextmanager
    def _meeting(self, name: str, details: object = "") -> Iterator[Any]:
        """The communicator, once all have arrived with the same call. None for a lone rank."""
        if len(self.ranks) == 1:
            yield None
            return
        session, call = world.session(), f"{name} {details}".strip()
        session.check_process()
        with session.explaining(name):
            self._check_whole(name)
            if is_new := self._communicator is None:
                self._connect(name)
            communicator, code = self._communicator, zlib.crc32(call.encode())
            votes = np.array([code, -code, is_new and len(_connected) > _MOST_COMMUNICATORS])
            _unfinished[id(votes)] = votes
            self._wait(
                name, [communicator.Iallreduce(session.mpi.IN_PLACE, votes, session.mpi.MAX)]
            )
            highest, lowest_negated, is_crowded = _unfinished.pop(id(votes)).tolist()
            try:
                if highest != -lowest_negated:
                    raise self._disagreement(name, communicator.allgather(call))
                yield communicator
            finally:
                if is_crowded:
                    self.disconnect()

    def _disagreement(self, name: str, calls: Sequence[str]) -> RuntimeError:
        firsts = {call: other for other, call in zip(self.ranks[::-1], calls[::-1], strict=True)}
        ordered = sorted((other, call) for call, other in firsts.items())
        listed = "; ".join(f"rank {other} calls {call}" for other, call in ordered)
        return RuntimeError(f"{name}: the ranks disagree: {listed}")

    def barrier(self, name: str = "barrier", details: object = "") -> None:
        with self._meeting(name, details):
            pass

    def all_gather_object(self, name: str, value: Any, details: object = "") -> list[Any]:
        """Every rank's Python object."""
        with self._meeting(name, details) as communicator:
            return [value] if communicator is None else communicator.allgather(value)

    def broadcast_object(self, name: str, value: Any, root: int = 0) -> Any:
        """The root's Python object."""
        with self._meeting(name, f"from {self.ranks[root]}") as communicator:
            return value if communicator is None else communicator.bcast(value, root)

    def gather_object(self, name: str, value: Any, root: int) -> Any:
        """On the root, every rank's Python object."""
        with self._meeting(name, f"to {self.ranks[root]}") as communicator:
            return [value] if communicator is None else communicator.gather(value, root)

    def scatter_object(self, name: str, values: Any, root: int) -> Any:
        """This rank's entry in the root's list."""
        with self._meeting(name, f"from {self.ranks[root]}") as communicator:
            return values[0] if communicator is None else communicator.scatter(values, root)

    def fail_together(self, name: str, action: Callable[[], T]) -> T:
        """What an action returns here. If it fails on any rank, it fails on all."""
        try:
            result = action()
        except Exception as error:
            self.all_gather_object(name, f"{type(error).__name__}: {error}")
            raise
        for rank, failure in zip(self.ranks, self.all_gather_object(name, None), strict=True):
            if failure is not None:
                raise RuntimeError(f"{name}: rank {rank} failed with {failure}")
        return result

    def broadcast(self, array: np.ndarray, root: int, name: str = "broadcast") -> None:
        with self._meeting(name, f"of {_described(array)} from {self.ranks[root]}") as communicator:
            if communicator is not None:
                communicator.Bcast(as_bytes(array), root)

    def reduce(
        self, *arrays: np.ndarray, op: str = "SUM", root: int | None = None, name: str
    ) -> None:
        """In place, on the root or else on all. `op` is AVG, or the name of one of MPI's."""
        where = "" if root is None else f" to {self.ranks[root]}"
        details = f"{op} of {', '.join(map(_described, arrays))}{where}"
        with self._meeting(name, details) as communicator, np.errstate(all="ignore"):
            for array in () if communicator is None else arrays:
                flat, step = array.reshape(-1), _PIECE_BYTES // array.itemsize
                for start in range(0, flat.size, step):
                    self._reduce_piece(communicator, flat[start : start + step], op, root)

    def _reduce_piece(
        self, communicator: Any, piece: np.ndarray, op: str, root: int | None
    ) -> None:
        mpi, receives = world.session().mpi, root in (None, self.position)
        averages, op = op == "AVG", op.replace("AVG", "SUM")
        operation = getattr(mpi, _BOOLEAN.get(op, "LAND") if piece.dtype == bool else op)
        is_half = piece.dtype.kind not in "biu" and piece.itemsize < 4
        values = piece.astype(np.float32) if is_half else piece
        with _ordered(values, op) as terms:
            if root is None:
                communicator.Allreduce(mpi.IN_PLACE, terms, operation)
            elif receives:
                communicator.Reduce(mpi.IN_PLACE, terms, operation, root)
            else:
                communicator.Reduce(terms, None, operation, root)
        if averages and receives:
            values /= len(self.ranks)
        if is_half and receives:
            piece[...] = values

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
        distinct = {id(array): array for array in outgoing if array is not None}
        ends = itertools.accumulate(array.nbytes for array in distinct.values())
        sent = allocator.empty((sum(array.nbytes for array in distinct.values()),), _BYTE)
        starts = {id(None): 0}
        for (key, array), end in zip(distinct.items(), ends, strict=True):
            starts[key] = end - array.nbytes
            sent[starts[key] : end].view(array.dtype).reshape(array.shape)[...] = array
        counts = [0 if array is None else array.nbytes for array in outgoing]
        with self._meeting(name, details) as communicator:
            if communicator is None:
                self._check_sizes(name, [[counts, list(incoming)]])
                return [sent]
            if compares_sizes:
                self._check_sizes(name, communicator.allgather([counts, list(incoming)]))
            received, bounds = allocator.empty((sum(incoming),), _BYTE), [0, *np.cumsum(incoming)]
            layout = counts, [starts[id(array)] for array in outgoing]
            communicator.Alltoallv([sent, layout], [received, (incoming, bounds[:-1])])
        return [received[start:stop] for start, stop in itertools.pairwise(bounds)]

    def _check_sizes(self, name: str, plans: Sequence[Sequence[Sequence[int]]]) -> None:
        for (i, (sends, _)), (j, (_, expects)) in itertools.product(enumerate(plans), repeat=2):
            if sends[j] != expects[i]:
                raise RuntimeError(
                    f"{name}: rank {self.ranks[i]} sends {sends[j]} bytes to rank {self.ranks[j]},"
                    f" which expects {expects[i]}"
                )


_unfinished: dict[int, np.ndarray] = {}
"""MPI may still write to the buffer of a meeting that timed out."""
