"""3×3 convolutions by Winograd's method, with a quarter of the multiplications.

Images are cut into patches of 4×4 outputs. Once patches and filters are transformed, each of the
36 points has a matrix product of (patches, channels) by (channels, filters).

Transformed operands are several times larger than plain ones, so only the smaller of the two is
transformed ahead. A task transforms its share of the other into its scratch area, just before use.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow._backends.cpu.blocks import Block, multiply
from rillflow._backends.cpu.contraction import Epilogue, ending_of, finish_apart, sum_of_shares
from rillflow._backends.cpu.images import framed
from rillflow._backends.cpu.reduction import in_order
from rillflow._backends.cpu.registry import FLOAT32
from rillflow._backends.cpu.tiles import LINE_FLOATS, Ending, finish
from rillflow._backends.cpu.winograd_transforms import (
    INPUTS,
    OUTPUTS,
    POINTS,
    TAPS,
    Patches,
    Planes,
    collected,
    evaluated,
    load_taps,
    patch_layout,
    store_taps,
)
from rillflow._core.modes import settings
from rillflow._core.spec import Shape
from rillflow._jit import pool, replay
from rillflow._jit.kernel import Floats, Int, Ints, Kernel, Task
from rillflow._jit.language import I64, Pointer, Value, blocks, constant, loop, smaller, target
from rillflow._jit.target import host
from rillflow._ops.sliding import Sliding

K = lambda n, d: int(os.environ.get(n, d))
_DEPTH = K("WD", 32)  # The channels whose filters a task transforms at a time.
_FEWEST_PATCHES, _MOST_PATCHES = K("WF", 18), K("WM", 66)
_BUDGET = K("WB", 128) * 1024
_SQUARE, _SUMMED_PATCHES = (
    64,
    K("WS", 32),
)  # A task's channels and filters in the weight's gradient.
_FEWEST_SUMS, _SHORTEST_SHARE = 8, 96

# What transforms cost, in multiply-adds of one patch, channel and filter at one point.
_PATCH_COST, _FILTER_COST = 300, 160


def _patches(batch: int, output: Sequence[int]) -> int:
    return batch * math.prod(-(-n // OUTPUTS) for n in output)


def gains(batch: int, output: Shape, weight: Shape, sliding: Sliding, groups: int) -> bool:
    """Whether this method can do a convolution or its gradients, and is quicker."""
    filters, channels = weight[:2]
    geometry = sliding.kernel, sliding.stride, sliding.dilation, groups
    if geometry != ((TAPS, TAPS), (1, 1), (1, 1), 1) or (filters | channels) % LINE_FLOATS:
        return False
    each = POINTS + _PATCH_COST / filters + _PATCH_COST / channels
    cost = each * _patches(batch, output) + _FILTER_COST
    return settings.winograd and cost < 0.75 * TAPS**2 * batch * math.prod(output)


def _spaced(floats: Any) -> Any:
    """An odd number of cache lines, so that planes do not compete for the same few sets."""
    return floats | LINE_FLOATS


def _panel_width(filters: int) -> int:
    widths = range(host().tile[1], 0, -host().lanes)
    return next(width for width in widths if not filters % width)


def _matrix(planes: Planes, point: Value) -> Block:
    return Block(planes.at(point).data, planes.row_step)


def _transform_filters(
    to: Planes, weight: Pointer, steps: tuple[Value, Value], depth: Value, width: int, flip: bool
) -> None:
    """`depth` channels of `width` filters, each channel into a row."""
    filter_step, channel_step = steps
    for row in loop(0, depth):
        for column in loop(0, width, target().lanes):
            taps = load_taps(weight + column * filter_step + row * channel_step, filter_step)
            to.store(row, column, evaluated([line[::-1] for line in taps[::-1]] if flip else taps))


@functools.cache
def _filters_kernel(width: int, flip: bool) -> Kernel:
    def body(
        task: Task, to: Floats, weight: Floats, filter_step: Int, channel_step: Int, channels: Int
    ) -> None:
        pieces, step = channels // LINE_FLOATS, _spaced(channels * width)
        panel, channel = task.index // pieces, task.index % pieces * LINE_FLOATS
        planes = Planes(to, step, width).at(panel * POINTS, channel)
        first = weight + panel * width * filter_step + channel * channel_step
        steps = filter_step, channel_step
        _transform_filters(planes, first, steps, constant(LINE_FLOATS, I64), width, flip)

    return Kernel(body)


def _with_adjacent_taps(weight: np.ndarray) -> tuple[np.ndarray, int, int]:
    """A weight, and its steps between filters and between channels."""
    if weight.strides[2:] != (TAPS * weight.itemsize, weight.itemsize):
        weight = in_order(weight, (0, 1, 2, 3))
    return weight, weight.strides[0] // weight.itemsize, weight.strides[1] // weight.itemsize


def transformed_shape(weight: Shape) -> Shape:
    width = _panel_width(weight[0])
    return weight[0] // width, POINTS, _spaced(weight[1] * width)


def transformed_filters(weight: np.ndarray, flip: bool = False) -> np.ndarray:
    """As (panels, points, channels × a panel's width of filters)."""
    filters, channels = weight.shape[:2]
    result = replay.empty(transformed_shape(weight.shape), FLOAT32)
    kernel, tasks = _filters_kernel(_panel_width(filters), flip), channels // LINE_FLOATS
    kernel(len(result) * tasks, result, *_with_adjacent_taps(weight), channels)
    return result


def keeps_filters(batch: int, output: Shape, weight: Shape) -> bool:
    """Whether it is the filters that are transformed ahead, and not the patches."""
    fits = POINTS * _FEWEST_PATCHES * (weight[1] + 2 * _SQUARE) <= pool.SCRATCH_FLOATS
    return fits and weight[0] * K("WK", 10) <= _patches(batch, output) * 10


@Kernel
def _transform_patches(
    task: Task, to: Floats, x: Floats, layout: Ints, zeros: Floats,
    patches: Int, channels: Int, task_patches: Int,
) -> None:  # fmt: skip
    first, pitch = task.index * task_patches, _spaced(channels)
    planes = Planes(to, _spaced(patches * pitch), pitch).at(0, first)
    count = smaller(patches - first, task_patches)
    Patches(x, layout, zeros).transform(INPUTS, planes, first, count, 0, channels)


@functools.cache
def _kernel(width: int, has_filters: bool, flip: bool, ending: Ending | None) -> Kernel:
    """A task takes a block of patches, and some panels of `width` filters in turn.

    `x` and `weight` are plain or transformed: the weight if it `has_filters`, or else `x`.
    """

    def body(
        task: Task,
        x: Floats, x_layout: Ints, zeros: Floats, y: Floats, y_layout: Ints,
        weight: Floats, filter_step: Int, channel_step: Int,
        patches: Int, channels: Int, filters: Int, task_patches: Int, task_filters: Int,
        *others: Any,
    ) -> None:  # fmt: skip
        pieces, pitch = (filters + task_filters - 1) // task_filters, _spaced(channels)
        first, start = task.index // pieces * task_patches, task.index % pieces * task_filters
        count = smaller(patches - first, task_patches)
        outputs = Patches(y, y_layout, outside=task.scratch)
        sums = Planes(task.scratch + width, _spaced(task_patches * width), width)
        room = sums.at(POINTS).data
        if has_filters:
            inputs = Planes(room, _spaced(task_patches * pitch), pitch)
            Patches(x, x_layout, zeros).transform(INPUTS, inputs, first, count, 0, channels)
        else:
            inputs = Planes(x, _spaced(patches * pitch), pitch).at(0, first)
        for left in loop(start, smaller(start + task_filters, filters), width):
            for channel, depth in blocks(0, channels, channels if has_filters else _DEPTH):
                if has_filters:
                    panel = Planes(weight, _spaced(channels * width), width)
                    panel = panel.at(left // width * POINTS)
                else:
                    panel = Planes(room, _spaced(_DEPTH * width), width)
                    plain = weight + left * filter_step + channel * channel_step
                    _transform_filters(
                        panel, plain, (filter_step, channel_step), depth, width, flip
                    )
                for point in loop(0, POINTS):
                    matrices = (_matrix(m, point) for m in (sums, inputs.at(0, 0, channel), panel))
                    multiply(
                        *matrices, count, depth, constant(width, I64), channel > 0, width, True
                    )
            for row in loop(0, count):
                pixels = outputs.pixels(first + row, OUTPUTS, left)
                for column in loop(0, width, target().lanes):
                    patch = collected(sums.load(row, column), OUTPUTS)
                    for line, values in zip(pixels, patch, strict=True):
                        for pixel, value in zip(line, values, strict=True):
                            pixel.store(column, value)
                if ending is not None:
                    for offset in outputs.offsets(first + row):
                        finish(ending, others, y, offset, left, left + width)

    own = ["Floats", "Ints", "Floats", "Floats", "Ints", "Floats", *["Int"] * 7]
    return Kernel(body, own + [reach.kind for reach in (ending[1] if ending else ())])


@functools.cache
def _zeros(count: int) -> np.ndarray:
    return replay.constant(np.zeros(count, FLOAT32))


def _block(patches: int, most: int, others: int) -> int:
    """The patches of a task: whole tiles, and few enough that all threads have equal work."""
    threads, height = pool.thread_count(), host().tile[0]
    sizes = range(min(most, -(-patches // height) * height), 0, -height)
    return min(sizes, key=lambda n: -(-others * -(-patches // n) // threads) * (n + height))


def convolve(
    x: np.ndarray,
    weight: np.ndarray,
    result: np.ndarray,
    before: Sequence[int],
    epilogue: Epilogue | None = None,
    flip: bool = False,
) -> None:
    """`result` is (batch, *size, filters). The weight is plain, or from `transformed_filters`."""
    (batch, *output, filters), channels = result.shape, x.shape[1]
    patches, width = _patches(batch, output), _panel_width(filters)
    x, zeros = framed(x, (0, 0), x.shape[2:]), _zeros(channels)
    layout = patch_layout(x, before, output)
    if weight.ndim == 4 and keeps_filters(batch, tuple(output), weight.shape):
        weight = transformed_filters(weight, flip)
    if has_filters := weight.ndim == 3:
        most = _BUDGET // (POINTS * (channels + width)) // host().tile[0] * host().tile[0]
        block = _block(patches, min(max(most, _FEWEST_PATCHES), _MOST_PATCHES), 1)
        source, task_filters = (weight, 0, 0), filters
    else:
        ahead = replay.empty((POINTS, _spaced(patches * _spaced(channels))), FLOAT32)
        share = max(1, 1024 // channels)
        _transform_patches(-(-patches // share), ahead, x, layout, zeros, patches, channels, share)
        x, source, task_filters = ahead, _with_adjacent_taps(weight), width
        block = _block(patches, _MOST_PATCHES, filters // width)
    ending = epilogue and ending_of(epilogue, result, [3])
    _kernel(width, has_filters, flip and not has_filters, ending)(
        -(-patches // block) * (filters // task_filters),
        x, layout, zeros, result, patch_layout(result, (0, 0), output), *source,
        patches, channels, filters, block, task_filters,
        *(epilogue.others if epilogue and ending else ()),
    )  # fmt: skip
    if epilogue and not ending:
        finish_apart(epilogue)


@functools.cache
def _weight_grad_kernel(width: int) -> Kernel:
    """A task sums a share of the patches, for a square of filters and channels."""

    def body(
        task: Task, grad: Floats,
        x: Floats, x_layout: Ints, features: Floats, features_layout: Ints, zeros: Floats,
        patches: Int, channels: Int, filters: Int, task_patches: Int,
    ) -> None:  # fmt: skip
        across, down = ((n + _SQUARE - 1) // _SQUARE for n in (channels, filters))
        left, top = task.index % across * _SQUARE, task.index // across % down * _SQUARE
        columns, rows = smaller(channels - left, _SQUARE), smaller(filters - top, _SQUARE)
        share = task.index // (across * down)
        start = share * task_patches
        inputs = Planes(task.scratch, _spaced(_SUMMED_PATCHES * _SQUARE), _SQUARE)
        outputs = inputs.at(POINTS)
        sums = Planes(outputs.at(POINTS).data, _spaced(_SQUARE**2), _SQUARE)
        for first, count in blocks(start, smaller(start + task_patches, patches), _SUMMED_PATCHES):
            Patches(x, x_layout, zeros).transform(INPUTS, inputs, first, count, left, columns)
            Patches(features, features_layout, zeros).transform(
                OUTPUTS, outputs, first, count, top, rows
            )
            for point in loop(0, POINTS):
                c, a, b = (_matrix(planes, point) for planes in (sums, outputs, inputs))
                multiply(c, a.T, b, rows, count, columns, first > start, width, True)
        for row in loop(0, rows):
            taps = grad + ((share * filters + top + row) * channels + left) * TAPS**2
            for column in loop(0, columns, target().lanes):
                store_taps(taps + column * TAPS**2, collected(sums.load(row, column), TAPS))

    return Kernel(body)


def weight_grad(features: np.ndarray, x: np.ndarray, before: Shape) -> np.ndarray:
    """The shares depend on sizes alone, so the result does not depend on the number of threads."""
    (batch, filters, *output), channels = features.shape, x.shape[1]
    patches, squares = _patches(batch, output), -(-filters // _SQUARE) * -(-channels // _SQUARE)
    most = min(-(-_FEWEST_SUMS // squares), max(1, patches // _SHORTEST_SHARE))
    task_patches = -(-patches // (1 << most.bit_length() - 1))
    shares = replay.empty((-(-patches // task_patches), filters, channels, TAPS, TAPS), FLOAT32)
    x, features = (framed(images, (0, 0), images.shape[2:]) for images in (x, features))
    _weight_grad_kernel(_panel_width(min(channels, _SQUARE)))(
        len(shares) * squares, shares,
        x, patch_layout(x, before, output), features, patch_layout(features, (0, 0), output),
        _zeros(_SQUARE), patches, channels, filters, task_patches,
    )  # fmt: skip
    return sum_of_shares(shares)
