"""3×3 convolutions by Winograd's method, with a quarter of the multiplications.

Images are cut into patches of 4×4 outputs. Once patches and filters are transformed, each of the
36 points has a matrix product of (patches, channels) by (channels, filters).

Transformed operands are several times larger than plain ones, so only the smaller of the two is
transformed ahead. A task transforms its share of the other into its scratch area, just before use.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rillflow._backends.cpu.blocks import Block, multiply
from rillflow._backends.cpu.contraction import Epilogue, ending_of, finish_apart, sum_of_shares
from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.images import framed
from rillflow._backends.cpu.lookahead import LIST_FLOATS, Lookahead
from rillflow._backends.cpu.registry import FLOAT32
from rillflow._backends.cpu.tiles import LINE_FLOATS, Ending, finish, kinds_of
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
    loop,
    smaller,
    target,
    when,
    where,
)
from rillflow._jit.target import host
from rillflow._ops.sliding import Sliding

_DEPTH = 32  # The channels whose filters a task transforms at a time.
_FEWEST_PATCHES, _MOST_PATCHES, _BLOCK_FLOATS = 18, 66, 128 * 1024
_TASKS_PER_THREAD = 6
_SQUARE, _SUMMED_PATCHES = 64, 24  # A task's channels and filters in the weight's gradient.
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


class _Sums:
    """A block of patches times a panel of filters, in a task's scratch area."""

    def __init__(self, task: Task, most_patches: Value, width: int) -> None:
        self.lookahead, self.width = Lookahead(task.scratch), width
        self.spare = task.scratch + LIST_FLOATS  # Takes the outputs beyond an image's edge.
        self._planes = Planes(self.spare + width, _spaced(most_patches * width), width)
        self.end = self._planes.at(POINTS).data

    def add(self, inputs: Planes, panel: Planes, count: Value, depth: Value, to_old: Any) -> None:
        for point in loop(0, POINTS):
            c, a, b = (_matrix(planes, point) for planes in (self._planes, inputs, panel))
            columns = constant(self.width, I64)
            multiply(c, a, b, count, depth, columns, to_old, self.width, self.lookahead)

    def write(self, outputs: Patches, first: Value, count: Value, left: Value) -> Iterator[Value]:
        """Write each patch, and then give where each of its pixels begins."""
        for row in loop(0, count):
            pixels = list(itertools.chain(*outputs.pixels(first + row, OUTPUTS, left)))
            for column in loop(0, self.width, target().lanes):
                values = itertools.chain(*collected(self._planes.load(row, column), OUTPUTS))
                for pixel, value in zip(pixels, values, strict=True):
                    pixel.store(column, value)
            yield from outputs.offsets(first + row)


@functools.cache
def _kernel_for_many_patches(width: int, ending: Ending | None) -> Kernel:
    """The filters are transformed. A task takes some blocks of patches through all panels."""

    def body(
        task: Task, y: Floats, y_layout: Ints, patches: Int, channels: Int, filters: Int,
        block: Int, task_patches: Int, x: Floats, x_layout: Ints, zeros: Floats, panels: Floats,
        *others: Any,
    ) -> None:  # fmt: skip
        sums, pitch = _Sums(task, block, width), _spaced(channels)
        images, outputs = Patches(x, x_layout, zeros), Patches(y, y_layout, sums.spare)
        inputs = Planes(sums.end, _spaced(block * pitch), pitch)
        stop = smaller((task.index + 1) * task_patches, patches)
        for first, count in blocks(task.index * task_patches, stop, block):
            images.transform(INPUTS, inputs.store, first, count, 0, channels)
            with sums.lookahead.scope():
                later = first + count, smaller(stop - first - count, block)
                images.announce(sums.lookahead, INPUTS, *later, 0, channels)
                for left in loop(0, filters, width):
                    outputs.announce(sums.lookahead, OUTPUTS, first, count, left, width)
                    panel = Planes(panels, _spaced(channels * width), width)
                    sums.add(inputs, panel.at(left // width * POINTS), count, channels, False)
                    for pixel in sums.write(outputs, first, count, left):
                        finish(ending, others, y, pixel, left, left + width)

    return Kernel(body, more=kinds_of(ending))


@functools.cache
def _kernel_for_many_filters(width: int, flip: bool, ending: Ending | None) -> Kernel:
    """The patches are transformed. A task takes a block of them through one panel."""

    def body(
        task: Task, y: Floats, y_layout: Ints, patches: Int, channels: Int, filters: Int,
        block: Int, ahead: Floats, weight: Floats, filter_step: Int, channel_step: Int,
        *others: Any,
    ) -> None:  # fmt: skip
        first, left = task.index // (filters // width) * block, task.index * width % filters
        sums, count = _Sums(task, block, width), smaller(patches - first, block)
        panel, steps = Planes(sums.end, _spaced(_DEPTH * width), width), (filter_step, channel_step)
        # Adjacent taps run on through the channels, or through the filters of a flipped weight.
        runs, step, run = (_DEPTH, channel_step, width) if flip else (width, filter_step, _DEPTH)
        for channel, depth in blocks(0, channels, _DEPTH):
            plain = weight + left * filter_step + channel * channel_step
            _transform_filters(panel, plain, steps, depth, width, flip)
            with when(channel + depth < channels):
                for i in loop(0, runs):
                    sums.lookahead.add_runs(run * TAPS**2, plain + _DEPTH * channel_step + i * step)
            inputs = _patches_ahead(ahead, patches, channel).at(0, first)
            sums.add(inputs, panel, count, depth, channel > 0)
            sums.lookahead.flush()
        for pixel in sums.write(Patches(y, y_layout, sums.spare), first, count, left):
            finish(ending, others, y, pixel, left, left + width)

    return Kernel(body, more=kinds_of(ending))


@functools.cache
def _zeros(count: int) -> np.ndarray:
    return replay.constant(np.zeros(count, FLOAT32))


def _block(patches: int, most: int, copies: int) -> int:
    """How many patches go together: whole tiles, and few enough that threads have equal work."""
    threads, height = pool.thread_count(), host().tile[0]
    sizes = range(min(most // height, -(-patches // height)) * height, 0, -height)
    return min(sizes, key=lambda n: -(-copies * -(-patches // n) // threads) * (n + height))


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
    x = framed(x, (0, 0), x.shape[2:])
    images = x, patch_layout(x, before, output), _zeros(channels)
    common = result, patch_layout(result, (0, 0), output), patches, channels, filters
    ending = ending_of(epilogue, result, [3]) if epilogue else None
    others = epilogue.others if epilogue and ending else ()
    fits = POINTS * _FEWEST_PATCHES * (channels + 2 * _SQUARE) <= pool.SCRATCH_FLOATS
    if fits and filters <= patches:
        most = _BLOCK_FLOATS // (POINTS * (channels + width))
        block = _block(patches, min(max(most, _FEWEST_PATCHES), _MOST_PATCHES), 1)
        share = block * max(1, patches // (block * _TASKS_PER_THREAD * pool.thread_count()))
        kernel, panels = _kernel_for_many_patches(width, ending), _filters_ahead(weight, flip)
        kernel(-(-patches // share), *common, block, share, *images, panels, *others)
    else:
        ahead = replay.empty((-(-channels // _DEPTH), POINTS, _spaced(patches * _DEPTH)), FLOAT32)
        share = max(1, 1024 // channels)
        _transform_patches(-(-patches // share), ahead, *images, patches, channels, share)
        block = _block(patches, _MOST_PATCHES, filters // width)
        tasks, plain = -(-patches // block) * (filters // width), _with_adjacent_taps(weight)
        _kernel_for_many_filters(width, flip, ending)(tasks, *common, block, ahead, *plain, *others)
    if not ending:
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
        lookahead = Lookahead(task.scratch)
        inputs = Planes(task.scratch + LIST_FLOATS, _spaced(_SUMMED_PATCHES * _SQUARE), _SQUARE)
        outputs = inputs.at(POINTS)
        sums = Planes(outputs.at(POINTS).data, _spaced(_SQUARE**2), _SQUARE)
        images, grads = Patches(x, x_layout, zeros), Patches(features, features_layout, zeros)
        square = grad + ((share * filters + top) * channels + left) * TAPS**2
        for first, count in blocks(start, stop, _SUMMED_PATCHES):
            images.transform(INPUTS, inputs.store, first, count, left, columns)
            grads.transform(OUTPUTS, outputs.store, first, count, top, rows)
            later = first + count, smaller(stop - first - count, _SUMMED_PATCHES)
            grads.announce(lookahead, OUTPUTS, *later, top, rows)
            images.announce(lookahead, INPUTS, *later, left, columns)
            for row in loop(0, where(first + count == stop, rows, 0)):
                lookahead.add_runs(columns * TAPS**2, square + row * channels * TAPS**2)
            for point in loop(0, POINTS):
                c, a, b = (_matrix(planes, point) for planes in (sums, outputs, inputs))
                multiply(c, a.T, b, rows, count, columns, first > start, width, lookahead)
            lookahead.flush()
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
