"""The positions of a mask's true elements: each task counts its own, and then lists them."""

from __future__ import annotations

import functools

import numpy as np

from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.reduction import SUM
from rillflow._backends.cpu.registry import tuned_for_real
from rillflow._backends.cpu.runtime import allocator
from rillflow._backends.cpu.runtime.kernel import Bools, Int, Ints, Kernel, Task
from rillflow._codegen.language import I32, I64, Variable, constant, loop, smaller, vectors, when
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import bool_
from rillflow._core.spec import Spec
from rillflow._ops.index.indexing import nonzero_p

_TASK_ELEMENTS = 16384
_INT64 = np.dtype(np.int64)


@Kernel
def _count(task: Task, counts: Ints, mask: Bools, size: Int) -> None:
    first, lanes = task.index * _TASK_ELEMENTS, Variable(SUM.start(I32))
    for i, count in vectors(first, smaller(first + _TASK_ELEMENTS, size)):
        lanes.value += (mask.load(i, count) != 0).to(I32)
    counts[task.index] = SUM.of_lanes(lanes.value).to(I64)


@functools.cache
def _listing_kernel(rank: int) -> Kernel:
    """`result` is (rank, total), and `starts` has each task's first column there."""

    def body(
        task: Task, result: Ints, mask: Bools, starts: Ints, shape: Ints, size: Int, total: Int
    ) -> None:
        first, start, stop = task.index * _TASK_ELEMENTS, starts[task.index], starts[task.index + 1]
        found, count = task.scratch.cast(I64), Variable(constant(0, I64))
        with when(stop > start):
            for i in loop(first, smaller(first + _TASK_ELEMENTS, size)):
                found[count.value] = i  # With no branch: only a true element is kept.
                count.value += (mask[i] != 0).to(I64)
        for i in loop(0, smaller(count.value, stop - start)):
            position = found[i]
            for dim in range(rank - 1, 0, -1):
                result[dim * total + start + i] = position % (length := shape[dim])
                position //= length
            result[start + i] = position

    return Kernel(body)


def _work(call: Call) -> float:
    (mask,) = call.operands
    return mask.numel * (mask.dtype is bool_)


@tuned_for_real(nonzero_p, _work)
def _nonzero(out: Spec, x: np.ndarray, *, count: int) -> np.ndarray:
    mask, tasks = in_order(x, tuple(range(x.ndim))), -(-x.size // _TASK_ELEMENTS)
    counts = np.zeros(tasks + 1, _INT64)
    _count(tasks, counts[1:], mask, x.size)
    starts = counts.cumsum()
    total = int(starts[-1])
    result = allocator.empty((x.ndim, total), _INT64)
    _listing_kernel(x.ndim)(tasks, result, mask, starts, np.array(x.shape, _INT64), x.size, total)
    return result.T
