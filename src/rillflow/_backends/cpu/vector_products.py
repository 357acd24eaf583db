"""Products of a large matrix and a vector, which read the matrix once and pack nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from rillflow._backends.cpu.elementwise import evaluate, in_order
from rillflow._backends.cpu.products import register_product
from rillflow._backends.cpu.reduction import SUM, itself, total
from rillflow._backends.cpu.registry import FLOAT32, largest_tensor, outweighs_numpy
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import Floats, Int, Kernel, Task
from rillflow._codegen.language import F32, Value, Variable, loop, smaller, vectors
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import float32
from rillflow._core.spec import Spec

_TASK_ELEMENTS = 65536
_TASK_DEPTH = _TASK_COLUMNS = 4096  # A piece of a vector that stays in L1.
_ROWS = 4  # At once.
_FEWEST_ROWS, _SHORTEST_ROW = 64, 16


@Kernel
def _dot_rows(
    task: Task,
    partials: Floats, matrix: Floats, vector: Floats, rows: Int, depth: Int, task_rows: Int,
) -> None:  # fmt: skip
    """Each row's dot product with a piece of the vector. `partials` is (pieces, rows)."""
    pieces = (depth + _TASK_DEPTH - 1) // _TASK_DEPTH
    first, piece = task.index // pieces * task_rows, task.index % pieces
    last = smaller(first + task_rows, rows)
    for top in loop(first, last, _ROWS):
        sums = [(smaller(top + i, last - 1), Variable(SUM.start(F32))) for i in range(_ROWS)]
        for k, count in vectors(piece * _TASK_DEPTH, smaller((piece + 1) * _TASK_DEPTH, depth)):
            factor = vector.load(k, count)
            for row, lanes in sums:
                lanes.value += matrix.load(row * depth + k, count) * factor
        for row, lanes in sums:
            partials[piece * rows + row] = SUM.of_lanes(lanes.value)


@Kernel
def _add_rows(
    task: Task,
    partials: Floats, matrix: Floats, vector: Floats, depth: Int, columns: Int, task_rows: Int,
) -> None:  # fmt: skip
    """The sum of some rows, each times its element of the vector. `partials` has a row for it."""
    pieces = (columns + _TASK_COLUMNS - 1) // _TASK_COLUMNS
    share, left = task.index // pieces, task.index % pieces * _TASK_COLUMNS
    sums, right = partials + share * columns, smaller(left + _TASK_COLUMNS, columns)
    for i, count in vectors(left, right):
        sums.store(i, SUM.start(F32), count)
    first, last = share * task_rows, smaller((share + 1) * task_rows, depth)
    whole = last - (last - first) % _ROWS
    for tops, height in (loop(first, whole, _ROWS), _ROWS), (loop(whole, last), 1):
        for top in tops:
            terms = [(matrix + (top + k) * columns, vector[top + k]) for k in range(height)]
            for i, count in vectors(left, right):
                value = sums.load(i, count)
                for row, factor in terms:
                    value += row.load(i, count) * factor
                sums.store(i, value, count)


def _terms(a: Value, b: Value) -> list[Value]:
    return [a * b]


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    matrix, vector = (a, b[:, 0]) if b.shape[1] == 1 else (b.T, a[0])
    (size, depth), vector = matrix.shape, in_order(vector, (0,))
    if size == 1:
        return total(_terms, [matrix[0], vector], (0,), (size,))
    if matrix.strides[1] < matrix.strides[0]:
        task_rows = _ROWS * max(_TASK_ELEMENTS // (_ROWS * min(depth, _TASK_DEPTH)), 1)
        partials = replay.empty((-(-depth // _TASK_DEPTH), size), FLOAT32)
        tasks = -(-size // task_rows) * len(partials)
        _dot_rows(tasks, partials, in_order(matrix, (0, 1)), vector, size, depth, task_rows)
    else:
        task_rows = max(_TASK_ELEMENTS // size, _FEWEST_ROWS)
        partials = replay.empty((-(-depth // task_rows), size), FLOAT32)
        tasks = -(-size // _TASK_COLUMNS) * len(partials)
        _add_rows(tasks, partials, in_order(matrix, (1, 0)), vector, depth, size, task_rows)
    if len(partials) == 1:
        return partials[0]
    return total(itself, [partials], (0,), (size,))


def _biased_product(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    result = _product(a, b)
    if bias is not None:
        evaluate(_add, [result, bias], result.shape, into=[result])
    return result


def _add(m: Any, a: Value, b: Value) -> Value:
    return a + b


def _accepts(call: Call, a: Spec, b: Spec) -> bool:
    """A linear layer on one sample has a kernel of its own, and a strided matrix needs packing."""
    if a.dtype is not float32 or a.ndim != 2 or a.shape[1] < _SHORTEST_ROW:
        return False
    fits = a.is_dense if b.shape[1] == 1 else a.shape[0] == 1 and b.is_contiguous
    return fits and outweighs_numpy(call, largest_tensor(call))


register_product(_biased_product, _accepts)
