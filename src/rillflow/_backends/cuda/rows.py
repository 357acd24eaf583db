"""What a kernel sees of a *row*: the elements over some dimensions, at one position of the others.

`row_tiling` shares the rows out among threads. A row's threads take *pieces* of it, each with one
load from every array, and several pieces in each *turn*, so that those loads are in flight
together. A piece past the row's end repeats the last one, and is masked. The order of every sum
follows from the layouts and the number of multiprocessors alone.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from rillflow._backends.cuda.commands import ALIGNMENT
from rillflow._backends.cuda.intrinsics import (
    WARP,
    barrier,
    block_count,
    block_index,
    shared,
    shuffle_xor,
    thread_index,
)
from rillflow._backends.elements import Elements
from rillflow._codegen.language import (
    F32,
    F64,
    I32,
    I64,
    Type,
    Value,
    Variable,
    constant,
    from_lanes,
    loop,
    smaller,
    when,
    where,
)
from rillflow._core.dtype import float32, float64, int32, int64

State: TypeAlias = tuple[Value, ...]
T = TypeVar("T")

POSITION = "position"
"""Stands for an array that holds each element's position in its row."""

_DTYPES = {F32: float32, F64: float64, I32: int32, I64: int64}


class Monoid(NamedTuple):
    """A commutative way to combine states, and the identity for each of their parts' types."""

    combine: Callable[[State, State], State]
    identity: Callable[[Type], float]


def elementwise(function: Callable[[Value, Value], Value], identity: Callable[..., Any]) -> Monoid:
    return Monoid(lambda a, b: tuple(map(function, a, b)), identity)


SUM = elementwise(operator.add, lambda type: 0)


class Stage(enum.Enum):
    WHOLE = enum.auto()
    """One block has all of a row."""
    PARTIAL = enum.auto()
    """Several blocks split it. The kernel ends at its `reduce`, which stores a partial result."""
    FINAL = enum.auto()
    """The kernel runs again, and its `reduce` combines the partial results."""


class RowTiling(NamedTuple):
    """What a kernel is specialised to. In a block, `across` varies fastest, and then `width`."""

    lanes: int
    """The elements of a piece."""
    spans_rows: bool
    """Whether those belong to neighbouring rows, as when columns are summed, and not to one."""
    across: int
    """How many neighbouring threads take neighbouring rows."""
    width: int
    """How many threads share a row."""
    threads: int
    pieces: int
    """How many a thread takes in a turn."""
    is_held: bool
    """Whether one turn covers the row, so that it stays in registers."""
    is_ragged: bool
    """Whether a row's ends are misaligned, and taken as single elements."""
    position_type: Type
    parts: tuple[int, ...]
    """For each array, how many lanes one load gives, or 0 if they all have the same element."""
    stage: Stage = Stage.WHOLE

    @property
    def row_lanes(self) -> int:
        """The lanes of a value that belongs to a whole row."""
        return self.lanes if self.spans_rows else 1

    @property
    def step(self) -> int:
        """The positions that a piece covers."""
        return self.lanes // self.row_lanes


class Finished(Exception):
    """Ends the tracing of a kernel."""


def lanes_of(value: Value) -> list[Value]:
    return [value] if value.type.lanes == 1 else [*map(value.lane, range(value.type.lanes))]


def joined(scalars: Sequence[Value]) -> Value:
    return scalars[0] if len(scalars) == 1 else from_lanes(scalars)


def pairwise(combine: Callable[[T, T], T], items: Sequence[T]) -> T:
    if (half := len(items) // 2) == 0:
        return items[0]
    return combine(pairwise(combine, items[:half]), pairwise(combine, items[half:]))


def shuffled(value: Value, distance: int) -> Value:
    return joined([shuffle_xor(x, distance) for x in lanes_of(value)])


def distances(first: int, stop: int) -> list[int]:
    return [first << i for i in range((stop // first).bit_length() - 1)]


class Cursor(NamedTuple):
    """Where some lanes lie: `part` of them together, or else `step` apart. See `parts`."""

    elements: Elements
    lanes: int
    part: int
    step: Value | int = 1

    @classmethod
    def dense(cls, elements: Elements, lanes: int) -> Cursor:
        return cls(elements, lanes, min(lanes, ALIGNMENT // elements.dtype.itemsize))

    def load(self) -> Value:
        if not self.part or self.lanes == 1:
            return self.elements.item(0).splat(self.lanes)
        starts = range(0, self.lanes, self.part)
        parts = [self.elements.load(self.step * i, lanes=self.part) for i in starts]
        return parts[0] if len(parts) == 1 else joined([x for p in parts for x in lanes_of(p)])

    def store(self, value: Value) -> None:
        scalars, part = lanes_of(value.splat(self.lanes)), self.part or 1
        for i in range(0, self.lanes, part):
            self.elements.store(self.step * i, joined(scalars[i : i + part]))


class Array:
    """An operand. It has no strides over the dimensions along which it is broadcast."""

    def __init__(self, elements: Elements, kept: list[Value], reduced: list[Value], part: int):
        self.elements, self.kept, self.reduced, self.part = elements, kept, reduced, part
        self.register = elements.register


def _coordinates(index: Value, inner_sizes: Sequence[Value]) -> list[Value]:
    found = []
    for size in (x.to(index.type) for x in reversed(inner_sizes)):
        found.append(index % size)
        index = index // size
    return [x.to(I64) for x in reversed([*found, index])]


def _offset(coordinates: Sequence[Value], strides: Sequence[Value], is_unit: bool) -> Value:
    steps = [*strides[:-1], 1] if is_unit else strides
    return sum(map(operator.mul, coordinates, steps), constant(0, I64))


class Piece:
    """What one thread takes of a row with one load. It is loaded once.

    In a graph's fused kernel, an array may be an object with a `load` or a `store` for pieces.
    """

    def __init__(self, row: Row, position: Value, is_real: Value, lanes: int) -> None:
        self.position, self.is_real, self.lanes, self._row = position, is_real, lanes, row
        self._coordinates = _coordinates(position, row.reduced_sizes)
        self._loaded: dict[Array, Value] = {}

    def cursor(self, x: Array) -> Cursor:
        row = self._row
        is_unit = x.part > 1 and not row.tiling.spans_rows
        offset = row.start(x) + _offset(self._coordinates, x.reduced, is_unit)
        return row.cursor(x, offset, self.lanes)

    def load(self, x: Any) -> Any:
        """An array's elements, their positions, or None."""
        if x is POSITION:
            first, step = self.position, int(not self._row.tiling.spans_rows)
            return joined([first + step * i for i in range(self.lanes)])
        if x is not None and x not in self._loaded:
            self._loaded[x] = self.cursor(x).load() if type(x) is Array else x.load(self)
        return self._loaded.get(x)

    def store(self, x: Any, value: Value) -> None:
        if type(x) is not Array:
            x.store(self, value)
            return
        with when(self.is_real & self._row.is_real):
            self.cursor(x).store(value)


class Row:
    """A thread's row. If the tiling `spans_rows`, it stands for one in each lane."""

    def __init__(
        self,
        tiling: RowTiling,
        leader: Array,
        sizes: Sequence[Any],
        split: Sequence[Any] | None,
    ) -> None:
        self.tiling, self._leader = tiling, leader
        self._count, length, self._kept_sizes, self.reduced_sizes = sizes
        self.length, self._split = length.to(tiling.position_type), split
        thread = thread_index().to(I32)
        self.rank = (thread // tiling.across % tiling.width).to(tiling.position_type)
        """The thread's place among those that share its row."""
        team, self._per_block = tiling.across * tiling.width, tiling.threads // tiling.width
        self._place = (thread // team * tiling.across + thread % tiling.across).to(I64)
        self.team = block_index() * self._per_block + self._place
        """Numbers the groups of threads that share a row."""
        self._repeats = False
        self._move_to(self.team)

    def _move_to(self, index: Value) -> None:
        tiling = self.tiling
        self.is_real, self._index = index < self._count, smaller(index, self._count - 1)
        self._coordinates = _coordinates(self._index * tiling.row_lanes, self._kept_sizes)
        self._head = constant(0, tiling.position_type)
        if tiling.is_ragged:
            self._head = (-self.start(self._leader) & tiling.lanes - 1).to(tiling.position_type)
        self._first, self._stop = constant(0, tiling.position_type), self._whole_pieces()
        if self._split is not None:
            span = self._split[2].to(tiling.position_type)
            self._first = block_index(1).to(tiling.position_type) * span
            self._stop = smaller(self._stop, self._first + span)
        self.held = [self._turn(self._first), *self._ends()] if tiling.is_held else []

    def with_later_rows(self) -> Iterator[None]:
        """Loop over this team's rows, in a grid that is too small to give each row a team."""
        self._repeats, step = True, block_count() * self._per_block
        for first in loop(self.team - self._place, self._count, step):
            self._move_to(first + self._place)
            yield

    # Values that belong to the whole row.

    def start(self, x: Array) -> Value:
        return _offset(self._coordinates, x.kept, x.part > 1 and self.tiling.spans_rows)

    def cursor(self, x: Array, offset: Value, lanes: int) -> Cursor:
        strides = x.kept if self.tiling.spans_rows else x.reduced
        return Cursor(x.elements.moved(offset), lanes, x.part, strides[-1] if x.part == 1 else 1)

    def load(self, x: Array) -> Value:
        return self.cursor(x, self.start(x), self.tiling.row_lanes).load()

    def store(self, *pairs: tuple[Array, Value]) -> None:
        with when(self.is_real & (self.rank == 0)):
            for x, value in pairs:
                self.cursor(x, self.start(x), self.tiling.row_lanes).store(value)

    def sample(self, x: Array, share: float) -> Value:
        """The element at some share of the row's length."""
        position = (self.length.to(I64) * round(share * 128) >> 7).to(self.tiling.position_type)
        return Piece(self, position, self.is_real, self.tiling.row_lanes).load(x)

    def gather(self, x: Array, positions: Value) -> Value:
        """The element at a position of each lane's row, which has one dimension."""
        step = x.kept[-1] if x.kept else 0
        return joined([
            x.elements.item(self.start(x) + step * i + _offset([at], x.reduced, False))
            for i, at in enumerate(lanes_of(positions))
        ])  # fmt: skip

    # Pieces.

    def _whole_pieces(self) -> Value:
        return (self.length - self._head) // self.tiling.step

    def _turn(self, first: Value) -> list[Piece]:
        tiling, last = self.tiling, self._stop - 1
        numbers = [first + self.rank + i * tiling.width for i in range(tiling.pieces)]
        return [
            Piece(self, smaller(n, last) * tiling.step + self._head, n <= last, tiling.lanes)
            for n in numbers
        ]

    def _ends(self) -> list[list[Piece]]:
        """A turn for the elements before and after a ragged row's whole pieces."""
        if not self.tiling.is_ragged:
            return []
        rank, middle = self.rank, self._whole_pieces() * self.tiling.step
        position = where(rank < self._head, rank, rank + middle)
        is_real = (position < self.length) & (self._first == 0)
        return [[Piece(self, smaller(position, self.length - 1), is_real, 1)]]

    def turns(self, *arrays: Any) -> Iterator[list[tuple[Piece, list[Any]]]]:
        """The thread's pieces, with what they hold of some arrays. The body is traced each time."""

        def loaded(pieces: list[Piece]) -> list[tuple[Piece, list[Any]]]:
            return [(piece, [*map(piece.load, arrays)]) for piece in pieces]

        if self.tiling.is_held:
            yield from list(map(loaded, self.held))
            return
        tiling = self.tiling
        lead = self.rank - self.rank % (WARP // tiling.across)  # A warp stops when it has no more.
        for first in loop(self._first + lead, self._stop, tiling.width * tiling.pieces):
            yield loaded(self._turn(first - lead))
        yield from map(loaded, self._ends())

    def fill(self, result: Array, function: Callable[..., Value], *arrays: Any) -> None:
        """Store a function of the arrays' elements."""
        for turn in self.turns(*arrays):
            for piece, value in [(piece, function(*values)) for piece, values in turn]:
                piece.store(result, value)

    # Reductions.

    def identity(self, monoid: Monoid, types: Sequence[Type]) -> State:
        return tuple(constant(monoid.identity(x * 1), x * self.tiling.row_lanes) for x in types)

    def fold(self, monoid: Monoid, terms: Sequence[tuple[Piece, State]]) -> State:
        """Combine the terms of a turn's pieces."""

        def masked(piece: Piece, state: State) -> State:
            if not self.tiling.spans_rows:
                state = pairwise(monoid.combine, [*zip(*map(lanes_of, state), strict=True)])
            return tuple(where(piece.is_real, x, monoid.identity(x.type * 1)) for x in state)

        return pairwise(monoid.combine, [masked(*term) for term in terms])

    def reduce(self, monoid: Monoid, term: Callable[..., State], *arrays: Any) -> State:
        """Combine a function of the arrays' elements over the row, for all its threads."""
        if self.tiling.stage is Stage.FINAL:
            assert self._split is not None
            return self.partial_results(monoid, self._types(term, arrays), self._split[1])
        totals = [*map(Variable, self.identity(monoid, self._types(term, arrays)))]
        for turn in self.turns(*arrays):
            _add(monoid, totals, self.fold(monoid, [(p, term(*values)) for p, values in turn]))
        state = self.over_threads(monoid, tuple(x.value for x in totals))
        if self.tiling.stage is Stage.WHOLE:
            return state
        with when(self.is_real & (self.rank == 0)):
            for i, value in enumerate(state):
                self._partial(i, value.type, block_index(1)).store(value)
        raise Finished

    def _types(self, term: Callable[..., State], arrays: Sequence[Any]) -> list[Type]:
        examples = [
            x and constant(0, (self.tiling.position_type if x is POSITION else x.register))
            for x in arrays
        ]
        return [x.type * 1 for x in term(*examples)]

    def _partial(self, part: int, type: Type, split: Value) -> Cursor:
        """Each part of the state has 8 bytes for each row and split."""
        assert self._split is not None
        (memory, splits, _), lanes = self._split, self.tiling.row_lanes
        region = (self._count * splits * lanes + 1 & -2) * part
        elements = Elements((memory.memory + region).cast(type * 1), _DTYPES[type * 1])
        return Cursor.dense(elements.moved((self._index * splits + split) * lanes), lanes)

    def partial_results(self, monoid: Monoid, types: Sequence[Type], count: Value) -> State:
        """Combine those of the row's first splits."""
        tiling, identity = self.tiling, self.identity(monoid, types)
        totals = [*map(Variable, identity)]

        def loaded(split: Value) -> State:
            at = smaller(split, count - 1)
            values = [self._partial(i, type, at).load() for i, type in enumerate(types)]
            return tuple(where(split < count, *pair) for pair in zip(values, identity, strict=True))

        for first in loop(self.rank.to(I64), count, tiling.width * tiling.pieces):
            states = [loaded(first + i * tiling.width) for i in range(tiling.pieces)]
            _add(monoid, totals, pairwise(monoid.combine, states))
        return self.over_threads(monoid, tuple(x.value for x in totals))

    def over_threads(self, monoid: Monoid, state: State) -> State:
        """Combine the states of the row's threads, for them all."""
        across, team = self.tiling.across, self.tiling.across * self.tiling.width
        state = _in_warp(monoid, state, across, min(team, WARP))
        if (warps := team // WARP) <= 1:
            return state
        thread, size = thread_index().to(I32), self.tiling.threads // WARP * across
        warp, lane = thread // WARP, thread % WARP
        slots = [[shared(x.type * 1, size) for _ in range(x.type.lanes)] for x in state]
        if self._repeats:  # Others may still be reading the last row's values.
            barrier()
        with when(lane < across):
            for value, memories in zip(state, slots, strict=True):
                for scalar, memory in zip(lanes_of(value), memories, strict=True):
                    memory[warp * across + lane] = scalar
        barrier()
        readers = min(warps, WARP // across)
        first = warp // warps * warps * across + lane % (readers * across)
        states = [
            tuple(joined([memory[first + i * across] for memory in each]) for each in slots)
            for i in range(0, warps, readers)
        ]
        return _in_warp(monoid, pairwise(monoid.combine, states), across, readers * across)


def _in_warp(monoid: Monoid, state: State, first: int, stop: int) -> State:
    for distance in distances(first, stop):
        state = monoid.combine(state, tuple(shuffled(x, distance) for x in state))
    return state


def _add(monoid: Monoid, totals: Sequence[Variable], state: State) -> None:
    combined = monoid.combine(tuple(x.value for x in totals), state)
    for total, value in zip(totals, combined, strict=True):
        total.value = value
