"""Max pooling, its gradient, and cutting images into windows and adding those back.

Each thread makes one element, or one vector of channels, from what it reads. So a gradient looks at
the few windows that cover its pixel, and needs neither zeros nor atomics. A small window is a
constant, and its loads are unrolled and free of branches.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList, Unsupported
from rillflow._backends.cuda.kernels.indexing import lies_channels_last
from rillflow._backends.cuda.positions import Array, lanes_along, nested, walk
from rillflow._backends.cuda.registry import builder
from rillflow._backends.elements import REAL_DTYPES
from rillflow._codegen.language import Value, Variable, constant, larger, where
from rillflow._core.dtype import int64
from rillflow._core.spec import Shape, Spec, channels_last_order
from rillflow._ops.nn.patches import fold_p, patches_p
from rillflow._ops.nn.pooling import max_pool_p, unpool_p
from rillflow._ops.nn.sliding import Sliding

_UNROLLED_SIDE, _UNROLLED_TAPS = 4, 27
_POSITION_LANES = 4  # Positions take 8 bytes each.


class _Side(NamedTuple):
    """A window along one dimension: Python integers, or the kernel's values."""

    kernel: Any
    stride: Any
    dilation: Any
    before: Any
    overlap: Any
    """The most windows that span one position."""


def _launch(
    commands: CommandList, body: Callable[..., None], sliding: Sliding, *arrays: Buffer,
    order: Sequence[int], **constants: Any,
) -> None:  # fmt: skip
    """Walk over the first array, with the windows' `sides` as arguments or as constants."""
    if any(x.dtype not in REAL_DTYPES for x in arrays):
        raise Unsupported
    overlaps = [-(-n // step) for n, step in zip(sliding.reach, sliding.stride, strict=True)]
    sides = tuple(map(_Side, *sliding[:4], overlaps))
    widths = [*map(max, sliding.kernel, overlaps)]
    is_small = max(*widths, *sliding.stride, *sliding.before) <= _UNROLLED_SIDE
    if is_small and max(sliding.dilation) == 1 and math.prod(widths) <= _UNROLLED_TAPS:
        walk(commands, body, arrays[0].shape, *arrays, order=order, sides=sides, **constants)
    else:
        walk(commands, body, arrays[0].shape, *arrays, sides, order=order, **constants)


def _all(conditions: Sequence[Value]) -> Value:
    return functools.reduce(operator.and_, conditions)


def _flat(pixel: Sequence[Value], size: Sequence[Value]) -> Value:
    flat = pixel[0]
    for at, length in zip(pixel[1:], size[1:], strict=True):
        flat = flat * length + at
    return flat


def _tapped(
    window: Sequence[Value], tap: Sequence[Value], size: Sequence[Value], sides: Sequence[Any]
) -> tuple[list[Value], Value]:
    """The pixel under a window's tap, or any other if that is padding, and whether it is not."""
    pixel, checks = [], []
    for at, step, length, side in zip(window, tap, size, map(_Side._make, sides), strict=True):
        place = at * side.stride + step * side.dilation - side.before
        checks.append(is_inside := (place >= 0) & (place < length))
        pixel.append(where(is_inside, place, 0))
    return pixel, _all(checks)


def _covering(
    pixel: Sequence[Value], output: Sequence[Value], sides: Sequence[Any]
) -> Iterator[tuple[list[Value], list[Value], Value]]:
    """Each window that may have a pixel, its tap, and whether it does. Both stay in bounds."""
    own = [*map(_Side._make, sides)]
    for steps in nested([side.overlap for side in own], pixel[0].type):
        window, tap, checks = [], [], []
        for at, step, count, side in zip(pixel, steps, output, own, strict=True):
            padded = at + side.before
            place = padded // side.stride - (side.overlap - 1 - step)
            distance = padded - place * side.stride
            number = distance // side.dilation
            is_tap = (number * side.dilation == distance) & (number < side.kernel)
            checks.append(covers := (place >= 0) & (place < count) & is_tap)
            window.append(where(covers, place, 0))
            tap.append(where(covers, number, 0))
        yield window, tap, _all(checks)


def _max_pool(
    at: list[Value], values: Array, positions: Array, x: Array, sides: Any, *, lanes: int
) -> None:
    register, dtype, size = x.elements.register, x.elements.dtype, x.shape[2:]
    lowest = -math.inf if register.is_float else np.iinfo(dtype._numpy).min
    best = Variable(constant(lowest, register * lanes))
    place = Variable(constant(-1, at[0].type * lanes))
    for tap in nested([_Side._make(side).kernel for side in sides], at[0].type):
        pixel, is_inside = _tapped(at[2:], tap, size, sides)
        value = x.load([*at[:2], *pixel], lanes)
        wins = ((value > best.value) | (value != value) | (place.value < 0)) & is_inside
        best.value = where(wins, value, best.value)
        place.value = where(wins, _flat(pixel, size), place.value)
    values.store(at, best.value)
    positions.store(at, larger(place.value, 0))  # A dilated window can miss the image.


def _image_order(x: Buffer) -> Shape:
    return channels_last_order(x.ndim) if lies_channels_last(x) else tuple(range(x.ndim))


def _channel_lanes(order: Shape, *images: Buffer) -> int:
    return lanes_along(1, *images, most=_POSITION_LANES) if order[-1] == 1 else 1


@builder(max_pool_p)
def _build_max_pool(
    commands: CommandList, out: Sequence[Spec], x: Buffer, *, sliding: Sliding
) -> tuple[Buffer, Buffer]:
    order = _image_order(x)
    values, positions = (commands.empty(out[0].shape, kind, order) for kind in (x.dtype, int64))
    lanes = _channel_lanes(order, values, x)
    _launch(commands, _max_pool, sliding, values, positions, x, order=order, lanes=lanes)
    return values, positions


def _max_pool_backward(
    at: list[Value], result: Array, values: Array, positions: Array, sides: Any, *, lanes: int
) -> None:
    own = _flat(at[2:], result.shape[2:])
    total = Variable(constant(0, result.elements.register * lanes))
    for window, _, covers in _covering(at[2:], values.shape[2:], sides):
        place = [*at[:2], *window]
        has_won = (positions.load(place, lanes).to(own.type) == own) & covers
        total.value = total.value + where(has_won, values.load(place, lanes), 0)
    result.store(at, total.value)


@builder(unpool_p)
def _build_max_pool_backward(
    commands: CommandList, out: Spec, values: Buffer, positions: Buffer, *,
    size: Shape, sliding: Sliding | None = None,
) -> Buffer:  # fmt: skip
    if sliding is None or max(sliding.dilation) > 1:
        raise Unsupported
    order = _image_order(positions)
    result, positions = commands.empty(out.shape, out.dtype, order), positions.expand(values.shape)
    lanes = _channel_lanes(order, result, values, positions)
    arrays = result, values, positions
    _launch(commands, _max_pool_backward, sliding, *arrays, order=order, lanes=lanes)
    return result


def _patches(at: list[Value], result: Array, x: Array, sides: Any) -> None:
    rank = len(x.shape)
    pixel, is_inside = _tapped(at[rank:], at[2:rank], x.shape[2:], sides)
    result.store(at, where(is_inside, x.load([*at[:2], *pixel]), 0))


@builder(patches_p)
def _build_patches(commands: CommandList, out: Spec, x: Buffer, *, sliding: Sliding) -> Buffer:
    result = commands.empty(out.shape, out.dtype)
    _launch(commands, _patches, sliding, result, x, order=range(out.ndim))
    return result


def _fold(at: list[Value], result: Array, patches: Array, sides: Any) -> None:
    register = result.elements.register
    total = Variable(constant(0, register))
    for window, tap, covers in _covering(at[2:], patches.shape[len(at) :], sides):
        term = where(covers, patches.load([*at[:2], *tap, *window]), 0)
        total.value = total.value + term if register.is_float else total.value | term
    result.store(at, total.value)


@builder(fold_p)
def _build_fold(
    commands: CommandList, out: Spec, patches: Buffer, *, size: Shape, sliding: Sliding
) -> Buffer:
    result = commands.empty(out.shape, out.dtype)
    _launch(commands, _fold, sliding, result, patches, order=range(out.ndim))
    return result
