"""Small strided matrices inside a kernel: copies, transposes, and products on the register tile."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rillflow._backends.cpu.lookahead import Lookahead
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.tiles import Tile, strips
from rillflow._codegen.language import (
    BOOL,
    F32,
    I8,
    Pointer,
    Value,
    Variable,
    constant,
    either,
    loop,
    smaller,
    target,
    transpose,
    unrolled,
    vectors,
    where,
)
from rillflow._core.spec import Shape

FEW_ROWS = 4
_UNROLL = 4


class Block(NamedTuple):
    """A matrix from some element on. Steps count elements; a plain `column_step` is 1."""

    data: Pointer
    row_step: Value | int
    column_step: Value | int = 1

    def at(self, row: Value | int, column: Value | int = 0) -> Block:
        return self._replace(data=self.data + (row * self.row_step + column * self.column_step))

    @property
    def T(self) -> Block:
        return Block(self.data, self.column_step, self.row_step)

    def load(self, row: Value | int, column: Value | int, count: Value | None = None) -> Value:
        """A vector of a row. Booleans are a mask: they read as 0 if true, else minus infinity."""
        start, step = self.at(row, column).data, self.column_step
        if isinstance(step, int):
            value = start.load(0, count)
        else:
            value = start.load_strided(0, step, count)
        return where(value != 0, 0.0, -math.inf) if start.element == I8 else value

    def store(
        self, row: Value | int, column: Value | int, value: Value, count: Value | None = None
    ) -> None:
        """Write a vector into a row whose elements are adjacent."""
        self.at(row, column).data.store(0, value, count)

    def specialized(self) -> Iterator[Block]:
        """Trace the body apart for adjacent elements, if only run time can tell."""
        if isinstance(self.column_step, int):
            yield self
            return
        for adjacent in either(self.column_step == 1):
            yield self._replace(column_step=1) if adjacent else self


def batch_layout(array: np.ndarray) -> np.ndarray:
    """For `batch_member`: the two steps of a batch of matrices, and then where each one starts."""
    return _layout(array.shape[:-2], array.strides, array.itemsize)


@functools.lru_cache(maxsize=256)
def _layout(batch: Shape, strides: Shape, itemsize: int) -> np.ndarray:
    starts = np.zeros((), np.int64)
    for size, stride in zip(batch, strides, strict=False):
        starts = np.add.outer(starts, np.arange(size) * stride)
    return replay.constant(np.append(strides[-2:], starts) // itemsize)


def batch_member(data: Pointer, layout: Pointer, index: Value) -> Block:
    return Block(data + layout[index + 2], layout[0], layout[1])


def copy(to: Block, source: Block, rows: Value, columns: Value, scale: Value | float = 1.0) -> None:
    """Copy a matrix into scratch memory whose rows have room for whole vectors."""
    for block in source.specialized():
        for row in loop(0, rows):
            for column, count in vectors(0, columns):
                to.store(row, column, block.load(row, column, count) * scale)


def _transposed_squares(
    source: Block, rows: Value, columns: Value
) -> Iterator[tuple[Value, Value, list[Value]]]:
    """Each square's row and column in the source, and its columns as vectors."""
    lanes = target().lanes
    for block in source.specialized():
        for row in loop(0, rows, lanes):
            positions = [smaller(row + i, rows - 1) for i in range(lanes)]
            for column, count in vectors(0, columns):
                yield row, column, transpose([block.load(i, column, count) for i in positions])


def transpose_in(
    to: Block, source: Block, rows: Value, columns: Value, scale: Value | float = 1.0
) -> None:
    """Transpose a matrix into scratch memory that has room for whole squares of vectors."""
    for row, column, square in _transposed_squares(source, rows, columns):
        for i, vector in enumerate(square):
            to.store(column + i, row, vector * scale)


def transpose_out(
    to: Block, source: Block, rows: Value, columns: Value, scale: Value | float = 1.0
) -> None:
    """Transpose a matrix into memory of just the right size."""
    for row, column, square in _transposed_squares(source, rows, columns):
        for whole in either(rows - row >= len(square)):
            # Vectors past the last column go onto its row first, and are then overwritten.
            for i, vector in reversed(list(enumerate(square))):
                last = smaller(column + i, columns - 1)
                to.store(last, row, vector * scale, None if whole else rows - row)


def multiply(
    c: Block, a: Block, b: Block, rows: Value, depth: Value, columns: Value, add: Value | bool,
    width: int = 0, lookahead: Lookahead | None = None,
) -> None:  # fmt: skip
    """`c = a @ b`, or `c += a @ b`. The rows of `b` must have room for whole tiles.

    Tiles are `width` wide, or the widest.
    """
    width = width or target().tile[1]
    accumulate = constant(add, BOOL) if isinstance(add, bool) else add
    for column in loop(0, columns, width):
        for row, height in strips(rows):
            positions = [smaller(row + i, rows - 1) for i in range(height)]
            tile, sources = Tile(height, width), [a.at(i).data for i in positions]
            for k in unrolled(0, depth, _UNROLL, lookahead.step if lookahead else None):
                right = [b.load(k, column + offset) for offset in tile.offsets]
                tile.add((source[k * a.column_step] for source in sources), right)
            tile.store([c.at(i, column).data for i in positions], columns - column, accumulate)


def multiply_transposed(
    c: Block, a: Block, b: Block, rows: Value | int, depth: Value, columns: Value
) -> None:
    """`c = a @ b.T`, as dot products of rows whose elements are adjacent.

    Up to `FEW_ROWS` rows, this is done before `b.T` could be packed for `multiply`.
    """
    lanes = target().lanes
    for column, count in vectors(0, columns):
        sources = [b.at(smaller(column + i, columns - 1)) for i in range(lanes)]
        for row in loop(0, rows):
            sums = [Variable(constant(0.0, F32 * lanes)) for _ in sources]
            for k, depth_count in vectors(0, depth):
                left = a.load(row, k, depth_count)
                for total, source in zip(sums, sources, strict=True):
                    total.value += left * source.load(0, k, depth_count)
            terms = transpose([total.value for total in sums])
            c.store(row, column, functools.reduce(Value.__add__, terms), count)


def has_adjacent_columns(array: np.ndarray) -> bool:
    return array.strides[-1] == array.itemsize
