"""The register tile that all products add up in, and the epilogue that may follow it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, TypeAlias

from rillflow._codegen import vector_math
from rillflow._codegen.language import (
    F32,
    Pointer,
    Value,
    Variable,
    constant,
    either,
    loop,
    target,
    vectors,
    when,
)
from rillflow._codegen.target import host

LINE_FLOATS = 16
"""A cache line."""

_LOAD_COST = 0.25  # What a tile's operands add to its multiply-adds, in vectors of columns.


class Tile:
    """Sums that stay in registers: `height` rows of `width` columns."""

    def __init__(self, height: int, width: int) -> None:
        self.width, self.offsets = width, range(0, width, target().lanes)
        zero = constant(0.0, F32 * target().lanes)
        self.sums = [[Variable(zero) for _ in self.offsets] for _ in range(height)]

    def add(self, left: Iterator[Value], right: Sequence[Value]) -> None:
        for row, factor in zip(self.sums, left, strict=True):
            for total, vector in zip(row, right, strict=True):
                total.value += factor * vector

    def store(self, rows: Sequence[Pointer], columns: Value, accumulate: Value) -> None:
        """A last tile repeats its last row's address. So loads come first, and that row last."""
        for whole in either(columns >= self.width):
            cells = [
                (row, offset, None if whole else columns - offset, total)
                for row, totals in zip(rows, self.sums, strict=True)
                for offset, total in zip(self.offsets, totals, strict=True)
            ]
            with when(accumulate):
                for row, offset, count, total in cells:
                    total.value += row.load(offset, count)
            for row, offset, count, total in reversed(cells):
                row.store(offset, total.value, count)


def strips(rows: Value) -> Iterator[tuple[Value, int]]:
    """Each tile's first row and height. A lower one takes the last few, so at most one is spare."""
    height = target().tile[0]
    whole = (rows + 1) // height * height
    for row in loop(0, whole, height):
        yield row, height
    for low in range(2, height, 2):
        with when((rows - whole + 1) // 2 == low // 2):
            yield whole, low


def tile_vectors(columns: int) -> int:
    """How many vectors wide the host's tiles should be, to cover some columns soonest."""
    lanes = host().lanes
    choices = range(host().tile[1] // lanes, 0, -1)
    return min(choices, key=lambda n: -(-columns // (n * lanes)) * (max(n, 1.4) + _LOAD_COST))


class Reach(Enum):
    """How an epilogue's operand lines up with the product."""

    NUMBER = auto()
    COLUMN = auto()  # One element for each column, adjacent.
    ELEMENT = auto()  # It has the product's strides.


Ending: TypeAlias = tuple[Callable[..., Value], tuple[Reach, ...]]
"""A formula of an element of a product and some other operands, which gives its last value."""


def kinds_of(ending: Ending | None) -> list[str]:
    """What an epilogue's operands are to a kernel."""
    return ["Float" if reach is Reach.NUMBER else "Floats" for reach in ending[1]] if ending else []


def finish(
    ending: Ending | None, others: Sequence[Any], c: Pointer, row: Value, start: Value, stop: Value
) -> None:
    """Apply an epilogue to some columns of the row that begins `row` elements into a product."""
    if ending is None:
        return
    formula, reaches = ending
    for column, count in vectors(start, stop):
        at = {Reach.COLUMN: column, Reach.ELEMENT: row + column}
        operands = [
            x.load(at[reach], count) if reach in at else x.splat(target().lanes)
            for x, reach in zip(others, reaches, strict=True)
        ]
        c.store(row + column, formula(vector_math, c.load(row + column, count), *operands), count)
