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
from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.images import framed
from rillflow._backends.cpu.registry import FLOAT32
from rillflow._backends.cpu.tiles import LINE_FLOATS, Ending, finish
from rillflow._backends.cpu.winograd_transforms import (
    INPUTS,
    OUTPUTS,
    POINTS,
    TAPS,
    Patch,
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
from rillflow._jit.language import (
    I64,
    Pointer,
    Value,
    blocks,
    constant,
    either,
    loop,
    smaller,
    target,
)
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
_WORTHWHILE = 0.75  # Of the direct product, which keeps the processor busier.


def _patches(batch: int, output: Sequence[int]) -> int:
    return batch * math.prod(-(-n // OUTPUTS) for n in output)


def gains(batch: int, output: Sequence[int], weight: Shape, sliding: Sliding, groups: int) -> bool:
    """Whether this method can do a convolution or its gradients, and is quicker."""
    filters, channels = weight[:2]
    geometry = sliding.kernel, sliding.stride, sliding.dilation, groups
    if geometry != ((TAPS, TAPS), (1, 1), (1, 1), 1) or (filters | channels) % LINE_FLOATS:
        return False
    each = POINTS + _PATCH_COST / filters + _PATCH_COST / channels
    cost = each * _patches(batch, output) + _FILTER_COST
    return settings.winograd and cost < _WORTHWHILE * TAPS**2 * batch * math.prod(output)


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


def _filters_ahead(weight: np.ndarray, flip: bool) -> np.ndarray:
    """As (panels, points, channels × a panel's width of filters)."""
    (filters, channels), width = weight.shape[:2], _panel_width(len(weight))
    result = replay.empty((filters // width, POINTS, _spaced(channels * width)), FLOAT32)
    tasks = len(result) * channels // LINE_FLOATS
    _filters_kernel(width, flip)(tasks, result, *_with_adjacent_taps(weight), channels)
    return result


def _patches_ahead(data: Pointer, patches: Value, channel: Value) -> Planes:
    """Patches that are transformed ahead lie in blocks of `_DEPTH` channels: the one of these."""
    return Planes(data, _spaced(patches * _DEPTH), _DEPTH).at(channel // _DEPTH * POINTS)


@Kernel
def _transform_patches(
    task: Task, to: Floats, x: Floats, layout: Ints, zeros: Floats,
    patches: Int, channels: Int, task_patches: Int,
) -> None:  # fmt: skip
    def store(row: Value, column: Value, patch: Patch) -> None:
        _patches_ahead(to, patches, column).store(first + row, column % _DEPTH, patch)

    first = task.index * task_patches
    count = smaller(patches - first, task_patches)
    Patches(x, layout, zeros).transform(INPUTS, store, first, count, 0, channels)


def _prefetch(start: Pointer, floats: Value | int) -> None:
    for offset in loop(0, floats, LINE_FLOATS):
        start.prefetch(offset, level=2)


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
        images = Patches(x, x_layout, zeros)
        if has_filters:
            inputs = Planes(room, _spaced(task_patches * pitch), pitch)
            images.transform(INPUTS, inputs.store, first, count, 0, channels)
        for left in loop(start, smaller(start + task_filters, filters), width):
            for channel, depth in blocks(0, channels, channels if has_filters else _DEPTH):
                if has_filters:
                    panel = Planes(weight, _spaced(channels * width), width)
                    panel = panel.at(left // width * POINTS)
                else:
                    inputs = _patches_ahead(x, patches, channel).at(0, first)
                    panel = Planes(room, _spaced(_DEPTH * width), width)
                    plain = weight + left * filter_step + channel * channel_step
                    _transform_filters(panel, plain, (filter_step, channel_step), depth, width, flip)
                for point in loop(0, POINTS):
                    if not has_filters and K("P1",1):
                        _prefetch(inputs.at(point + 1).data, count * _DEPTH)
                        lines, step, run = (_DEPTH, channel_step, width) if flip else (width, filter_step, _DEPTH)
                        for line in loop(point, lines, POINTS):
                            _prefetch(plain + _DEPTH * channel_step + line * step, run * TAPS**2)
                    if has_filters and K("P2",1):
                        for row in loop(point, count, POINTS):
                            outputs.prefetch(first + row, OUTPUTS, left, constant(width, I64))
                    matrices = (_matrix(m, point) for m in (sums, inputs, panel))
                    multiply(*matrices, count, depth, constant(width, I64), channel > 0, width, True)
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
    """`result` is (batch, *size, filters). `flip` turns each filter half round."""
    (batch, *output, filters), channels = result.shape, x.shape[1]
    patches, width = _patches(batch, output), _panel_width(filters)
    x, zeros = framed(x, (0, 0), x.shape[2:]), _zeros(channels)
    layout = patch_layout(x, before, output)
    fits = POINTS * _FEWEST_PATCHES * (channels + 2 * _SQUARE) <= pool.SCRATCH_FLOATS
    if has_filters := fits and filters * K("WK", 10) <= patches * 10:
        most = _BUDGET // (POINTS * (channels + width)) // host().tile[0] * host().tile[0]
        block = _block(patches, min(max(most, _FEWEST_PATCHES), _MOST_PATCHES), 1)
        source, task_filters = (_filters_ahead(weight, flip), 0, 0), filters
    else:
        ahead = replay.empty((-(-channels // _DEPTH), POINTS, _spaced(patches * _DEPTH)), FLOAT32)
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
        start, stop = share * task_patches, smaller((share + 1) * task_patches, patches)
        inputs = Planes(task.scratch, _spaced(_SUMMED_PATCHES * _SQUARE), _SQUARE)
        outputs = inputs.at(POINTS)
        sums = Planes(outputs.at(POINTS).data, _spaced(_SQUARE**2), _SQUARE)
        images, grads = Patches(x, x_layout, zeros), Patches(features, features_layout, zeros)
        square = grad + ((share * filters + top) * channels + left) * TAPS**2
        for first, count in blocks(start, stop, _SUMMED_PATCHES):
            images.transform(INPUTS, inputs.store, first, count, left, columns)
            grads.transform(
                OUTPUTS, outputs.store, first, count, top, rows
            )
            for point in loop(0, POINTS):
                c, a, b = (_matrix(planes, point) for planes in (sums, outputs, inputs))
                multiply(c, a.T, b, rows, count, columns, first > start, width, True)
                for more in either(first + count < stop):
                    if more and K("P3",1):
                        for patch in loop(point, _SUMMED_PATCHES, POINTS):
                            images.prefetch(first + count + patch, INPUTS, left, columns)
                            grads.prefetch(first + count + patch, OUTPUTS, top, rows)
                    if not more and K("P4",1):
                        for row in loop(point, rows, POINTS):
                            _prefetch(square + row * channels * TAPS**2, columns * TAPS**2)
        for row in loop(0, rows):
            taps = square + row * channels * TAPS**2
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
