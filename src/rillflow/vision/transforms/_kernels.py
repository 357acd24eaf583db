"""Kernels on RGB pictures. A pixel is a 32-bit word, with red in its lowest byte."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable

from rillflow._backends.cpu.runtime.kernel import (
    Doubles,
    Float,
    Floats,
    Int,
    Ints,
    Kernel,
    Task,
    Words,
)
from rillflow._codegen import vector_math
from rillflow._codegen.language import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    Pointer,
    Type,
    Value,
    Variable,
    call,
    constant,
    emit,
    fold_lanes,
    larger,
    loop,
    smaller,
    target,
    transpose,
    vector_of,
    vectors,
    where,
)

WEIGHT_BITS = 22
"""Pillow's precision in resizing. The same integers give the same pixels."""

OWN_GREY = -1
"""In the place of a grey level, this stands for each pixel's own."""


def _channels(pixels: Value) -> list[Value]:
    return [pixels >> shift & 0xFF for shift in (0, 8, 16)]


def _pixels(channels: Iterable[Value]) -> Value:
    red, green, blue = channels
    return red | green << 8 | blue << 16


def _clamped(x: Value, highest: Value | int) -> Value:
    return smaller(larger(x, 0), highest)


@Kernel
def weigh(
    task: Task, firsts: Words, weights: Words, inputs: Int, outputs: Int, taps: Int, reach: Int
) -> None:
    """Each output's first input, and its (tap, output) weights. All windows stay in bounds.

    The filter is linear if it reaches one pixel, and cubic if it reaches two.
    """
    step, radius = inputs.to(F64) / outputs.to(F64), reach.to(F64)
    stretch = larger(step, 1.0)

    def weight(offset: Value) -> Value:
        x = vector_math.abs(offset) / stretch
        near, far = (1.5 * x - 2.5) * x * x + 1.0, (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5
        return where(x < radius, where(reach == 1, 1.0 - x, where(x < 1.0, near, far)), 0.0)

    for at, count in vectors(0, outputs):
        centres = ((vector_of(range(target().lanes), I64) + at).to(F64) + 0.5) * step
        first = _clamped((centres - radius * stretch + 0.5).to(I32), (inputs - taps).to(I32))
        firsts.store(at, first, count)
        offset, total = first.to(F64) - centres + 0.5, Variable(constant(0, centres.type))
        for tap in loop(0, taps):
            total.value += weight(offset + tap.to(F64))
        for tap in loop(0, taps):
            share = weight(offset + tap.to(F64)) / total.value * 2**WEIGHT_BITS
            weights.store(
                tap * outputs + at, (share + vector_math.copysign(0.5, share)).to(I32), count
            )


@Kernel
def resample(
    task: Task, result: Words, source: Words, strip: Words, firsts: Words, weights: Words,
    rows: Int, columns: Int, row_stride: Int, outputs: Int, taps: Int,
) -> None:  # fmt: skip
    """Resample each row to `outputs` pixels, and store it as a column. Two calls make a resize.

    A vector's lanes are neighbouring rows, so that they share their weights. Those rows are first
    turned over into `strip`, which has a vector for each channel of each column, in whole squares.
    """
    lanes = target().lanes
    for top, count in vectors(0, rows):
        lines = [source + smaller(top + i, rows - 1) * row_stride for i in range(lanes)]
        for left, width in vectors(0, columns):
            for i, pixels in enumerate(transpose([line.load(left, width) for line in lines])):
                for c, channel in enumerate(_channels(pixels)):
                    strip.store(((left + i) * 3 + c) * lanes, channel)
        for x in loop(0, outputs):
            sums = [Variable(constant(1 << WEIGHT_BITS - 1, I32 * lanes)) for _ in range(3)]
            window = strip + firsts[x].to(I64) * (3 * lanes)
            for tap in loop(0, taps):
                for c, total in enumerate(sums):
                    total.value += window.load((tap * 3 + c) * lanes) * weights[tap * outputs + x]
            levels = (smaller(larger(total.value, 0) >> WEIGHT_BITS, 255) for total in sums)
            result.store(x * rows + top, _pixels(levels), count)


def _gather(source: Pointer, offsets: Value) -> Value:
    lanes = offsets.type.lanes
    addresses = emit(Type("ptr", lanes), f"getelementptr i32, {source}, {offsets}")
    arguments = addresses, constant(1, I32), constant(1, BOOL * lanes), constant(0, I32 * lanes)
    return call(I32 * lanes, f"llvm.masked.gather.v{lanes}i32.v{lanes}p0", *arguments)


def _taps(position: Value, size: Value, count: int) -> list[tuple[Value, Value]]:
    """The pixels around a position, each within the picture, and their weights."""
    start = vector_math.floor(position - 0.5)
    d, index = (position - 0.5 - start).to(F32), start.to(I32)
    rest = 1.0 - d
    weights = {0: rest, 1: d} if count == 2 else {0: constant(1, F32)}
    if count == 4:  # With a slope of -1, unlike the cubic that Pillow resizes with.
        bend = d * rest
        weights = {-1: -bend * rest, 0: rest + bend * rest, 1: d + bend * d, 2: -bend * d}
    return [(_clamped(index + i, size.to(I32) - 1), weight) for i, weight in weights.items()]


@functools.cache
def warp(across: int, down: int) -> Kernel:
    """A kernel that reads each pixel from where an affine map sends it, or else fills it.

    Along each axis it has 4 taps for a cubic, 2 for a line, or 1 if the map keeps that coordinate.
    `terms` has, for x and then for y, each column's term, each row's, and the constant. Only adding
    them rounds as Pillow does, so that both agree about a position on the very edge.
    """

    def kernel(
        task: Task, result: Words, source: Words, terms: Doubles, height: Int, width: Int, fill: Int
    ) -> None:
        for y in loop(0, height):
            for x, count in vectors(0, width):
                windows, inside = [], constant(1, BOOL)
                for axis, (size, taps) in enumerate([(width, across), (height, down)]):
                    own = terms + (width + height + 1) * axis
                    position = own.load(x, count) + own[width + y] + own[width + height]
                    within = (position >= 0.0) & (position < size.to(F64))
                    windows.append(_taps(where(within, position, 0.0), size, taps))
                    inside &= within
                # Pillow truncates. The small start keeps a flat area from dropping a level.
                sums = [constant(1e-3, F32)] * 3
                for (column, x_weight), (row, y_weight) in itertools.product(*windows):
                    levels = _channels(_gather(source, row * width.to(I32) + column))
                    weight = x_weight * y_weight
                    sums = [s + v.to(F32) * weight for s, v in zip(sums, levels, strict=True)]
                pixels = _pixels(_clamped(total.to(I32), 255) for total in sums)
                result.store(y * width + x, where(inside, pixels, fill.to(I32)), count)

    return Kernel(kernel)


@Kernel
def sharpen(
    task: Task, result: Words, source: Words, height: Int, width: Int, factor: Float
) -> None:
    """Scale each inner pixel's distance from a mean of the nine around it. Edges are left out."""
    for y in loop(1, height - 1):
        for x, count in vectors(1, width - 1):
            steps = itertools.product((-1, 0, 1), repeat=2)
            nine = [_channels(source.load((y + i) * width + x + j, count)) for i, j in steps]
            levels = []
            for around in zip(*nine, strict=True):
                smooth = vector_math.rint(sum(around, around[4] * 4).to(F32) * (1 / 13))
                sharp = smooth + (around[4].to(F32) - smooth) * factor
                levels.append(_clamped(sharp, 255).to(I32))
            result.store(y * width + x, _pixels(levels), count)


def _grey(pixels: Value) -> Value:
    red, green, blue = _channels(pixels)
    return red * 19595 + green * 38470 + blue * 7471 + 0x8000 >> 16  # Pillow's integers.


@Kernel
def sum_greys(task: Task, result: Ints, source: Words, size: Int) -> None:
    total = Variable(constant(0, I64 * target().lanes))
    for at, count in vectors(0, size):
        total.value += _grey(source.load(at, count)).to(I64)
    result[0] = fold_lanes(operator.add, total.value)


@Kernel
def enhance(task: Task, result: Words, source: Words, size: Int, grey: Int, factor: Float) -> None:
    """Scale each level's distance from a grey."""
    for at, count in vectors(0, size):
        pixels = source.load(at, count)
        dull = where(grey == OWN_GREY, _grey(pixels), grey.to(I32)).to(F32)
        levels = (dull + (level.to(F32) - dull) * factor for level in _channels(pixels))
        result.store(at, _pixels(_clamped(level, 255).to(I32) for level in levels), count)


@Kernel
def count_levels(task: Task, counts: Words, source: Words, size: Int) -> None:
    """Add to a histogram for each channel."""
    for at in loop(0, size):
        for c, level in enumerate(_channels(source[at])):
            counts[level.to(I64) + 256 * c] += 1


@Kernel
def look_up(task: Task, result: Words, source: Words, tables: Words, size: Int) -> None:
    """Replace each level, by a table of 256 for each channel."""
    for at, count in vectors(0, size):
        levels = enumerate(_channels(source.load(at, count)))
        result.store(at, _pixels(_gather(tables + 256 * c, level) for c, level in levels), count)


@Kernel
def normalise(task: Task, result: Floats, source: Words, moments: Floats, size: Int) -> None:
    """Make three planes of floats. `moments` has three means, and then three deviations."""
    means, scales = [moments[c] for c in range(3)], [1.0 / moments[3 + c] for c in range(3)]
    for at, count in vectors(0, size):
        for c, levels in enumerate(_channels(source.load(at, count))):
            result.store(size * c + at, (levels.to(F32) / 255.0 - means[c]) * scales[c], count)
