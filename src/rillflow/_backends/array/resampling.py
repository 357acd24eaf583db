"""Resampling, as a product with one sparse matrix for each dimension.

Coordinates are worked out in the images' own precision, since that decides which neighbour a
sample on a boundary falls to.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rillflow import _lazy
from rillflow._backends.array.registry import Array, Namespace, host_kernel
from rillflow._core.spec import Spec
from rillflow._ops.nn.resampling import Axis, resample_p

LARGEST_CACHED_AXIS = 2**14


class _Band(NamedTuple):
    """For each output, a row of taps: their input positions, weights, and whether they count."""

    positions: np.ndarray
    weights: np.ndarray
    used: np.ndarray | bool = True


def _tent(distance: np.ndarray, antialias: bool) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic(distance: np.ndarray, antialias: bool) -> np.ndarray:
    """Keys's kernel, with Pillow's slope at distance 1 if antialiased, and else OpenCV's."""
    slope = -0.5 if antialias else -0.75
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    far = slope * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, far * (distance < 2))


def _lanczos(distance: np.ndarray, antialias: bool) -> np.ndarray:
    return np.sinc(distance) * np.sinc(distance / 3) * (distance < 3)


_FILTERS: dict[str, tuple[int, Callable[[np.ndarray, bool], np.ndarray]]] = {
    "linear": (1, _tent),
    "cubic": (2, _cubic),
    "lanczos": (3, _lanczos),
}
"""Each filter's radius, and its weight at a distance."""


def step_of(axis: Axis, real: Any) -> Any:
    """How far apart the outputs lie, in input positions."""
    if axis.align_corners:
        return real(axis.source - 1) / real(axis.target - 1) if axis.target > 1 else real(0)
    return real(1 / axis.factor) if axis.factor else real(axis.source) / real(axis.target)


def _nearest(axis: Axis, real: Any) -> _Band:
    outputs = np.arange(axis.target)[:, None] + 0.5 * (axis.filter == "nearest-exact")
    places = (outputs * step_of(axis, real)).astype(np.float32)
    return _Band(places.astype(np.int64), np.ones(places.shape, real))


def _area(axis: Axis, real: Any) -> _Band:
    edges = np.arange(axis.target + 1)[:, None] * axis.source
    starts, stops = edges[:-1] // axis.target, -(-edges[1:] // axis.target)
    positions = starts + np.arange((stops - starts).max())
    return _Band(positions, (1 / (stops - starts)).astype(real), positions < stops)


def _box(axis: Axis, real: Any) -> _Band:
    assert axis.box is not None
    kernel, stride, before, margin, divisor = axis.box
    starts = np.arange(axis.target)[:, None] * stride - before
    covered = np.minimum(starts + kernel, axis.source + margin) - np.maximum(starts, -margin)
    positions = np.maximum(starts, 0) + np.arange(min(kernel, axis.source))
    used = positions < np.minimum(starts + kernel, axis.source)
    return _Band(positions, np.asarray(1 / (divisor or covered), real), used)


def _interpolating(axis: Axis, real: Any) -> _Band:
    """The filter at its own width. Taps that pass an edge repeat it."""
    (radius, weigh), half = _FILTERS[axis.filter], 0.5 * (not axis.align_corners)
    places = ((np.arange(axis.target)[:, None] + half) * step_of(axis, real) - half).astype(real)
    places = np.maximum(places, 0) if axis.filter == "linear" else places
    floors, offsets = np.floor(places), np.arange(1 - radius, radius + 1)
    distances = np.abs(places - floors - offsets.astype(real))
    return _Band(floors.astype(np.int64) + offsets, weigh(distances, False))


def _antialiased(axis: Axis, real: Any) -> _Band:
    """The filter, stretched to the outputs' spacing. Taps that pass an edge are left out."""
    (radius, weigh), step = _FILTERS[axis.filter], step_of(axis, real)
    centres, stretch = (np.arange(axis.target, dtype=real)[:, None] + 0.5) * step, max(step, 1)
    starts, stops = (
        np.clip(centres + side * radius * stretch + 0.5, 0, axis.source).astype(np.int64)
        for side in (-1, 1)
    )
    positions = starts + np.arange((stops - starts).max())
    used = positions < stops
    weights = weigh(np.abs(positions.astype(real) + 0.5 - centres) / stretch, True) * used
    return _Band(positions, weights / weights.sum(1, keepdims=True), used)


def _build_matrix(axis: Axis, real: Any) -> Any:
    """The (target, source) matrix. A weight of zero stays in it, to meet infinities."""
    if axis.filter in _FILTERS:
        band = (_antialiased if axis.antialias else _interpolating)(axis, real)
    else:
        band = {"area": _area, "box": _box}.get(axis.filter, _nearest)(axis, real)
    positions, weights, used = np.broadcast_arrays(*band)
    columns = np.clip(positions[used], 0, axis.source - 1)
    rows = np.concatenate([[0], used.sum(1).cumsum()])
    return _lazy.module("scipy.sparse").csr_array(
        (weights[used], columns, rows), shape=(axis.target, axis.source)
    )


_cached_matrix = functools.lru_cache(maxsize=64)(_build_matrix)


def axis_matrix(axis: Axis, real: Any) -> Any:
    small = max(axis.source, axis.target) <= LARGEST_CACHED_AXIS
    return (_cached_matrix if small else _build_matrix)(axis, real)


def _resample_bytes(axis: Axis, rows: Array) -> Array:
    """In fixed point, with the most fractional bits that keep every weight within an int16."""
    matrix = axis_matrix(axis, np.float64 if axis.filter in _FILTERS else np.float32).copy()
    matrix.sum_duplicates()
    bits = min(22, math.ceil(math.log2((2**15 - 0.5) / matrix.data.max())) - 1)
    scaled = matrix.data * 2**bits
    matrix.data = (scaled + np.copysign(0.5, scaled)).astype(np.int32)
    return np.clip((matrix @ rows + 2 ** (bits - 1)) >> bits, 0, 255).astype(np.uint8)


def _resample_rows(axis: Axis, rows: Array, transposed: bool) -> Array:
    if rows.dtype == np.uint8:
        return _resample_bytes(axis, rows)
    matrix = axis_matrix(axis, rows.dtype.type)
    if axis.filter == "area" and not transposed:  # Dividing last keeps a mask's ones exact.
        return matrix.sign() @ rows / np.diff(matrix.indptr).astype(rows.dtype)[:, None]
    return (matrix.T if transposed else matrix) @ rows


def _along(xp: Namespace, x: Array, dim: int, axis: Axis, transposed: bool) -> Array:
    """The other dimensions keep their order in memory, so that the copy moves long runs."""
    order = sorted(range(x.ndim), key=lambda d: (d != dim, -x.strides[d]))
    moved = x.transpose(order)
    rows = _resample_rows(axis, moved.reshape(len(moved), -1), transposed)
    return rows.reshape(-1, *moved.shape[1:]).transpose(xp.argsort(order))


def is_unchanged(axis: Axis) -> bool:
    return axis.source == axis.target and not axis.factor and axis.box is None


def passes(
    axes: tuple[Axis, ...], transposed: bool, in_any_order: bool = True
) -> list[tuple[int, Axis]]:
    """The dimensions that change, from the last. What shrinks goes first, to keep work linear."""
    changes = [(dim, a) for dim, a in enumerate(axes, 2) if not is_unchanged(a)][::-1]
    if in_any_order:
        changes.sort(key=lambda pair: pair[1].target / pair[1].source, reverse=transposed)
    return changes


@host_kernel(resample_p)
def _resample(
    xp: Namespace, out: Spec, x: Array, *, axes: tuple[Axis, ...], transposed: bool
) -> Array:
    if not (x.size and out.numel):
        return xp.zeros(out.shape, x.dtype)
    result, image = xp.empty_like(x, shape=out.shape), x
    # Bytes are rounded after each pass, so their order shows in the result: the width leads.
    for dim, axis in passes(axes, transposed, in_any_order=x.dtype != xp.uint8):
        image = _along(xp, image, dim, axis, transposed)
    result[...] = image
    return result
