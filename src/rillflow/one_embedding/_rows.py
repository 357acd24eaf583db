"""Kernels on whole rows of float32, in contiguous matrices. A row number of -1 is padding."""

from __future__ import annotations

import numpy as np

from rillflow._backends.cpu.registry import FLOAT32
from rillflow._backends.cpu.runtime import allocator, pool
from rillflow._backends.cpu.runtime.kernel import Doubles, Floats, Int, Ints, Kernel, Task
from rillflow._backends.cpu.tiles import LINE_FLOATS
from rillflow._codegen.language import (
    F32,
    F64,
    Pointer,
    Value,
    Variable,
    constant,
    either,
    fold_lanes,
    loop,
    smaller,
    target,
    vectors,
    when,
)
from rillflow.one_embedding._hashing import own_range, tasks_for

_TASK_ELEMENTS = 32768
_AHEAD = 8


def rows_per_task(width: int) -> int:
    return max(1, _TASK_ELEMENTS // width)


def prefetch_row(
    matrix: Pointer, stride: Value, width: Value, numbers: Pointer, i: Value, stop: Value
) -> None:
    """Ask for the row that a loop at `i` will need a few turns later."""
    row = matrix + numbers[smaller(i + _AHEAD, stop - 1)] * stride
    for column in loop(0, width, LINE_FLOATS):
        row.prefetch(column)


@Kernel
def _gather(
    task: Task,
    result: Floats,
    matrix: Floats,
    numbers: Ints,
    count: Int,
    width: Int,
    stride: Int,
    each: Int,
) -> None:
    start, stop = own_range(task, count, each)
    for i in loop(start, stop):
        prefetch_row(matrix, stride, width, numbers, i, stop)
        source, row = matrix + numbers[i] * stride, result + i * width
        for is_padding in either(numbers[i] < 0):
            for column, lanes in vectors(0, width):
                zeros = constant(0.0, F32 * target().lanes)
                row.store(column, zeros if is_padding else source.load(column, lanes), lanes)


def gather(
    matrix: np.ndarray, numbers: np.ndarray, width: int, into: np.ndarray | None = None
) -> np.ndarray:
    """The first `width` values of some rows. Padding gives zeros."""
    count, each = len(numbers), rows_per_task(width)
    result = allocator.empty((count, width), FLOAT32) if into is None else into
    _gather(tasks_for(count, each), result, matrix, numbers, count, width, matrix.shape[1], each)
    return result


@Kernel
def _add(
    task: Task, sums: Floats, terms: Floats, numbers: Ints, count: Int, width: Int, tasks: Int
) -> None:
    """Each task scans all terms, and adds only to its own blocks of 16 rows.

    A row therefore gets its terms in their own order, however many tasks there are.
    """
    for i in loop(0, count):
        with when((numbers[i] >= 0) & ((numbers[i] >> 4) % tasks == task.index)):
            term, row = terms + i * width, sums + numbers[i] * width
            for column, lanes in vectors(0, width):
                row.store(column, row.load(column, lanes) + term.load(column, lanes), lanes)


def summed(terms: np.ndarray, numbers: np.ndarray, height: int) -> np.ndarray:
    """`height` rows, each the sum of the terms that have its number."""
    count, width = terms.shape
    sums = allocator.empty((height, width), FLOAT32)
    sums.fill(0)
    tasks = max(1, min(pool.thread_count(), width // LINE_FLOATS, terms.size // _TASK_ELEMENTS))
    _add(tasks, sums, terms, numbers, count, width, tasks)
    return sums


@Kernel
def _add_squares(task: Task, sums: Doubles, x: Floats, count: Int) -> None:
    total = Variable(constant(0.0, F64 * target().lanes))
    for i, lanes in vectors(*own_range(task, count, _TASK_ELEMENTS)):
        value = x.load(i, lanes).to(F64)
        total.value = total.value + value * value
    sums[task.index] = fold_lanes(lambda a, b: a + b, total.value)


def sum_of_squares(matrix: np.ndarray) -> float:
    sums = np.empty(tasks_for(matrix.size, _TASK_ELEMENTS))
    _add_squares(len(sums), sums, matrix, matrix.size)
    return float(sums.sum())
