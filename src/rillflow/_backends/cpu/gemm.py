"""The kernels behind every product: C[row, column] = sum over k of A[row, k] B[k, column].

An element's address is the sum of two table entries, one for each of its indices, so the
operands may be any strided views: transposes, or the overlapping windows of a convolution.

A task owns a block of C. For each block of k it packs B into panels one tile wide, which stay
in the L2 cache. Then, for each tile's worth of rows, it sweeps over the panels while those rows
of A stay in L1. A is read where it lies, one broadcast element at a time, unless it is stored by
columns; then it is packed too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from rillflow._backends.cpu.lookahead import ENTRY_FLOATS, LIST_FLOATS, Lookahead
from rillflow._backends.cpu.runtime.kernel import Floats, Int, Ints, Kernel, Task
from rillflow._backends.cpu.tiles import LINE_FLOATS, Ending, Reach, Tile, finish, kinds_of, strips
from rillflow._codegen.language import (
    I64,
    Pointer,
    Value,
    blocks,
    constant,
    either,
    from_lanes,
    larger,
    loop,
    smaller,
    target,
    transpose,
    unrolled,
    vectors,
    when,
    where,
)

MAX_DEPTH, SHORT_DEPTH = 384, 128
"""The longest block of k; and that where A is packed too, so that the next one fits in L2."""
PACKED_B_FLOATS = 80 * 1024
_A_ROWS, _A_PITCH, _STRIP_LANES = 288, SHORT_DEPTH + 3, 8
PANEL_SLACK = 17
"""Spare rows after a panel: room for a transposed square's overhang, and an odd spacing."""

_TURN = 96  # The vectors of multiply-adds in one turn of the innermost loop, for the widest tile.
_PREFETCH_ROWS = 6


class Packing(Enum):
    """How B is read for packing."""

    BY_ROWS = auto()  # Vectors of columns are adjacent.
    BY_COLUMNS = auto()  # k is adjacent, so squares are transposed.
    GATHERED = auto()
    PACKED = auto()  # It lies in panels already, and is read there.


@dataclass(frozen=True)
class Matrix:
    data: Pointer
    rows: Pointer
    columns: Pointer

    def row(self, index: Value) -> Pointer:
        return self.data + self.rows[index]

    def at(self, row: Value | int, column: Value | int) -> Matrix:
        """The part of the matrix from this element on."""
        return Matrix(self.data, self.rows + row, self.columns + column)

    @property
    def T(self) -> Matrix:
        return Matrix(self.data, self.columns, self.rows)


@dataclass(frozen=True)
class Block:
    """A task's share of a product. C's columns are adjacent, so it has a table of rows only."""

    a: Matrix
    b: Matrix
    c: Pointer
    c_rows: Pointer
    rows: Value
    columns: Value
    depth: Value
    depth_step: Value
    scratch: Pointer
    others: Sequence[Any]
    """An epilogue's operands. Pointers start where `c` does."""

    def finish(self, ending: Ending, first: Value, count: Value) -> None:
        """Apply an epilogue to some rows."""
        for row in loop(first, first + count):
            finish(ending, self.others, self.c, self.c_rows[row], constant(0, I64), self.columns)


def _over_blocks(multiply: Callable[[Block], None], ending: Ending | None = None) -> Kernel:
    """A kernel whose tasks are (batch, share of k, block of columns, block of rows)."""

    def body(
        task: Task,
        a: Floats, b: Floats, c: Floats,
        a_batches: Ints, a_rows: Ints, a_depth: Ints,
        b_batches: Ints, b_depth: Ints, b_columns: Ints,
        c_batches: Ints, c_rows: Ints,
        rows: Int, columns: Int, depth: Int,
        task_rows: Int, task_columns: Int, task_depth: Int,
        depth_step: Int, share_stride: Int,
        *others: Any,
    ) -> None:  # fmt: skip
        index, starts, sizes = task.index, [], []
        for total, step in (rows, task_rows), (columns, task_columns), (depth, task_depth):
            count = (total + step - 1) // step
            starts.append(index % count * step)
            sizes.append(smaller(total - starts[-1], step))
            index = index // count
        row, column, k = starts
        left = Matrix(a + a_batches[index], a_rows, a_depth).at(row, k)
        right = Matrix(b + b_batches[index], b_depth, b_columns).at(k, column)
        result = c + c_batches[index] + k // task_depth * share_stride + column
        shifts = {Reach.COLUMN: column, Reach.ELEMENT: c_batches[index] + column}
        reaches = ending[1] if ending else ()
        extra = [x + shifts[r] if r in shifts else x for x, r in zip(others, reaches, strict=True)]
        m, n, k = sizes
        multiply(Block(left, right, result, c_rows + row, m, n, k, depth_step, task.scratch, extra))

    return Kernel(body, more=kinds_of(ending))


def _pack_b(
    packing: Packing,
    width: int,
    b: Matrix,
    depth: Value,
    columns: Value,
    panels: Pointer,
    spacing: Value,
) -> None:
    lanes = target().lanes
    if packing is Packing.BY_COLUMNS:
        for column in loop(0, (columns + width - 1) // width * width, lanes):
            sources = [
                b.row(constant(0, depth.type)) + b.columns[column + lane] for lane in range(lanes)
            ]
            destination = panels + column // width * spacing + column % width
            for k, count in vectors(0, depth):
                for i, vector in enumerate(
                    transpose([source.load(k, count) for source in sources])
                ):
                    destination[(k + i) * width] = vector
        return
    for k in loop(0, depth):
        row, later_row = b.row(k), b.row(k + _PREFETCH_ROWS)
        for column, remaining in blocks(0, columns, width):
            destination = panels + column // width * spacing + k * width
            if packing is Packing.GATHERED:
                for offset in range(0, width, lanes):
                    destination[offset] = from_lanes(
                        [row[b.columns[column + offset + i]] for i in range(lanes)]
                    )
                continue
            for offset in range(0, width, LINE_FLOATS):
                later_row.prefetch(b.columns[column + offset])
            for whole in either(remaining == width):
                for offset in range(0, width, lanes):
                    destination[offset] = row.load(
                        b.columns[column + offset], None if whole else remaining - offset
                    )


def _pack_a(a: Matrix, rows: Value, depth: Value, to: Pointer) -> None:
    """Rows are adjacent in A. Each strip gets a run of memory, in the order that tiles read it.

    A strip's column is moved as one short vector, whose spare lanes the next column overwrites.
    """
    first, height = a.row(constant(0, rows.type)), target().tile[0]
    whole = larger(rows - _STRIP_LANES + height, 0) // height * height
    for k in loop(0, depth):
        source, destination = first + a.columns[k], to + k * height
        for row in loop(0, whole, height):
            destination[row * _A_PITCH] = source.load(row, lanes=_STRIP_LANES)
        for row in loop(whole, rows, height):
            last = [source[smaller(row + i, rows - 1)] for i in range(_STRIP_LANES)]
            destination[row * _A_PITCH] = from_lanes(last)


def _add_block(lookahead: Lookahead, m: Matrix, rows: Value, columns: Value) -> None:
    """List a part of a matrix whose columns are adjacent, at least in runs."""
    for row in loop(0, rows):
        for column in loop(0, columns, ENTRY_FLOATS):
            lookahead.add(m.row(rows - 1 - row) + m.columns[column])


@functools.cache
def matrix_kernel(
    packing: Packing, packs_a: bool, tile_vectors: int, ending: Ending | None = None
) -> Kernel:
    def multiply(block: Block) -> None:
        height, width = target().tile[0], tile_vectors * target().lanes
        unroll = _TURN * target().lanes // (height * target().tile[1])
        lookahead, b_panels = Lookahead(block.scratch), block.scratch + LIST_FLOATS
        a_columns, spacing = b_panels + PACKED_B_FLOATS, (block.depth_step + PANEL_SLACK) * width

        def strip(a: Matrix, row0: Value, row: Value, tall: int, k0: Value, depth: Value) -> None:
            """One tile's rows, from the first panel to the last."""
            later = [row0 + row + tall + i for i in range(height)]
            rows_of_c = [block.c_rows[i] for i in later]
            lookahead.add_runs(block.columns, *(block.c + start for start in rows_of_c))
            for x, reach in zip(block.others, ending[1] if ending else (), strict=True):
                if reach is Reach.ELEMENT:
                    lookahead.add_runs(block.columns, *(x + start for start in rows_of_c))
            if not packs_a:
                starts = [block.a.row(i) for i in later]
                for k in loop(0, depth, ENTRY_FLOATS):
                    lookahead.add(*(start + a.columns[k] for start in starts))
            packed = a_columns + row * _A_PITCH
            sources = [packed + i if packs_a else a.row(row + i) for i in range(tall)]
            for column in loop(0, block.columns, width):
                tile, panel = Tile(tall, width), b_panels + column // width * spacing
                if packing is Packing.PACKED:
                    panel = block.b.row(k0) + block.b.columns[column]
                results = [block.c + block.c_rows[row0 + row + i] + column for i in range(tall)]
                for k in unrolled(0, depth, unroll, lookahead.step):
                    position = k * height if packs_a else a.columns[k]
                    right = [panel.load(k * width + offset) for offset in tile.offsets]
                    tile.add((source[position] for source in sources), right)
                tile.store(results, block.columns - column, accumulate=k0 > 0)

        for k0, depth in blocks(0, block.depth, block.depth_step):
            if packing is not Packing.PACKED:
                _pack_b(packing, width, block.b.at(k0, 0), depth, block.columns, b_panels, spacing)
            next_b, next_depth = block.b.at(k0 + depth, 0), smaller(block.depth - k0 - depth, depth)
            with lookahead.scope():
                if packing is Packing.BY_COLUMNS:
                    _add_block(lookahead, next_b.T, block.columns, next_depth)
                elif packing is not Packing.GATHERED:
                    _add_block(lookahead, next_b, next_depth, block.columns)
                for row0, rows in blocks(0, block.rows, _A_ROWS if packs_a else block.rows):
                    a = block.a.at(row0, k0)
                    with lookahead.scope():
                        if packs_a:
                            _pack_a(a, rows, depth, a_columns)
                            wraps = row0 + rows == block.rows
                            top = where(wraps, 0, row0 + rows)
                            next_a = block.a.at(top, where(wraps, k0 + depth, k0)).T
                            count = smaller(block.rows - top, _A_ROWS) + LINE_FLOATS
                            _add_block(lookahead, next_a, where(wraps, next_depth, depth), count)
                        for row, tall in strips(rows):
                            with lookahead.scope():
                                strip(a, row0, row, tall, k0, depth)
                            if ending is not None:
                                with when(k0 + depth == block.depth):
                                    block.finish(ending, row0 + row, smaller(rows - row, tall))

    return _over_blocks(multiply, ending)


@functools.cache
def lanewise_kernel() -> Kernel:
    """For a depthwise convolution, where A depends on the column too, and has it adjacent.

    C[row, column] = sum over k of A[row, k, column] B[k, column]. Nothing is packed.
    """

    def multiply(block: Block) -> None:
        height, lanes = target().tile[0], target().lanes
        first = block.b.columns[0]
        for k0, depth in blocks(0, block.depth, block.depth_step):
            a, b = block.a.at(0, k0), block.b.at(k0, 0)
            for row in loop(0, block.rows, height):
                sources = [a.row(row + i) + first for i in range(height)]
                for column, count in vectors(0, block.columns):
                    tile = Tile(height, lanes)
                    for k in loop(0, depth):
                        position = a.columns[k] + column
                        tile.add(
                            (source.load(position, count) for source in sources),
                            [b.row(k).load(first + column, count)],
                        )
                    results = [block.c + block.c_rows[row + i] + column for i in range(height)]
                    tile.store(results, block.columns - column, accumulate=k0 > 0)

    return _over_blocks(multiply)
