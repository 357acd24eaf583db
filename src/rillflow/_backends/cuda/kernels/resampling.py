"""Interpolation and average pooling, and their gradients.

A small launch writes a table for each axis: for each position of the result, the band of positions
that it reads, and their weights. A second sums over all axes at once. The gradient has the
transposed tables, so it is a gather too, with no atomics. Samples are placed as on the CPU.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rillflow._backends.array.resampling import is_unchanged, step_of
from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import THREADS, CommandList, Unsupported
from rillflow._backends.cuda.intrinsics import grid_loop
from rillflow._backends.cuda.kernels.indexing import lies_channels_last
from rillflow._backends.cuda.kernels.searching import first_where
from rillflow._backends.cuda.positions import Array, lanes_along, nested, walk
from rillflow._backends.cuda.registry import builder
from rillflow._backends.elements import Elements
from rillflow._codegen.language import (
    F32,
    F64,
    I64,
    Type,
    Value,
    Variable,
    call,
    constant,
    larger,
    loop,
    smaller,
    where,
)
from rillflow._core.dtype import float32, float64, int64, uint8
from rillflow._core.spec import Spec, channels_last_order
from rillflow._ops.nn.resampling import Axis, resample_p

_RADII = {"linear": 1, "cubic": 2, "lanczos": 3}
_AVERAGES = "area", "box"


class _Filter(NamedTuple):
    """What a kernel is specialised to, for one axis."""

    name: str
    antialias: bool
    is_centred: bool

    @property
    def taps(self) -> int | None:
        """How many positions each output reads, if that is fixed."""
        if self.antialias or self.name in _AVERAGES:
            return None
        return 2 * _RADII[self.name] if self.name in _RADII else 1


class _Band(NamedTuple):
    """An output is the weighted sum from `start` to `stop`, over `divisor`. Edges repeat."""

    start: Value
    stop: Value
    divisor: Value | None = None
    weight: Callable[[Value], Value] | None = None


def _floor(x: Value) -> Value:
    return call(F64, "llvm.floor.f64", x)


def _clipped(x: Value, most: Value) -> Value:
    return smaller(larger(x, 0), most)


def _sinc(x: Value) -> Value:
    """By the series of the sine, around the nearest integer."""
    whole = _floor(x + 0.5)
    angle, series = (x - whole) * math.pi, constant(1, F64)
    for n in range(22, 0, -2):
        series = 1 - series * angle * angle * (1 / (n * (n + 1)))
    sine = where(whole.to(I64) & 1 == 0, angle, -angle) * series
    return where(x == 0, 1, sine / (x * math.pi))


def _weigh(filter: _Filter, offset: Value) -> Value:
    distance = larger(offset, -offset)
    if filter.name == "linear":
        return larger(1 - distance, 0)
    if filter.name == "lanczos":
        return where(distance < 3, _sinc(distance) * _sinc(distance / 3), 0)
    slope = -0.5 if filter.antialias else -0.75
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = slope * (distance - 1) * (distance - 2) * (distance - 2)
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _band(
    filter: _Filter, real: Type, output: Value, source: Value, target: Value, step: Value,
    box: Sequence[Value],
) -> _Band:  # fmt: skip
    """Its bounds never fall as the output rises."""
    if filter.name == "same":
        return _Band(output, output + 1)
    if filter.name == "area":
        start, stop = output * source // target, ((output + 1) * source + target - 1) // target
        return _Band(start, stop, stop - start)
    if filter.name == "box":
        kernel, stride, before, margin, divisor = box
        start = output * stride - before
        covered = smaller(start + kernel, source + margin) - larger(start, -margin)
        stop = _clipped(start + kernel, source)
        return _Band(_clipped(start, source), stop, where(divisor == 0, covered, divisor))
    half = 0.5 * filter.is_centred
    place = (output.to(F64) + half) * step
    if filter.name not in _RADII:
        start = place.to(F32).to(I64)
        return _Band(start, start + 1)
    radius = _RADII[filter.name]
    if filter.antialias:
        centre, stretch = place.to(real).to(F64), larger(step, 1)
        start, stop = (
            _clipped((centre + side * radius * stretch + 0.5).to(I64), source) for side in (-1, 1)
        )

        def weight(at: Value) -> Value:
            return _weigh(filter, (at.to(F64) + 0.5 - centre) / stretch)

        return _Band(start, stop, None, weight)
    place = (place - half).to(real).to(F64)
    place = larger(place, 0) if filter.name == "linear" else place
    start = _floor(place).to(I64) + (1 - radius)
    return _Band(start, start + 2 * radius, None, lambda at: _weigh(filter, place - at.to(F64)))


def _sum(term: Callable[[Value], Value], start: Value, stop: Value) -> Value:
    total = Variable(constant(0, F64))
    for at in loop(start, stop):
        total.value = total.value + term(at)
    return total.value


def _weights(filter: _Filter, band: _Band) -> Callable[[Value], Value]:
    """Those of a band, after any division."""
    if (weight := band.weight) is None:
        share = constant(1, F64) if band.divisor is None else 1 / band.divisor.to(F64)
        return lambda at: share
    total = _sum(weight, band.start, band.stop) if filter.antialias else 1
    return lambda at: weight(at) / total


def _table(
    filter: _Filter, transposed: bool, bounds: Elements, weights: Elements, width: Value,
    source: Value, *geometry: Any,
) -> None:  # fmt: skip
    """A row of `bounds` has a start, a count and a divisor."""
    target, last = geometry[0], source - 1

    def band_of(output: Value) -> _Band:
        return _band(filter, weights.register, output, source, *geometry)

    for row in grid_loop(source if transposed else target):
        if transposed:
            start = first_where(lambda i: larger(band_of(i).stop, 1) > row, 0, target)  # noqa: B023
            stop = first_where(lambda i: smaller(band_of(i).start, last) > row, 0, target)  # noqa: B023
            count = _clipped(stop - start, width)
            for tap in loop(0, count):
                band = band_of(start + tap)
                low = where(row == 0, band.start, larger(row, band.start))
                high = where(row == last, band.stop, smaller(row + 1, band.stop))
                weights.store(row * width + tap, _sum(_weights(filter, band), low, high))
        else:
            band = band_of(row)
            start, count = band.start, smaller(band.stop - band.start, width)
            if band.divisor is not None:
                bounds.store(3 * row + 2, band.divisor)
            if band.weight is not None:
                weight = _weights(filter, band)
                for tap in loop(0, count):
                    weights.store(row * width + tap, weight(start + tap))
        bounds.store(3 * row, start)
        bounds.store(3 * row + 1, count)


def _tables(axes: list[list[Any]], *, filters: Sequence[_Filter], transposed: bool) -> None:
    for axis, filter in zip(axes, filters, strict=True):
        if filter.name != "same":
            _table(filter, transposed, *axis)


def _resample(
    at: list[Value], result: Array, x: Array, tables: list[list[Array]], *,
    filters: Sequence[_Filter], transposed: bool, lanes: int,
) -> None:  # fmt: skip
    type, register = at[0].type, x.elements.register
    starts, counts, divisors = [], [], []
    for row, (bounds, _), filter in zip(at[2:], tables, filters, strict=True):
        is_same = filter.name == "same"
        starts.append(row if is_same else bounds.load([row, 0]).to(type))
        fixed = filter.taps if is_same or not transposed else None
        counts.append(fixed or bounds.load([row, 1]).to(type))
        if filter.name in _AVERAGES and not transposed:  # Dividing last keeps ones exact.
            divisors.append(bounds.load([row, 2]).to(register))
    total = Variable(constant(0, register * lanes))
    for taps in nested(counts, type):
        pixel, factors = [], []
        for dim, (start, tap, filter) in enumerate(zip(starts, taps, filters, strict=True)):
            repeats_edges = filter.taps is not None and not transposed
            pixel.append(
                _clipped(start + tap, x.shape[2 + dim] - 1) if repeats_edges else start + tap
            )
            if filter.name in _RADII or (transposed and filter.name in _AVERAGES):
                factors.append(tables[dim][1].load([at[2 + dim], tap]))
        term = x.load([*at[:2], *pixel], lanes)
        total.value += term * functools.reduce(operator.mul, factors) if factors else term
    result.store(
        at, total.value / functools.reduce(operator.mul, divisors) if divisors else total.value
    )


def _filter(axis: Axis) -> _Filter:
    if is_unchanged(axis):
        return _Filter("same", False, False)
    is_centred = axis.antialias or not (axis.align_corners or axis.filter == "nearest")
    return _Filter(axis.filter, axis.antialias, is_centred)


def _width(axis: Axis, filter: _Filter, step: float, transposed: bool) -> int:
    """No band is wider than this, whatever rounding does to the places."""
    if axis.box is not None:
        taps, step = axis.box.kernel, axis.box.stride
    elif filter.name == "area":
        taps, step = -(-axis.source // axis.target) + 1, axis.source / axis.target
    else:
        taps = filter.taps or math.ceil(2 * _RADII[filter.name] * max(step, 1)) + 2
    if not transposed:
        return taps if filter.taps else min(taps, axis.source)
    reach = taps + 1 + axis.source * 2.0**-21
    return min(math.ceil(reach / step) + 2, axis.target) if step else axis.target


@builder(resample_p)
def _build(
    commands: CommandList, out: Spec, x: Buffer, *, axes: tuple[Axis, ...], transposed: bool
) -> Buffer:
    copies = all(axis.filter.startswith("nearest") for axis in axes) and not transposed
    if not (x.dtype.is_floating_point or (x.dtype is uint8 and copies)):
        raise Unsupported
    real = float64 if x.dtype is float64 else float32
    filters, tables, arguments = tuple(map(_filter, axes)), [], []
    for axis, filter, rows in zip(axes, filters, out.shape[2:], strict=True):
        step = float(step_of(axis, real._numpy.type))
        width = _width(axis, filter, step, transposed)
        is_weighted = transposed or filter.name in _RADII
        bounds = commands.empty((rows, 3), int64)
        weights = commands.empty((rows, width if is_weighted else 1), real)
        tables.append((bounds, weights))
        arguments.append((bounds, weights, width, axis.source, axis.target, step, axis.box))
    blocks = commands.blocks_for(max(out.shape[2:]))
    commands.launch(_tables, blocks, THREADS, arguments, filters=filters, transposed=transposed)
    order = channels_last_order(x.ndim) if lies_channels_last(x) else tuple(range(x.ndim))
    result = commands.empty(out.shape, out.dtype, order)
    walk(
        commands, _resample, out.shape, result, x, tables, order=order, filters=filters,
        transposed=transposed, lanes=lanes_along(1, result, x, most=8) if order[-1] == 1 else 1,
    )  # fmt: skip
    return result
