"""Operators that rearrange elements. None is made where it would do nothing, or for a constant."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow._core.dtype import bool_, int8, int32, int64
from rillflow._core.spec import Shape
from rillflow._ops.shape.views import replaced
from rillflow.export._tosa.ir import Sizes, Value, constant, filled, sole_element
from rillflow.export._tosa.level import MAX_LIST


def reshape(x: Value, shape: Sequence[int]) -> Value:
    shape = tuple(x.numel // -math.prod(shape) if n == -1 else n for n in shape)
    if x.op == "reshape":
        (x,) = x.operands
    if x.shape == shape:
        return x
    if x.array is not None:
        return constant(x.array.reshape(shape))
    return Value("reshape", shape, x.dtype, (x,), (Sizes(shape),))


def with_rank(x: Value, rank: int) -> Value:
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


def keeps_order(shape: Shape, dims: Sequence[int]) -> bool:
    """Whether a transposition moves only dimensions of size 1."""
    moved = [d for d in dims if shape[d] > 1]
    return moved == sorted(moved)


def inverse(dims: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(dims)), key=dims.__getitem__))


def transpose(x: Value, dims: Sequence[int]) -> Value:
    shape = tuple(x.shape[d] for d in dims)
    if keeps_order(x.shape, dims):
        return reshape(x, shape)
    if x.array is not None:
        return constant(x.array.transpose(dims))
    return Value("transpose", shape, x.dtype, (x,), attrs={"perms": tuple(dims)})


def move(x: Value, source: int, target: int) -> Value:
    dims = list(range(x.ndim))
    dims.insert(target % x.ndim, dims.pop(source))
    return transpose(x, dims)


def expand(x: Value, shape: Shape) -> Value:
    x = with_rank(x, len(shape))
    if x.shape == shape:
        return x
    if (element := sole_element(x)) is not None:
        return filled(shape, element, x.dtype)
    multiples = tuple(n // m for n, m in zip(shape, x.shape, strict=True))
    return Value("tile", shape, x.dtype, (x,), (Sizes(multiples),))


def crop(x: Value, starts: Shape, shape: Shape) -> Value:
    if shape == x.shape:
        return x
    if x.array is not None:
        return constant(x.array[tuple(slice(a, a + n) for a, n in zip(starts, shape, strict=True))])
    return Value("slice", shape, x.dtype, (x,), (Sizes(starts), Sizes(shape)))


def narrow(x: Value, dim: int, start: int, size: int) -> Value:
    return crop(x, replaced((0,) * x.ndim, dim, start), replaced(x.shape, dim, size))


def pad(x: Value, margins: Sequence[tuple[int, int]], element: Any = 0) -> Value:
    """`margins` has the widths before and after each dimension."""
    shape = tuple(n + a + b for n, (a, b) in zip(x.shape, margins, strict=True))
    if shape == x.shape:
        return x
    widths = Sizes(tuple(n for pair in margins for n in pair))
    return Value("pad", shape, x.dtype, (x,), (widths, filled((1,), element, x.dtype)))


def pad_along(x: Value, dim: int, before: int, after: int, element: Any = 0) -> Value:
    return pad(x, [(before, after) if d == dim else (0, 0) for d in range(x.ndim)], element)


def sliced(x: Value, spans: Sequence[range]) -> Value:
    """TOSA's slices have no step. So fold a dimension into rows of one step, and take a column."""
    x = crop(x, tuple(s[0] for s in spans), tuple(s[-1] - s[0] + 1 for s in spans))
    for dim, span in enumerate(spans):
        if len(span) < (shape := x.shape)[dim]:
            rows = (math.prod(shape[:dim]) * len(span), span.step, -1)
            x = narrow(reshape(pad_along(x, dim, 0, span.step - 1), rows), 1, 0, 1)
            x = reshape(x, replaced(shape, dim, len(span)))
    return x


def reverse(x: Value, dim: int) -> Value:
    if x.array is not None:
        return constant(np.flip(x.array, dim))
    return Value("reverse", x.shape, x.dtype, (x,), attrs={"axis": dim}) if x.shape[dim] > 1 else x


def concat(pieces: Sequence[Value], dim: int) -> Value:
    pieces = [x for x in pieces if x.numel]
    if len(pieces) > MAX_LIST:
        starts = range(0, len(pieces), MAX_LIST)
        return concat([concat(pieces[i : i + MAX_LIST], dim) for i in starts], dim)
    first, size = pieces[0], sum(x.shape[dim] for x in pieces)
    if len(pieces) == 1:
        return first
    shape = replaced(first.shape, dim, size)
    return Value("concat", shape, first.dtype, tuple(pieces), attrs={"axis": dim})


def _is_column(x: Value) -> bool:
    """Whether it is a slice that keeps one position of its source's innermost dimension."""
    while x.op in ("reshape", "transpose"):
        (x,) = x.operands
    if x.op != "slice":
        return False
    return [n for n, whole in zip(x.shape, x.operands[0].shape, strict=True) if whole > 1][-1] == 1


def gather(table: Value, rows: Value) -> Value:
    """From (batch, row, feature) and (batch, pick), to (batch, pick, feature)."""
    if table.dtype is bool_:  # TOSA gathers only numbers.
        picked = gather(Value("cast", table.shape, int8, (table,)), rows)
        return Value("cast", picked.shape, bool_, (picked,))
    if _is_column(table):  # IREE 3.14 cannot compile a gather from that, and padding copies it.
        table = pad_along(table, 1, 0, 1)
    if table.dtype is int64:  # Then TOSA wants the positions in int64 too.
        rows = Value("cast", rows.shape, int64, (rows,))
    return Value("gather", (*rows.shape, table.shape[2]), table.dtype, (table, rows))


def take(x: Value, dim: int, index: Value | np.ndarray) -> Value:
    """The dimensions of `index`, whose positions must be in range, take the place of `dim`."""
    index = index if isinstance(index, Value) else constant(index, int32)
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    table = move(reshape(x, (math.prod(before), x.shape[dim], -1)), 1, 0)
    picked = gather(reshape(table, (1, x.shape[dim], -1)), reshape(index, (1, -1)))
    picked = move(reshape(picked, (index.numel, math.prod(before), -1)), 0, 1)
    return reshape(picked, (*before, *index.shape, *after))
