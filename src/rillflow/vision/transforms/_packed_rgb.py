"""Pillow's operations on packed RGB, with Pillow's results.

Each takes contiguous (height, width) pixels, and leaves them as they are.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image
from PIL.Image import Resampling

from rillflow._backends.cpu.transposition import copy_if_transposed
from rillflow._codegen.target import host
from rillflow._core.annotations import Tensor
from rillflow._core.dtype import float32
from rillflow._core.spec import make_spec
from rillflow._core.tensor import adopt
from rillflow.utils.data._stacking import sample_memory
from rillflow.vision.transforms import _kernels
from rillflow.vision.transforms._memory import PIXEL, PackedRGB, packed_pixels, picture_of, scratch

Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""

REACHES = {Resampling.BILINEAR: 1, Resampling.BICUBIC: 2}
"""The filters that have kernels, and how many pixels they reach."""

LEVELS = np.arange(256, dtype=PIXEL)

_TALLEST = 100  # Versions of Pillow differ over pictures so much taller than wide.


def _resampled_and_turned(pixels: PackedRGB, outputs: int, reach: int) -> PackedRGB:
    (rows, columns), lanes = pixels.shape, host().lanes
    taps = min(math.ceil(2 * reach * max(columns / outputs, 1)), columns)
    firsts, weights = scratch(outputs), scratch(taps, outputs)
    _kernels.weigh(1, firsts, weights, columns, outputs, taps, reach)
    result = scratch(outputs, rows)
    strip = scratch(-(-columns // lanes) * lanes, 3, lanes)
    sizes = rows, columns, pixels.strides[0] // PIXEL.itemsize, outputs, taps
    _kernels.resample(1, result, pixels, strip, firsts, weights, *sizes)
    return result


def _turned(pixels: PackedRGB) -> PackedRGB:
    result = scratch(*pixels.shape[::-1])
    if not copy_if_transposed(result.view(np.float32), pixels.T.view(np.float32)):
        result[...] = pixels.T
    return result


@functools.cache
def _pillow_may_shorten_first() -> bool:
    """Whether this Pillow takes the height first where that saves work, as newer ones do.

    The order shows, because the first pass rounds and clips.
    """
    probe = Image.frombytes("L", (16, 16), bytes(255 * (i * i % 7 < 2) for i in range(256)))
    return probe.resize((23, 11)) == probe.resize((16, 11)).resize((23, 11))


def resize(pixels: PackedRGB, height: int, width: int, filter: Resampling, box: Box) -> PackedRGB:
    """`Image.resize`, after `Image.crop` to a box within the picture."""
    left, top, right, bottom = box
    if filter not in REACHES or not 0 < bottom - top <= _TALLEST * (right - left):
        return packed_pixels(picture_of(pixels).crop(box).resize((width, height), filter))
    pixels, reach = pixels[top:bottom, left:right], REACHES[filter]
    shortening, narrowing = pixels.shape[0] - height, pixels.shape[1] - width
    if shortening > max(2 * narrowing, 0) and _pillow_may_shorten_first():
        pixels = _resampled_and_turned(_turned(pixels), height, reach)
        return _turned(_resampled_and_turned(pixels, width, reach))
    return _resampled_and_turned(_resampled_and_turned(pixels, width, reach), height, reach)


def copied(pixels: PackedRGB) -> PackedRGB:
    """A contiguous copy of any view, such as a mirrored one."""
    result = scratch(*pixels.shape)
    result[...] = pixels
    return result


def warp(pixels: PackedRGB, matrix: Sequence[float], filter: Resampling, fill: int) -> PackedRGB:
    """`Image.transform` at the same size, by the six numbers that map the result to the source."""
    (height, width), (a, b, c, d, e, f) = pixels.shape, matrix
    x, y = np.arange(0.5, width), np.arange(0.5, height)
    terms = np.concatenate([a * x, b * y, [c], d * x, e * y, [f]], dtype=np.float64)
    result, taps = scratch(height, width), 2 * REACHES[filter]
    across, down = 1 if (a, b, c) == (1, 0, 0) else taps, 1 if (d, e, f) == (0, 1, 0) else taps
    _kernels.warp(across, down)(1, result, pixels, terms, height, width, fill)
    return result


def sharpen(pixels: PackedRGB, factor: float) -> PackedRGB:
    """`ImageEnhance.Sharpness`."""
    _kernels.sharpen(1, result := copied(pixels), pixels, *pixels.shape, factor)
    return result


def saturate(pixels: PackedRGB, factor: float) -> PackedRGB:
    """`ImageEnhance.Color`."""
    return brighten(pixels, factor, _kernels.OWN_GREY)


def brighten(pixels: PackedRGB, factor: float, grey: int = 0) -> PackedRGB:
    """`ImageEnhance.Brightness`, which scales the distance from a grey level."""
    result = scratch(*pixels.shape)
    _kernels.enhance(1, result, pixels, pixels.size, grey, factor)
    return result


def add_contrast(pixels: PackedRGB, factor: float) -> PackedRGB:
    """`ImageEnhance.Contrast`."""
    _kernels.sum_greys(1, total := np.empty(1, np.int64), pixels, pixels.size)
    return brighten(pixels, factor, int(total.item() / pixels.size + 0.5))


def look_up(pixels: PackedRGB, table: np.ndarray) -> PackedRGB:
    """`Image.point`, by a table of 256 levels, or by one for each channel."""
    result, tables = scratch(*pixels.shape), scratch(3, 256)
    tables[...] = table
    _kernels.look_up(1, result, pixels, tables, pixels.size)
    return result


def _histograms(pixels: PackedRGB) -> np.ndarray:
    _kernels.count_levels(1, counts := np.zeros((3, 256), PIXEL), pixels, pixels.size)
    return counts


def autocontrast(pixels: PackedRGB) -> PackedRGB:
    """`ImageOps.autocontrast`."""
    tables = []
    for counts in _histograms(pixels):
        low, high = counts.nonzero()[0][[0, -1]].tolist()
        scale, low = (255 / (high - low), low) if high > low else (1, 0)
        tables.append(LEVELS * scale - low * scale)
    return look_up(pixels, np.clip(tables, 0, 255))


def equalize(pixels: PackedRGB) -> PackedRGB:
    """`ImageOps.equalize`."""
    tables = []
    for counts in _histograms(pixels):
        step = (pixels.size - counts[counts.nonzero()[0][-1]].item()) // 255
        tables.append((counts.cumsum() - counts + step // 2) // step if step else LEVELS)
    return look_up(pixels, np.minimum(tables, 255))


def normalised(pixels: PackedRGB, moments: np.ndarray) -> Tensor:
    """The levels, scaled to 0 to 1 and normalised by float32 (means, deviations)."""
    result = sample_memory(shape := (3, *pixels.shape), moments.dtype)
    _kernels.normalise(1, result, pixels, moments, pixels.size)
    return adopt(result, make_spec(shape, float32))
