"""Resampling, one dimension at a time, in whatever order the images lie."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow._backends.array.resampling import LARGEST_CACHED_AXIS, axis_matrix, passes
from rillflow._backends.cpu.axes import empty_in_order
from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.registry import FLOAT32, LARGE, always, bound, largest_tensor
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import Floats, Int, Ints, Kernel, Task
from rillflow._codegen.language import F32, Variable, constant, loop, smaller, target, vectors, when
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import float32
from rillflow._core.spec import Spec, stride_order
from rillflow._ops.nn.resampling import Axis, resample_p

_TASK_ELEMENTS = 16384
_LINES = 4


@Kernel
def _blend_kernel(
    task: Task,
    x: Floats, result: Floats, starts: Ints, taps: Ints, weights: Floats, averages: Int,
    rows: Int, sources: Int, targets: Int, width: Int, task_rows: Int,
) -> None:  # fmt: skip
    """From (outer, sources, width) to (outer, targets, width), by a matrix in compressed rows."""
    first = task.index * task_rows
    for row in loop(first, smaller(first + task_rows, rows)):
        image, own = x + row // targets * sources * width, row % targets
        start, stop = starts[own], starts[own + 1]
        for column, count in vectors(0, width):
            total = Variable(constant(0.0, F32 * target().lanes))
            for i in loop(start, stop):
                total.value += weights[i] * image.load(taps[i] * width + column, count)
            with when(averages != 0):
                total.value /= (stop - start).to(F32)
            result.store(row * width + column, total.value, count)


@Kernel
def _blend_lines_kernel(
    task: Task,
    x: Floats, result: Floats, starts: Ints, taps: Ints, weights: Floats, averages: Int,
    lines: Int, sources: Int, targets: Int, task_lines: Int,
) -> None:  # fmt: skip
    """The same for a width of 1. Several lines go together, and share the reading of the matrix."""
    first = task.index * task_lines
    last = smaller(first + task_lines, lines)
    for top in loop(first, last, _LINES):
        group = [smaller(top + i, last - 1) for i in range(_LINES)]
        for own in loop(0, targets):
            totals = [Variable(constant(0.0, F32)) for _ in group]
            for i in loop(starts[own], starts[own + 1]):
                weight, column = weights[i], x + taps[i]
                for line, total in zip(group, totals, strict=True):
                    total.value += weight * column[line * sources]
            with when(averages != 0):
                for total in totals:
                    total.value /= (starts[own + 1] - starts[own]).to(F32)
            for line, total in zip(group, totals, strict=True):
                result[line * targets + own] = total.value


@functools.lru_cache(maxsize=128)
def _compressed_rows(axis: Axis, transposed: bool) -> tuple[Any, ...]:
    """With whether to average. Dividing a sum, unlike weighting, keeps a mask's ones exact."""
    averages = axis.filter == "area" and not transposed
    matrix = axis_matrix(axis, np.float32)
    matrix = matrix.T.tocsr() if transposed else matrix
    positions = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64)
    weights = (matrix.sign() if averages else matrix).data.astype(FLOAT32)
    return *map(replay.constant, (*positions, weights)), averages


def _resample(out: Spec, x: np.ndarray, *, axes: tuple[Axis, ...], transposed: bool) -> np.ndarray:
    order = stride_order(x.strides)
    image = in_order(x, order)
    for dim, axis in passes(axes, transposed):
        shape = *image.shape[:dim], out.shape[dim], *image.shape[dim + 1 :]
        result = empty_in_order(shape, order, FLOAT32)
        width = math.prod(shape[inner] for inner in order[order.index(dim) + 1 :])
        arguments = image, result, *_compressed_rows(axis, transposed)
        sizes = image.shape[dim], shape[dim]
        if width == 1:
            lines, share = result.size // shape[dim], max(_LINES, _TASK_ELEMENTS // shape[dim])
            _blend_lines_kernel(-(-lines // share), *arguments, lines, *sizes, share)
        else:
            rows, share = result.size // width, max(1, _TASK_ELEMENTS // width)
            _blend_kernel(-(-rows // share), *arguments, rows, *sizes, width, share)
        image = result
    return image


def _bind(call: Call) -> Callable[..., np.ndarray] | None:
    """It declines a call that changes nothing, or whose matrices are too large to keep.

    A replay holds every pass's image until the end, which slows large ones.
    """
    sizes = [max(axis.source, axis.target) for _, axis in passes(**call.attrs)]
    if call.operands[0].dtype is not float32 or not sizes or max(sizes) > LARGEST_CACHED_AXIS:
        return None
    return bound(_resample, call, always(call), replay=largest_tensor(call) < LARGE)


resample_p.register("cpu", _bind)
