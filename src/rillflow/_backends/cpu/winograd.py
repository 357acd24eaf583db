"""3×3 convolutions by Winograd's method, with a quarter of the multiplications.

Images are cut into patches of 4×4 outputs. Once patches and filters are transformed, each of the
36 points has a matrix product of (patches, channels) by (channels, filters).

Transformed operands are several times larger than plain ones, so only the smaller of the two is
transformed ahead. A task transforms its share of the other into its scratch area, just before use.

The transforms also mark the patches and the panels of filters that the method would harm. Those
are computed directly.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rillflow._backends.cpu import winograd_fallback as fallback
from rillflow._backends.cpu.blocks import Block, multiply
from rillflow._backends.cpu.contraction import Epilogue, ending_of, finish_apart, sum_of_shares
from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.images import framed
from rillflow._backends.cpu.lookahead import LIST_FLOATS, Lookahead
from rillflow._backends.cpu.registry import FLOAT32
from rillflow._backends.cpu.runtime import pool, replay
from rillflow._backends.cpu.runtime.kernel import Bools, Floats, Int, Ints, Kernel, Task
from rillflow._backends.cpu.tiles import LINE_FLOATS, Ending, finish, kinds_of
from rillflow._backends.cpu.winograd_hazards import FilterHazard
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
from rillflow._codegen.language import (
    BOOL,
    F32,
    I8,
    I64,
    Pointer,
    Value,
    Variable,
    blocks,
    constant,
    loop,
    smaller,
    stack,
    target,
    when,
    where,
)
from rillflow._codegen.target import host
from rillflow._core.modes import settings
from rillflow._core.spec import Shape
from rillflow._ops.nn.sliding import Sliding

_MARK = np.dtype(np.bool_)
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
    if max(*sliding.before, *sliding.after) >= TAPS:  # Some windows hold only padding.
        return False
    each = POINTS + _PATCH_COST / filters + _PATCH_COST / channels
    cost = each * _patches(batch, output) + _FILTER_COST
    is_allowed = settings.winograd and not settings.deterministic
    return is_allowed and cost < _WORTHWHILE * TAPS**2 * batch * math.prod(output)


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
) -> Value:
    """`depth` channels of `width` filters, each channel into a row. True if they are a hazard."""
    (filter_step, channel_step), hazard = steps, FilterHazard(width)
    for row in loop(0, depth):
        for column in loop(0, width, target().lanes):
            taps = load_taps(weight + column * filter_step + row * channel_step, filter_step, flip)
            hazard.see(column, list(itertools.chain(*taps)))
            to.store(row, column, evaluated(taps))
    return hazard.is_present()


@functools.cache
def _filters_kernel(width: int, flip: bool) -> Kernel:
    def body(
        task: Task, to: Floats, marks: Bools,
        weight: Floats, filter_step: Int, channel_step: Int, channels: Int,
    ) -> None:  # fmt: skip
        pieces, step = channels // LINE_FLOATS, _spaced(channels * width)
        panel, channel = task.index // pieces, task.index % pieces * LINE_FLOATS
        planes = Planes(to, step, width).at(panel * POINTS, channel)
        first = weight + panel * width * filter_step + channel * channel_step
        steps, depth = (filter_step, channel_step), constant(LINE_FLOATS, I64)
        marks[task.index] = _transform_filters(planes, first, steps, depth, width, flip).to(I8)

    return Kernel(body)


def _with_adjacent_taps(weight: np.ndarray) -> tuple[np.ndarray, int, int]:
    """A weight, and its steps between filters and between channels."""
    if weight.strides[2:] != (TAPS * weight.itemsize, weight.itemsize):
        weight = in_order(weight, (0, 1, 2, 3))
    return weight, weight.strides[0] // weight.itemsize, weight.strides[1] // weight.itemsize


def _filters_ahead(plain: tuple[np.ndarray, int, int], flip: bool) -> tuple[np.ndarray, np.ndarray]:
    """As (panels, points, channels × a panel's width of filters), and some marks for each panel."""
    (filters, channels), width = plain[0].shape[:2], _panel_width(len(plain[0]))
    result = replay.empty((filters // width, POINTS, _spaced(channels * width)), FLOAT32)
    marks = replay.empty((len(result), channels // LINE_FLOATS), _MARK)
    _filters_kernel(width, flip)(marks.size, result, marks, *plain, channels)
    return result, marks


def _patches_ahead(data: Pointer, patches: Value, channel: Value) -> Planes:
    """Patches that are transformed ahead lie in blocks of `_DEPTH` channels: the one of these."""
    return Planes(data, _spaced(patches * _DEPTH), _DEPTH).at(channel // _DEPTH * POINTS)


@Kernel
def _transform_patches(
    task: Task, to: Floats, marks: Bools, x: Floats, layout: Ints, zeros: Floats,
    patches: Int, channels: Int, task_patches: Int,
) -> None:  # fmt: skip
    def store(row: Value, column: Value, patch: Patch) -> None:
        _patches_ahead(to, patches, column).store(first + row, column % _DEPTH, patch)

    first = task.index * task_patches
    count = smaller(patches - first, task_patches)
    images = Patches(x, layout, zeros)
    for row, is_hazard in images.transform(INPUTS, store, first, count, 0, channels):
        marks[first + row] = is_hazard.to(I8)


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
        marked_patches: Bools, marked_panels: Bools, block: Int, task_patches: Int,
        x: Floats, x_layout: Ints, zeros: Floats, panels: Floats, *others: Any,
    ) -> None:  # fmt: skip
        sums, pitch = _Sums(task, block, width), _spaced(channels)
        images, outputs = Patches(x, x_layout, zeros), Patches(y, y_layout, sums.spare)
        inputs = Planes(sums.end, _spaced(block * pitch), pitch)
        stop = smaller((task.index + 1) * task_patches, patches)
        for first, count in blocks(task.index * task_patches, stop, block):
            for row, is_hazard in images.transform(INPUTS, inputs.store, first, count, 0, channels):
                marked_patches[first + row] = is_hazard.to(I8)
            with sums.lookahead.scope():
                later = first + count, smaller(stop - first - count, block)
                images.prefetch(sums.lookahead, INPUTS, *later, 0, channels)
                for left in loop(0, filters, width):
                    number, pieces = left // width, channels // LINE_FLOATS
                    with when(~fallback.any_set(marked_panels + number * pieces, pieces)):
                        outputs.prefetch(sums.lookahead, OUTPUTS, first, count, left, width)
                        panel = Planes(panels, _spaced(channels * width), width)
                        sums.add(inputs, panel.at(number * POINTS), count, channels, False)
                        for pixel in sums.write(outputs, first, count, left):
                            finish(ending, others, y, pixel, left, left + width)

    return Kernel(body, more=kinds_of(ending))


@functools.cache
def _kernel_for_many_filters(width: int, flip: bool, ending: Ending | None) -> Kernel:
    """The patches are transformed. A task takes a block of them through one panel."""

    def body(
        task: Task, y: Floats, y_layout: Ints, patches: Int, channels: Int, filters: Int,
        marked_panels: Bools, block: Int, ahead: Floats,
        weight: Floats, filter_step: Int, channel_step: Int, *others: Any,
    ) -> None:  # fmt: skip
        first, left = task.index // (filters // width) * block, task.index * width % filters
        sums, count = _Sums(task, block, width), smaller(patches - first, block)
        panel, steps = Planes(sums.end, _spaced(_DEPTH * width), width), (filter_step, channel_step)
        # Adjacent taps run on through the channels, or through the filters of a flipped weight.
        runs, step, run = (_DEPTH, channel_step, width) if flip else (width, filter_step, _DEPTH)
        is_hazard = Variable(constant(0, BOOL))
        for channel, depth in blocks(0, channels, _DEPTH):
            with when(~is_hazard.value):
                plain = weight + left * filter_step + channel * channel_step
                is_hazard.value = _transform_filters(panel, plain, steps, depth, width, flip)
                for i in loop(0, where(channel + depth < channels, runs, constant(0, I64))):
                    sums.lookahead.add_runs(run * TAPS**2, plain + _DEPTH * channel_step + i * step)
                inputs = _patches_ahead(ahead, patches, channel).at(0, first)
                sums.add(inputs, panel, count, depth, channel > 0)
                sums.lookahead.flush()
        marked_panels[left // width] = is_hazard.value.to(I8)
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
    plain, marked_patches = _with_adjacent_taps(weight), replay.empty((patches,), _MARK)
    fits = POINTS * _FEWEST_PATCHES * (channels + 2 * _SQUARE) <= pool.SCRATCH_FLOATS
    if fits and filters <= patches:
        most = _BLOCK_FLOATS // (POINTS * (channels + width))
        block = _block(patches, min(max(most, _FEWEST_PATCHES), _MOST_PATCHES), 1)
        share = block * max(1, patches // (block * _TASKS_PER_THREAD * pool.thread_count()))
        panels, marked_panels = _filters_ahead(plain, flip)
        _kernel_for_many_patches(width, ending)(
            -(-patches // share), *common, marked_patches, marked_panels, block, share,
            *images, panels, *others,
        )  # fmt: skip
    else:
        ahead = replay.empty((-(-channels // _DEPTH), POINTS, _spaced(patches * _DEPTH)), FLOAT32)
        share, marked_panels = max(1, 1024 // channels), replay.empty((filters // width, 1), _MARK)
        tasks = -(-patches // share)
        _transform_patches(tasks, ahead, marked_patches, *images, patches, channels, share)
        block = _block(patches, _MOST_PATCHES, filters // width)
        _kernel_for_many_filters(width, flip, ending)(
            -(-patches // block) * (filters // width), *common, marked_panels, block, ahead,
            *plain, *others,
        )  # fmt: skip
    fallback.convolution_kernel(width, flip, ending)(
        -(-patches // fallback.TASK_PATCHES) * (filters // width), *common,
        marked_patches, marked_panels, marked_panels.shape[1], *images, *plain, *others,
    )  # fmt: skip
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
        direct = fallback.WeightSums(sums.at(POINTS).data, _SQUARE, width, rows, columns)
        marks, nothing = stack(BOOL, _SUMMED_PATCHES), constant(0, F32 * target().lanes)
        for first, count in blocks(start, stop, _SUMMED_PATCHES):
            for row, is_bad in images.transform(INPUTS, inputs.store, first, count, left, columns):
                marks[row] = is_bad
            for row, is_bad in grads.transform(OUTPUTS, outputs.store, first, count, top, rows):
                with when(is_bad | marks[row]):
                    direct.add(grads, images, first + row, top, left)
                    for point in loop(0, 2 * POINTS):  # Those of `outputs` follow.
                        for column in loop(0, _SQUARE, target().lanes):
                            inputs.at(point, row).data.store(column, nothing)
            later = first + count, smaller(stop - first - count, _SUMMED_PATCHES)
            grads.prefetch(lookahead, OUTPUTS, *later, top, rows)
            images.prefetch(lookahead, INPUTS, *later, left, columns)
            for row in loop(0, where(first + count == stop, rows, 0)):
                lookahead.add_runs(columns * TAPS**2, square + row * channels * TAPS**2)
            for point in loop(0, POINTS):
                c, a, b = (_matrix(planes, point) for planes in (sums, outputs, inputs))
                multiply(c, a.T, b, rows, count, columns, first > start, width, lookahead)
            lookahead.flush()
        for row in loop(0, rows):
            taps = square + row * channels * TAPS**2
            for column in loop(0, columns, target().lanes):
                total = direct.added_to(collected(sums.load(row, column), TAPS), row, column)
                store_taps(taps + column * TAPS**2, total)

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
