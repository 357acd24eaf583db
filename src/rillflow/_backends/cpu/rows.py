"""Kernels that go over arrays row by row, so that a row's passes find it in cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rillflow._backends.cpu.axes import empty_in_order
from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.registry import FLOAT32
from rillflow._backends.cpu.runtime.kernel import Task
from rillflow._codegen.language import (
    F64,
    Value,
    Variable,
    constant,
    fold_lanes,
    loop,
    only_first,
    smaller,
    target,
    vectors,
)
from rillflow._core.spec import stride_order

_TASK_ELEMENTS = 8192


class Rows:
    """An array's rows along `dim`, in the order in which they lie, shared out among tasks.

    The shares depend on sizes alone. A kernel takes `sizes` as its first three arguments.
    """

    def __init__(self, model: np.ndarray, dim: int, fewest_per_task: int = 1) -> None:
        self._shape, length = model.shape, model.shape[dim]
        self.order = (*(d for d in stride_order(model.strides) if d != dim), dim)
        count, per_task = model.size // length, max(_TASK_ELEMENTS // length, fewest_per_task)
        self.tasks, self.sizes = -(-count // per_task), (count, length, per_task)

    def of(self, array: np.ndarray) -> np.ndarray:
        """An array of the model's shape with these rows end to end, copied if need be."""
        return in_order(array, self.order)

    def empty(self, dtype: np.dtype = FLOAT32) -> np.ndarray:
        return empty_in_order(self._shape, self.order, dtype)


def row_starts(task: Task, rows: Value, length: Value, per_task: Value) -> Iterator[Value]:
    """The offset of each of a task's rows."""
    first = task.index * per_task
    return (row * length for row in loop(first, smaller(first + per_task, rows)))


def row_sums(
    length: Value, count: int, terms: Callable[[Value, Value | None], Sequence[Value]]
) -> list[Value]:
    """`count` float64 sums along a row, of the vectors that `terms(position, lanes)` gives."""
    totals = [Variable(constant(0.0, F64 * target().lanes)) for _ in range(count)]
    for position, lanes in vectors(0, length):
        for total, term in zip(totals, terms(position, lanes), strict=True):
            total.value += only_first(lanes, term, 0.0).to(F64)
    return [fold_lanes(Value.__add__, total.value) for total in totals]
