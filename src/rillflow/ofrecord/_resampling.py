"""Resizing pictures by OpenCV's rules, on which OneFlow's models were trained.

Pillow's filters widen as a picture shrinks, and so give other pixels. Each rule here gives, for
each position of the result, the positions that it reads and their weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

Taps: TypeAlias = tuple[np.ndarray, np.ndarray]
"""Positions and weights, each of shape (taps, new size)."""

INTERPOLATIONS = ("auto", "bilinear", "nearest_neighbor", "nn", "bicubic", "area")
_ONE = 2048
"""The unit of the fixed-point weights with which bytes are interpolated."""


def _step(old: int, new: int) -> float:
    return 1 / (new / old)  # Rounded as in OpenCV, which decides ties.


def _centres(old: int, new: int, precision: type = np.float64) -> tuple[np.ndarray, np.ndarray]:
    """The pixel before each new pixel's centre, and the distance from it."""
    centres: np.ndarray = ((np.arange(new) + 0.5) * _step(old, new) - 0.5).astype(precision)
    return np.floor(centres).astype(np.intp), (centres - np.floor(centres)).astype(np.float32)


def _linear(old: int, new: int, precision: type = np.float64) -> Taps:
    left, t = _centres(old, new, precision)
    return np.stack([left, left + 1]), np.stack([1 - t, t])


def _linear_for_bytes(old: int, new: int) -> Taps:
    return _linear(old, new, np.float32)


def _cubic(old: int, new: int, a: float = -0.75) -> Taps:
    left, t = _centres(old, new)
    offsets = np.arange(-1, 3)[:, None]
    d = np.abs(offsets - t)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
    return left + offsets, np.where(d <= 1, near, far).astype(np.float32)


def _area(old: int, new: int) -> Taps:
    """Each pixel weighs as much as it overlaps the new one."""
    starts, stops = np.arange(new) * old / new, np.arange(1, new + 1) * old / new
    first = np.floor(starts).astype(np.intp)
    positions = first + np.arange(math.ceil((stops - first).max()))[:, None]
    overlaps = np.minimum(positions + 1, stops) - np.maximum(positions, starts)
    return positions, (overlaps.clip(0) * new / old).astype(np.float32)


def _area_enlarged(old: int, new: int) -> Taps:
    """If either side grows, both read two pixels only."""
    left = np.floor(np.arange(new) * _step(old, new)).astype(np.intp)
    t = (np.arange(1, new + 1) - (left + 1) * (new / old)).astype(np.float32).clip(0) % 1
    return np.stack([left, left + 1]), np.stack([1 - t, t])


def _rows(x: np.ndarray, positions: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """The weighted terms of each new row."""
    pairs = zip(positions, weights, strict=True)
    return [x.take(at, 0, mode="clip") * weight[:, None, None] for at, weight in pairs]


def _columns(x: np.ndarray, positions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted sums of columns. Channels join them, to keep NumPy's loops long."""
    height, width, channels = x.shape
    flat = x.reshape(height, width * channels)
    total = np.zeros((height, positions.shape[1] * channels), weights.dtype)
    for at, weight in zip(positions.clip(0, width - 1), weights, strict=True):
        elements = (at[:, None] * channels + np.arange(channels)).ravel()
        total += flat.take(elements, 1, mode="clip") * weight.repeat(channels)
    return total.reshape(height, -1, channels)


def _fixed_point(image: np.ndarray, vertical: Taps, horizontal: Taps) -> np.ndarray:
    down, across = (np.rint(taps[1] * _ONE).astype(np.int32) for taps in (vertical, horizontal))
    upper, lower = _rows(_columns(image, horizontal[0], across) >> 4, vertical[0], down)
    return (((upper >> 16) + (lower >> 16) + 2) >> 2).astype(np.uint8)


def converted(image: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """As float32, or as bytes, to which values are rounded and clamped."""
    if dtype == np.uint8 != image.dtype:
        image = np.rint(np.nan_to_num(image).clip(0, 255))
    return image.astype(dtype, copy=False)


def resized(image: np.ndarray, width: int, height: int, interpolation: str) -> np.ndarray:
    """A picture of (height, width, channels), of uint8 or float32. "auto" is "area" to shrink."""
    rows, columns, _ = image.shape
    if (rows, columns) == (height, width):
        return image
    if interpolation in ("nearest_neighbor", "nn"):
        for axis, (old, new) in enumerate([(rows, height), (columns, width)]):
            image = image.take(
                (np.arange(new) * _step(old, new)).astype(np.intp), axis, mode="clip"
            )
        return image
    rule: Callable[[int, int], Taps] = _linear_for_bytes if image.dtype == np.uint8 else _linear
    is_area = interpolation == "area" or (
        interpolation == "auto" and width * height < rows * columns
    )
    if interpolation == "bicubic":
        rule = _cubic
    elif is_area and (rows, columns) != (2 * height, 2 * width):  # Halving is bilinear.
        rule = _area if height <= rows and width <= columns else _area_enlarged
    vertical, horizontal = rule(rows, height), rule(columns, width)
    if image.dtype == np.uint8 and rule in (_linear_for_bytes, _area_enlarged):
        return _fixed_point(image, vertical, horizontal)
    with np.errstate(all="ignore"):
        first, *others = _rows(_columns(image, *horizontal), *vertical)
        return converted(sum(others, first), image.dtype)
