"""Products with sparse matrices, whose entries may be in any order.

The rows are cut into bands, and a task takes the entries of one. Unless they are sorted already, a
counting sort puts each band's together, and keeps their order. So a band's results stay in cache,
and their sums do not depend on the number of threads.

The kernels compare each position with its bound, and skip and report one that is outside.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow._backends.array.sparse import check_places
from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.registry import bound
from rillflow._backends.cpu.runtime import allocator
from rillflow._backends.cpu.runtime.kernel import Int, Ints, Kernel, Task
from rillflow._codegen.language import (
    F32,
    F64,
    I64,
    Pointer,
    Type,
    Value,
    Variable,
    constant,
    either,
    fold_lanes,
    larger,
    loop,
    smaller,
    target,
    vectors,
    when,
)
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import float32, float64
from rillflow._core.spec import Spec
from rillflow._ops.sparse.products import sddmm_p, spmm_p

_ELEMENTS = {float32: F32, float64: F64}
_INT64 = np.dtype(np.int64)
_MOST_BANDS, _MOST_CHUNKS = 256, 64
_TASK_ELEMENTS = 32768
_AHEAD = 12
"""How many entries before its use a dense row is prefetched."""


def _chunk(task: Task, count: Value, size: Value) -> tuple[Value, Value]:
    first = task.index * size
    return first, smaller(first + size, count)


def _band(row: Value, shift: Value, bands: Value) -> Value:
    return smaller(larger(row >> shift, 0), bands - 1)


def _is_inside(row: Value, column: Value, height: Value, width: Value) -> Value:
    return (row >= 0) & (row < height) & (column >= 0) & (column < width)


@Kernel
def _count(
    task: Task, counts: Ints, falls: Ints, rows: Ints, count: Int, size: Int, shift: Int, bands: Int
) -> None:
    """A chunk's entries in each band, and whether one lies in an earlier band than the last."""
    own, (first, last) = counts + task.index * bands, _chunk(task, count, size)
    current, run = Variable(_band(rows[larger(first - 1, 0)], shift, bands)), Variable(first)
    for k in loop(first, last):
        band = _band(rows[k], shift, bands)
        with when(band != current.value):
            own[current.value] = own[current.value] + (k - run.value)
            falls[task.index] = falls[task.index] | (band < current.value).to(I64)
            current.value, run.value = band, k
    own[current.value] = own[current.value] + (last - run.value)


@functools.cache
def _sorting_kernel(element: Type) -> Kernel:
    def body(
        task: Task, slots: Ints, places: Ints, sorted_values: Ints, rows: Ints, columns: Ints,
        values: Ints, count: Int, size: Int, shift: Int, bands: Int,
    ) -> None:  # fmt: skip
        own = slots + task.index * bands
        for k in loop(*_chunk(task, count, size)):
            band = _band(row := rows[k], shift, bands)
            slot = smaller(own[band], count - 1)  # Another thread may have changed the rows.
            own[band], places[slot], places[count + slot] = slot + 1, row, columns[k]
            sorted_values.cast(element)[slot] = values.cast(element)[k]

    return Kernel(body)


def _ahead(matrix: Pointer, positions: Pointer, k: Value, last: Value, features: Value) -> Pointer:
    return matrix + positions[smaller(k + _AHEAD, last - 1)] * features


@functools.cache
def _spmm_kernel(element: Type) -> Kernel:
    def body(
        task: Task, result: Ints, fault: Ints, starts: Ints, rows: Ints, columns: Ints,
        values: Ints, dense: Ints, height: Int, width: Int, features: Int, shift: Int,
    ) -> None:  # fmt: skip
        result, values, dense = (x.cast(element) for x in (result, values, dense))
        top, last = task.index << shift, starts[task.index + 1]
        bottom = smaller((task.index + 1) << shift, height)
        for i, lanes in vectors(top * features, bottom * features):
            result.store(i, constant(0.0, element * target().lanes), lanes)
        for k in loop(starts[task.index], last):
            row, column, value = rows[k], columns[k], values[k]
            for is_inside in either(_is_inside(row, column, height, width)):
                if not is_inside:
                    fault[0] = constant(1, I64)
                    continue
                total, source = result + row * features, dense + column * features
                later = _ahead(dense, columns, k, last, features)
                for i, lanes in vectors(0, features):
                    later.prefetch(i)
                    total.store(i, total.load(i, lanes) + value * source.load(i, lanes), lanes)

    return Kernel(body)


@functools.cache
def _sddmm_kernel(element: Type) -> Kernel:
    def body(
        task: Task, result: Ints, fault: Ints, rows: Ints, columns: Ints, a: Ints, b: Ints,
        height: Int, width: Int, features: Int, count: Int, size: Int,
    ) -> None:  # fmt: skip
        result, a, b = (x.cast(element) for x in (result, a, b))
        first, last = _chunk(task, count, size)
        for k in loop(first, last):
            row, column = rows[k], columns[k]
            for is_inside in either(_is_inside(row, column, height, width)):
                if not is_inside:
                    fault[0] = constant(1, I64)
                    continue
                left, right = a + row * features, b + column * features
                later = _ahead(b, columns, k, last, features)
                total = Variable(constant(0.0, element * target().lanes))
                for i, lanes in vectors(0, features):
                    later.prefetch(i)
                    total.value += left.load(i, lanes) * right.load(i, lanes)
                result[k] = fold_lanes(Value.__add__, total.value)

    return Kernel(body)


def _row_major(*arrays: np.ndarray) -> list[np.ndarray]:
    return [in_order(x, tuple(range(x.ndim))) for x in arrays]


def _spmm(out: Spec, *operands: np.ndarray, height: int) -> np.ndarray:
    rows, columns, values, dense = _row_major(*operands)
    element, count, (width, features) = _ELEMENTS[out.dtype], len(rows), dense.shape
    wanted = min(_MOST_BANDS, 1 + (count + height) * features // _TASK_ELEMENTS)
    shift = ((height - 1) // wanted).bit_length()
    bands, size = ((height - 1) >> shift) + 1, max(-(-count // _MOST_CHUNKS), _TASK_ELEMENTS // 4)
    chunks = -(-count // size)
    counts, falls = np.zeros((chunks, bands), _INT64), np.zeros(chunks, _INT64)
    _count(chunks, counts, falls, rows, count, size, shift, bands)
    slots = np.concatenate([[0], counts.T.cumsum()])  # By band, and then by chunk.
    if falls.any():
        places, moved = allocator.empty((2, count), _INT64), allocator.empty((count,), values.dtype)
        firsts = slots[:-1].reshape(bands, chunks).T.copy()
        sizes = count, size, shift, bands
        _sorting_kernel(element)(chunks, firsts, places, moved, rows, columns, values, *sizes)
        (rows, columns), values = places, moved
    result, fault = allocator.empty(out.shape, dense.dtype), np.zeros(1, _INT64)
    arrays = result, fault, slots[::chunks].copy(), rows, columns, values, dense
    _spmm_kernel(element)(bands, *arrays, height, width, features, shift)
    if fault[0]:
        check_places(rows, columns, height, width)
    return result


def _sddmm(out: Spec, *operands: np.ndarray) -> np.ndarray:
    rows, columns, a, b = arrays = _row_major(*operands)
    result, fault = allocator.empty(out.shape, a.dtype), np.zeros(1, _INT64)
    count, size = len(rows), max(1, _TASK_ELEMENTS // a.shape[1])
    sizes = len(a), len(b), a.shape[1], count, size
    _sddmm_kernel(_ELEMENTS[out.dtype])(-(-count // size), result, fault, *arrays, *sizes)
    if fault[0]:
        check_places(rows, columns, len(a), len(b))
    return result


def _binder(kernel: Callable[..., np.ndarray]) -> Callable[[Call], Any]:
    """It is used at any size, which also spares importing SciPy."""
    return lambda call: (
        bound(kernel, call, math.inf, False) if call.out.dtype in _ELEMENTS else None
    )


spmm_p.register("cpu", _binder(_spmm))
sddmm_p.register("cpu", _binder(_sddmm))
