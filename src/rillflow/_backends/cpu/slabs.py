"""Kernels that go along one dimension, wherever it lies, with their vectors across it.

In the order of memory, an array is (outer, length, inner). A task takes a stripe of columns in
one slab, or several small slabs, and keeps each column's state in scratch memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from rillflow._backends.cpu.runtime.kernel import Task
from rillflow._codegen.language import Value, loop, smaller
from rillflow._core.spec import stride_order

STRIPE = 512
"""The most columns that a task takes."""

_TASK_ELEMENTS = 16384


class Slabs:
    """An array's slabs, shared out. A kernel takes `sizes` as its first four arguments."""

    def __init__(self, x: np.ndarray, dim: int) -> None:
        self.order, length = stride_order(x.strides), x.shape[dim]
        self.inner = math.prod(x.shape[d] for d in self.order[self.order.index(dim) + 1 :])
        outer = x.size // (length * self.inner)
        per_task = max(1, _TASK_ELEMENTS // (length * self.inner))
        self.tasks = -(-outer // per_task) * -(-self.inner // STRIPE)
        self.sizes = outer, length, self.inner, per_task


def stripes(
    task: Task, outer: Value, inner: Value, per_task: Value
) -> Iterator[tuple[Value, Value, Value]]:
    """Each of a task's slabs, with its first column there and the number of columns."""
    pieces = (inner + STRIPE - 1) // STRIPE
    first, left = task.index // pieces * per_task, task.index % pieces * STRIPE
    for slab in loop(first, smaller(first + per_task, outer)):
        yield slab, left, smaller(inner - left, STRIPE)
