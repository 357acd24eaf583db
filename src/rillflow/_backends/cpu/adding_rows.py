"""Adding whole rows to a table, as the gradient of an embedding does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from rillflow._backends.array.indexing import check_positions
from rillflow._backends.cpu.elementwise import copy, in_order
from rillflow._backends.cpu.registry import FLOAT32, suits
from rillflow._backends.cpu.runtime import allocator, pool
from rillflow._backends.cpu.runtime.kernel import Floats, Int, Ints, Kernel, Task
from rillflow._backends.cpu.tiles import LINE_FLOATS
from rillflow._codegen.language import loop, vectors, when
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import float32

_TASK_ELEMENTS = 16384


@Kernel
def _add_kernel(
    task: Task, table: Floats, terms: Floats, rows: Ints, count: Int, width: Int, tasks: Int
) -> None:
    """Each task scans all positions, and adds only to the rows that it owns.

    A row therefore gets its terms in their own order, however many tasks there are.
    """
    for i in loop(0, count):
        with when(rows[i] % tasks == task.index):
            source, total = terms + i * width, table + rows[i] * width
            for column, lanes in vectors(0, width):
                total.store(column, total.load(column, lanes) + source.load(column, lanes), lanes)


def _checked_rows(index: np.ndarray, height: int, wrap: bool) -> np.ndarray:
    """A private copy of the positions, which nothing can change once they are checked."""
    rows = index.astype(np.int64, order="C").ravel()
    check_positions(rows, 0, height, wrap)
    return np.remainder(rows, height, out=rows) if wrap else rows


def _add(
    call: Call,
    x: np.ndarray,
    terms: np.ndarray,
    index: np.ndarray,
    into: Sequence[np.ndarray] = (),
) -> np.ndarray:
    rows, width = _checked_rows(index, len(x), call.attrs["wrap"]), x.size // len(x)
    terms = in_order(terms, tuple(range(terms.ndim)))
    direct = bool(into) and into[0].flags.c_contiguous and not np.may_share_memory(into[0], terms)
    table = into[0] if direct else allocator.empty(x.shape, FLOAT32)
    if not np.may_share_memory(table, x):
        copy(table, x)
    # Narrow rows of different owners would share cache lines.
    tasks = max(1, min(pool.thread_count(), width // LINE_FLOATS, terms.size // _TASK_ELEMENTS))
    _add_kernel(tasks, table, terms, rows, len(rows), width, tasks)
    if into and not direct:
        copy(into[0], table)
    return table


def _adds_rows(call: Call) -> bool:
    x, terms, index, *others = call.operands
    unbroadcast = terms.shape == (*index.shape, *x.shape[1:])
    return call.attrs["accumulate"] and not call.attrs["dim"] and not others and unbroadcast


def bind_adding_rows(call: Call) -> Callable[..., np.ndarray] | None:
    """The kernel for an `index_put` that adds float32 rows, or else None."""
    table, index = call.operands[0], call.operands[-1]
    width = math.prod(table.shape[1:])
    fits = table.dtype is float32 and width > 1 and _adds_rows(call)
    return functools.partial(_add, call) if fits and suits(call, index.numel * width) else None
