"""Copies between arrays whose adjacent dimensions differ.

The destination's adjacent dimension gives a plane's columns and the source's its rows. A task
takes a block that fits in L1, from one plane or several small ones, and turns it over in squares
of one vector's width. A last square steps back to end at the edge, so nothing is masked.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from rillflow._backends.cpu.axes import tables
from rillflow._backends.cpu.runtime.kernel import Kernel, Task
from rillflow._backends.elements import BYTES, Elements
from rillflow._backends.loop_order import merged
from rillflow._codegen.language import Pointer, Value, loop, smaller, target, transpose
from rillflow._codegen.target import host
from rillflow._core.spec import Shape, stride_order

_BLOCK = 64


def _turn_block(
    task: Task,
    destination: Pointer, source: Pointer, destination_planes: Pointer, source_planes: Pointer,
    planes: Value, task_planes: Value, rows: Value, columns: Value,
    row_stride: Value, column_stride: Value,
) -> None:  # fmt: skip
    lanes = target().lanes
    down, across = ((n + _BLOCK - 1) // _BLOCK for n in (rows, columns))
    left, top = task.index % across * _BLOCK, task.index // across % down * _BLOCK
    first = task.index // (across * down) * task_planes
    for plane in loop(first, smaller(first + task_planes, planes)):
        for y in loop(top, smaller(top + _BLOCK, rows), lanes):
            for x in loop(left, smaller(left + _BLOCK, columns), lanes):
                row, column = smaller(y, rows - lanes), smaller(x, columns - lanes)
                read = source + source_planes[plane] + column * column_stride + row
                written = destination + destination_planes[plane] + row * row_stride + column
                square = transpose([read.load(column_stride * i) for i in range(lanes)])
                for i, vector in enumerate(square):
                    written.store(row_stride * i, vector)


@functools.cache
def _kernel(dtype: np.dtype) -> Kernel:
    def body(task: Task, destination: Pointer, source: Pointer, *geometry: Any) -> None:
        written, read = (Elements.at(x, dtype).memory for x in (destination, source))
        _turn_block(task, written, read, *geometry)

    return Kernel(body, [BYTES, BYTES, "Ints", "Ints", *["Int"] * 6])


@functools.lru_cache(maxsize=512)
def _plan(shape: Shape, written: Shape, read: Shape, size: int) -> tuple[Any, ...] | None:
    axes = merged((shape[d], written[d] // size, read[d] // size) for d in stride_order(written))
    along_source = [axis for axis in axes[:-1] if axis[2] == 1]
    if not along_source or axes[-1][1] != 1 or axes[-1][2] in (0, 1):
        return None
    (rows, row_stride, _), (columns, _, column_stride) = along_source[-1], axes.pop()
    if min(rows, columns) < host().lanes:
        return None
    axes.remove(along_source[-1])
    planes, task_planes = math.prod(n for n, _, _ in axes), max(1, _BLOCK**2 // (rows * columns))
    tasks = -(-planes // task_planes) * -(-rows // _BLOCK) * -(-columns // _BLOCK)
    runs = [tuple((axis[0], axis[i]) for axis in axes) for i in (1, 2)]
    return tasks, runs, (planes, task_planes, rows, columns, row_stride, column_stride)


def is_transposed(shape: Shape, written: Shape, read: Shape) -> bool:
    """Whether this kernel is the one for a copy between these strides, which count elements."""
    return _plan(shape, written, read, 1) is not None


def copy_if_transposed(destination: np.ndarray, source: np.ndarray) -> bool:
    """Copy between arrays of one dtype, if this kernel is the one for it."""
    if source.shape != destination.shape:
        return False
    if (plan := _plan(source.shape, destination.strides, source.strides, source.itemsize)) is None:
        return False
    tasks, runs, sizes = plan
    _kernel(source.dtype)(tasks, destination, source, *[tables[run] for run in runs], *sizes)
    return True
