"""How a kernel over `rows` is laid on the GPU, for arrays in any layout.

The first array leads. If its innermost dimension is reduced, neighbouring threads share a row;
otherwise they take neighbouring rows, so loads coalesce either way. Where rows are long and few,
blocks split each, and a second launch combines their results.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import ALIGNMENT, CommandList, Unsupported
from rillflow._backends.cuda.intrinsics import WARP
from rillflow._backends.cuda.rows import Array, Finished, Row, RowTiling, Stage
from rillflow._backends.elements import REAL_DTYPES
from rillflow._backends.loop_order import Axis, merged
from rillflow._codegen.language import I32, I64
from rillflow._core.dtype import int64

_MOST_LANES = 8
_THREADS, _MOST_THREADS = 128, 512  # The most leave each thread 128 registers.
_SECTOR = 32  # The bytes that memory gives at once.
_WIDEST_BYTES = 256  # Of a state over a block's neighbouring rows. It bounds the shared memory.
_LEAST_RAGGED = 128  # A row of so many pieces has enough threads for the elements at its ends.
_TURNS_OF_A_LAUNCH = 8  # A second launch takes about as long as so many turns.
_MOST_TURNS = 64  # It bounds a sum's rounding error.
_CACHED_BYTES = 2**24  # Beyond these, reading narrow strips costs more than a second launch.
_RESIDENT_THREADS = 1024  # Of a multiprocessor. Their loads keep the memory busy.
_MOST_SPLITS = 65535


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@functools.cache
def _kernel(body: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(body)
    def kernel(
        sizes: Any, split: Any, layouts: Any, *others: Any, tiling: RowTiling, **constants: Any
    ) -> None:
        parts = iter(tiling.parts)
        arrays = [x and Array(x[0], x[1], x[2], next(parts)) for x in layouts]
        with contextlib.suppress(Finished):
            body(Row(tiling, arrays[0], sizes, split), *arrays, *others, **constants)

    return kernel


class Rows:
    """The rows over `dims` of some arrays, which are broadcast to the first one's shape.

    A thread takes up to `most_elements` in a turn. With `in_order`, for a scan, no row has ragged
    ends or more than a warp's threads.
    """

    def __init__(
        self,
        commands: CommandList,
        dims: Collection[int],
        arrays: Sequence[Buffer | None],
        *,
        most_elements: int = 32,
        in_order: bool = False,
    ) -> None:
        self._commands, self._arrays, self._in_order = commands, arrays, in_order
        given = [x for x in arrays if x is not None]
        if any(x.dtype not in REAL_DTYPES for x in given):
            raise Unsupported
        self._given = given = [x.expand(given[0].shape) for x in given]
        leader = given[0]

        def axes(is_reduced: bool) -> list[Axis]:
            chosen = [dim for dim in range(leader.ndim) if (dim in dims) == is_reduced]
            chosen.sort(key=lambda dim: -(leader.strides[dim] or math.inf))
            found = merged((leader.shape[dim], *(x.strides[dim] for x in given)) for dim in chosen)
            return found or [(1, *[0] * len(given))]

        self._kept, self._reduced = kept, reduced = axes(False), axes(True)
        self.length = math.prod(axis[0] for axis in reduced)
        spans_rows = (kept[-1][1] or math.inf) < (reduced[-1][1] or math.inf)
        self._inner, *self._outer = reversed(reduced + kept if spans_rows else kept + reduced)
        lanes, is_ragged = self._lanes(spans_rows)
        pieces = min(4 if lanes * leader.dtype.itemsize >= 8 else 8, most_elements // lanes)
        self.count = math.prod(axis[0] for axis in kept) // (lanes if spans_rows else 1)
        self._pieces_of_row = self.length // (1 if spans_rows else lanes)
        parts = tuple(self._part(i, lanes) for i in range(len(given)))
        index = I32 if self.length < 2**30 else I64
        self._base = RowTiling(lanes, spans_rows, 1, 1, 0, pieces, False, is_ragged, index, parts)
        self.tiling = self._unsplit()
        """That of `launch`."""

    @property
    def turns(self) -> int:
        """How many a thread makes in `launch`."""
        return self._turns(self.tiling)

    def _lanes(self, spans_rows: bool) -> tuple[int, bool]:
        (size, step, *_), leader = self._inner, self._given[0]
        if step != 1:
            return 1, False
        most = min(_MOST_LANES, leader.alignment // leader.dtype.itemsize)
        lanes = math.gcd(most, size, *(axis[1] for axis in self._outer))
        may_be_ragged = not spans_rows and not self._in_order and len(self._reduced) == 1
        if lanes < most and may_be_ragged and size >= _LEAST_RAGGED * most:
            return most, True
        return lanes, False

    def _part(self, position: int, lanes: int) -> int:
        x, step = self._given[position], self._inner[1 + position]
        if step != 1:
            return int(step != 0)
        skews = (axis[1 + position] - axis[1] for axis in self._outer)
        return math.gcd(lanes, min(x.alignment, ALIGNMENT) // x.dtype.itemsize, *skews)

    def _shaped(self, across: int, pieces_of_row: int) -> RowTiling:
        team = WARP if self._in_order else _MOST_THREADS
        width = min(_power_of_two(_ceil(pieces_of_row, self._base.pieces)), team // across)
        threads = max(across * width, WARP if self.count * width <= WARP else _THREADS)
        return self._base._replace(across=across, width=width, threads=threads)

    def _widest(self) -> int:
        if not self._base.spans_rows:
            return 1
        state_bytes = self._base.lanes * max(self._given[0].dtype.itemsize, 4)
        return min(WARP, _WIDEST_BYTES // state_bytes, _power_of_two(self.count))

    def _blocks(self, tiling: RowTiling) -> int:
        return _ceil(self.count, tiling.threads // tiling.width)

    def _turns(self, tiling: RowTiling) -> int:
        return _ceil(self._pieces_of_row, tiling.width * tiling.pieces)

    def _unsplit(self) -> RowTiling:
        """Fewer neighbouring rows to a block leave more blocks, and more threads for each row."""
        tiling = self._shaped(self._widest(), self._pieces_of_row)
        piece_bytes = tiling.lanes * self._given[0].dtype.itemsize
        while (
            tiling.across * piece_bytes > _SECTOR
            and self._turns(tiling) > 1
            and self._blocks(tiling) < self._commands.backend.facts.multiprocessors
        ):
            tiling = self._shaped(tiling.across // 2, self._pieces_of_row)
        if self._turns(tiling) > 1:
            return tiling
        return tiling._replace(is_held=True, pieces=_ceil(self._pieces_of_row, tiling.width))

    def _launch(
        self, body: Any, tiling: RowTiling, grid: Any, split: Any, others: Any, constants: Any
    ) -> None:
        def strides(axes: list[Axis], position: int) -> list[int]:
            steps = [axis[1 + position] for axis in axes]
            return steps if any(steps) else []

        given = (
            (x, strides(self._kept, i), strides(self._reduced, i))
            for i, x in enumerate(self._given)
        )
        layouts = [x and next(given) for x in self._arrays]
        inner_sizes = ([axis[0] for axis in axes[1:]] for axes in (self._kept, self._reduced))
        sizes = self.count, self.length, *inner_sizes
        self._commands.launch(
            _kernel(body), grid, tiling.threads, sizes, split, layouts, *others,
            tiling=tiling, **constants,
        )  # fmt: skip

    def launch(
        self, body: Callable[..., None], *others: Any, blocks: int = 0, **constants: Any
    ) -> None:
        """Run `body(row, *arrays, *others, **constants)`, with each row in one block."""
        self._launch(
            body, self.tiling, blocks or self._blocks(self.tiling), None, others, constants
        )

    def _splits(self) -> tuple[RowTiling, int, int]:
        """The tiling of split rows, the number of splits, and the pieces of each."""
        tiling, leader = self._shaped(self._widest(), self._pieces_of_row), self._given[0]
        is_large = leader.numel * leader.dtype.itemsize > _CACHED_BYTES
        is_wasteful = is_large and self.tiling.across < tiling.across
        if self._turns(self.tiling) <= _TURNS_OF_A_LAUNCH and not is_wasteful:
            return tiling, 1, 0
        enough = self._commands.backend.facts.multiprocessors * _RESIDENT_THREADS // tiling.threads
        turns = self._turns(tiling)
        splits = min(enough // self._blocks(tiling), turns // 2)
        if self._in_order:  # Each split adds up the results of all before it.
            splits = max(1, min(splits, _MOST_TURNS * tiling.width))
        else:
            splits = min(max(splits, _ceil(turns, _MOST_TURNS)), _MOST_SPLITS)
        span = _ceil(turns, splits) * tiling.width * tiling.pieces
        return tiling, _ceil(self._pieces_of_row, span), span

    def reduce(self, body: Callable[..., None], *others: Any, parts: int, **constants: Any) -> None:
        """`launch` a body with one `reduce`, of a state of so many `parts`, and split long rows.

        If the rows are `in_order`, the second launch has the first one's splits.
        """
        tiling, splits, span = self._splits()
        if splits == 1:
            self.launch(body, *others, **constants)
            return
        words = self.count * splits * tiling.row_lanes
        split = self._commands.empty((parts, words + words % 2), int64), splits, span
        grid: Any = self._blocks(tiling), splits
        self._launch(body, tiling._replace(stage=Stage.PARTIAL), grid, split, others, constants)
        if not self._in_order:
            tiling = self._shaped(1, splits)
            grid = self._blocks(tiling)
        self._launch(body, tiling._replace(stage=Stage.FINAL), grid, split, others, constants)
