"""A function of single elements, where some operands lie across the results.

A block takes a tile of two axes: the results' innermost, along the columns, and that of the
operands that cross them, along the rows. It reads those down the rows into shared memory, so that
every access to the GPU's memory is coalesced.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rillflow._backends.cuda.commands import THREADS
from rillflow._backends.cuda.intrinsics import barrier, block_index, shared, thread_index
from rillflow._backends.cuda.walks import applied, axis_words, gathered, offsets_at
from rillflow._backends.elements import Elements
from rillflow._backends.loop_order import Axis
from rillflow._codegen.language import BOOL, I32, Type, Value, smaller, when

_LANES = 8
_TILE = _LANES * THREADS
_MOST_STAGED = 2
"""Their tiles fit in shared memory in any dtype."""


class Tiling(NamedTuple):
    """What a kernel is specialised to."""

    offset_type: Type
    rows: int
    columns: int
    staged: tuple[int, ...]
    """The positions of the arrays that pass through shared memory."""

    def run(
        self,
        function: Callable[..., Any],
        results: Sequence[Elements],
        operands: Sequence[Any],
        words: Sequence[Value],
    ) -> None:
        arrays = [*results, *(x for x in operands if isinstance(x, Elements))]
        count, thread = len(arrays), thread_index().to(self.offset_type)
        height, width, *strides = (word.to(self.offset_type) for word in words[: 2 + 2 * count])
        block = block_index().to(self.offset_type)
        top, left, *starts = offsets_at(block, words[2 + 2 * count :], 2 + count)

        def offset(i: int, row: Value, column: Value) -> Value:
            """Places beyond the arrays repeat the last ones."""
            row, column = smaller(top + row, height - 1), smaller(left + column, width - 1)
            return starts[i] + row * strides[i] + column * strides[count + i]

        def shares(run: int) -> list[tuple[Value, Value]]:
            """For each of this thread's places, its run of neighbours and its position in that."""
            places = (thread + lane * THREADS for lane in range(_LANES))
            return [(place // run, place % run) for place in places]

        down, across, pitch, tiles = shares(self.rows), shares(self.columns), self.columns + 1, {}
        for i in self.staged:
            values = [arrays[i].item(offset(i, row, column)) for column, row in down]
            tiles[i] = tile = shared(
                I32 if values[0].type == BOOL else values[0].type, self.rows * pitch
            )
            for (column, row), value in zip(down, values, strict=True):
                tile[row * pitch + column] = value.to(tile.element)
        barrier()

        def item(i: int, row: Value, column: Value) -> Value:
            if i in tiles:
                return tiles[i][row * pitch + column].to(arrays[i].register)
            return arrays[i].item(offset(i, row, column))

        loaded = [gathered([item(i, *at) for at in across]) for i in range(len(results), count)]
        made = applied(function, operands, loaded, _LANES)
        for lane, (row, column) in enumerate(across):
            with when((top + row < height) & (left + column < width)):
                for i, (result, value) in enumerate(zip(results, made, strict=True)):
                    result.store(offset(i, row, column), value.lane(lane))


def _side(size: int, most: int) -> int:
    return min(1 << (size - 1).bit_length(), most)


def tiling_for(
    axes: Sequence[Axis], results: int, index: Type
) -> tuple[Tiling, int, list[int]] | None:
    """The tiling, its blocks and its words, if an operand crosses and tiles are mostly full."""
    if len(axes) < 2 or axes[-1][1] != 1:
        return None
    *outer, inner = axes
    crossing = [i for i in range(1 + results, len(inner)) if abs(inner[i]) > 1]
    down = next((axis for i in crossing for axis in outer if axis[i] == 1), None)
    if down is None:
        return None
    (height, *row_strides), (width, *column_strides) = down, inner
    rows = max(_side(height, 32), _TILE // _side(width, _TILE // 2))
    columns = _TILE // rows
    tall, wide = -(-height // rows), -(-width // columns)
    if 4 * height * width < tall * wide * _TILE:
        return None
    outer.remove(down)
    # A block's first row and column are found as if they were offsets into two more arrays.
    unmoved = [0] * len(row_strides)
    grid = [(size, 0, 0, *strides) for size, *strides in outer]
    grid += [(tall, rows, 0, *unmoved), (wide, 0, columns, *unmoved)]
    staged = tuple(i - 1 for i in crossing if down[i] == 1)[:_MOST_STAGED]
    words = [height, width, *row_strides, *column_strides, *axis_words(grid)]
    return Tiling(index, rows, columns, staged), math.prod(axis[0] for axis in grid), words
