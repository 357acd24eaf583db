"""Max pooling, and reading and adding at positions in a plane, channels-last."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from rillflow._backends.array.indexing import check_positions
from rillflow._backends.cpu.axes import Run, tables
from rillflow._backends.cpu.elementwise import copy, in_order
from rillflow._backends.cpu.images import channels_first, channels_last, empty_images, framed
from rillflow._backends.cpu.reduction import MAX, MIN, SUM
from rillflow._backends.cpu.registry import FLOAT32, always, bound, largest_tensor, tuned
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import Floats, Int, Ints, Kernel, Task
from rillflow._codegen.language import (
    F32,
    I32,
    I64,
    Value,
    Variable,
    constant,
    either,
    larger,
    loop,
    smaller,
    target,
    vectors,
    where,
)
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import float32
from rillflow._core.spec import Shape, Spec, channels_last_order, dense_strides
from rillflow._ops.nn.pooling import max_pool_p, pick_p, unpool_p
from rillflow._ops.nn.sliding import Sliding

_TASK_ELEMENTS = 8192
_TASK_CHANNELS = 64


@Kernel
def _max_pool_kernel(
    task: Task,
    frame: Floats, values: Floats, positions: Ints,
    corners: Ints, taps: Ints, corner_places: Ints, tap_places: Ints, first_places: Ints,
    image_stride: Int, area: Int, pixels: Int, tap_count: Int, channels: Int, task_pixels: Int,
) -> None:  # fmt: skip
    """`corners` and `taps` are offsets in the padded frame; the places are positions in a plane."""
    lanes, first = target().lanes, task.index * task_pixels
    for pixel in loop(first, smaller(first + task_pixels, pixels)):
        own = pixel % area
        window = frame + pixel // area * image_stride + corners[own]
        for channel, count in vectors(0, channels):
            best = Variable(constant(-math.inf, F32 * lanes))
            place = Variable((first_places[own] - corner_places[own]).to(I32).splat(lanes))
            for tap in loop(0, tap_count):
                value = window.load(taps[tap] + channel, count)
                wins = (value > best.value) | (value != value)
                best.value = where(wins, value, best.value)
                place.value = where(wins, tap_places[tap].to(I32), place.value)
            values.store(pixel * channels + channel, best.value, count)
            positions.store(
                pixel * channels + channel, place.value.to(I64) + corner_places[own], count
            )


def _run(counts: Shape, steps: Shape, strides: Shape) -> Run:
    return tuple((n, step * stride) for n, step, stride in zip(counts, steps, strides, strict=True))


@functools.lru_cache(maxsize=32)
def _places(size: Shape, output: Shape, sliding: Sliding) -> tuple[np.ndarray, np.ndarray]:
    """For each window, the flat position of its corner, and of its first tap inside the image."""
    corners = firsts = np.zeros((), np.int64)
    inside = np.ones((), bool)
    for n, count, stride, dilation, before in zip(
        size, output, sliding.stride, sliding.dilation, sliding.before, strict=True
    ):
        start = np.arange(count) * stride - before
        first = np.where(start < 0, start % dilation, start)
        corners, firsts = np.add.outer(corners * n, start), np.add.outer(firsts * n, first)
        inside = np.logical_and.outer(inside, first < n)
    return replay.constant(corners.ravel()), replay.constant((firsts * inside).ravel())


def _pooling_work(call: Call) -> float:
    """Positions are tracked in 32 bits, so a vast plane counts as no work for this kernel."""
    return always(call) if math.prod(call.operands[0].shape[2:]) < 2**29 else 0


@tuned(max_pool_p, _pooling_work, replay=True)
def _max_pool(
    out: tuple[Spec, Spec], x: np.ndarray, *, sliding: Sliding
) -> tuple[np.ndarray, np.ndarray]:
    (batch, channels), size, output = x.shape[:2], x.shape[2:], out[0].shape[2:]
    frame = framed(x, sliding.before, sliding.extent(output), -math.inf)
    image_stride, *strides, _ = (stride // FLOAT32.itemsize for stride in frame.strides)
    values, positions = empty_images(out[0].shape), empty_images(out[0].shape, np.dtype(np.int64))
    corner_places, first_places = _places(size, output, sliding)
    area, task_pixels = math.prod(output), max(1, _TASK_ELEMENTS // channels)
    _max_pool_kernel(
        -(-batch * area // task_pixels),
        frame, values, positions,
        tables[_run(output, sliding.stride, tuple(strides))],
        tables[_run(sliding.kernel, sliding.dilation, tuple(strides))],
        corner_places,
        tables[_run(sliding.kernel, sliding.dilation, dense_strides(size, range(len(size))))],
        first_places,
        image_stride, area, batch * area, math.prod(sliding.kernel), channels, task_pixels,
    )  # fmt: skip
    return channels_first(values), channels_first(positions)


@Kernel
def _unpool_kernel(
    task: Task,
    values: Floats,
    positions: Ints,
    result: Floats,
    strays: Ints,
    count: Int,
    area: Int,
    channels: Int,
) -> None:
    """A task owns some channels of one image, so no two add to the same element.

    It clears pixels only as the positions reach them, so that they are in cache for the sums.
    """
    pieces = (channels + _TASK_CHANNELS - 1) // _TASK_CHANNELS
    image, first = task.index // pieces, task.index % pieces * _TASK_CHANNELS
    plane, last = result + image * area * channels, smaller(first + _TASK_CHANNELS, channels)
    cleared = Variable(constant(0, I64))

    def clear_until(stop: Value) -> None:
        for pixel in loop(cleared.value, stop):
            for channel, lanes in vectors(first, last):
                plane.store(pixel * channels + channel, SUM.start(F32), lanes)
        cleared.value = larger(cleared.value, stop)

    for pixel in loop(image * count, (image + 1) * count):
        low, high = (Variable(SUM.start(I64)) for _ in range(2))
        for channel, lanes in vectors(first, last):
            found = positions.load(pixel * channels + channel, lanes)
            low.value, high.value = smaller(low.value, found), larger(high.value, found)
        furthest = MAX.of_lanes(high.value)
        for valid in either((MIN.of_lanes(low.value) >= 0) & (furthest < area)):
            if not valid:
                strays[0] = constant(1, I64)
                continue
            clear_until(furthest + 1)
            for channel in loop(first, last):
                at = pixel * channels + channel
                plane[positions[at] * channels + channel] += values[at]
    clear_until(area)


@tuned(unpool_p)
def _unpool(
    out: Spec,
    values: np.ndarray,
    positions: np.ndarray,
    *,
    size: Shape,
    sliding: Sliding | None = None,
) -> np.ndarray:
    (batch, channels), area = out.shape[:2], math.prod(size)
    result, strays = empty_images(out.shape), np.zeros(1, np.int64)
    positions = np.broadcast_to(positions, values.shape)
    sources = (np.ascontiguousarray(channels_last(array)) for array in (values, positions))
    _unpool_kernel(
        batch * -(-channels // _TASK_CHANNELS),
        *sources,
        result,
        strays,
        math.prod(values.shape[2:]),
        area,
        channels,
    )
    if strays[0]:
        check_positions(positions, 2, area)
    return channels_first(result)


@functools.cache
def _pixel_kernel(adds: bool) -> Kernel:
    """Whole pixels are read from their positions in the planes, or added there."""

    def body(
        task: Task,
        planes: Floats, pixels: Floats, positions: Ints, count: Int, area: Int, channels: Int,
    ) -> None:  # fmt: skip
        pieces = (channels + _TASK_CHANNELS - 1) // _TASK_CHANNELS
        image, first = task.index // pieces, task.index % pieces * _TASK_CHANNELS
        for i in loop(image * count, (image + 1) * count):
            place, pixel = planes + (image * area + positions[i]) * channels, pixels + i * channels
            for at, lanes in vectors(first, smaller(first + _TASK_CHANNELS, channels)):
                if adds:
                    place.store(at, place.load(at, lanes) + pixel.load(at, lanes), lanes)
                else:
                    pixel.store(at, place.load(at, lanes), lanes)

    return Kernel(body)


def _move_pixels(
    out: Spec,
    source: np.ndarray,
    positions: np.ndarray,
    *,
    size: Shape | None = None,
    sliding: Sliding | None = None,
) -> np.ndarray:
    """`pick`, or with a size `unpool`, where all channels share their positions."""
    (batch, channels), adds = out.shape[:2], size is not None
    source, result = in_order(source, channels_last_order(source.ndim)), empty_images(out.shape)
    area = math.prod(size or source.shape[2:])
    positions = positions.copy("C")  # Nothing can change a private copy once it is checked.
    check_positions(positions, 2, area)
    if adds:
        copy(result, 0.0)
    planes, pixels = (result, source) if adds else (source, result)
    tasks, count = batch * -(-channels // _TASK_CHANNELS), positions.size // batch
    _pixel_kernel(adds)(tasks, planes, pixels, positions, count, area, channels)
    return channels_first(result)


def _bind_pixels(call: Call) -> Callable[..., np.ndarray] | None:
    source, positions = call.operands
    if source.dtype is not float32 or positions.shape[1] != 1:
        return None
    return bound(_move_pixels, call, 8 * largest_tensor(call), replay=False)


pick_p.register("cpu", _bind_pixels)
unpool_p.register("cpu.special", _bind_pixels)
