"""Pillow's slowest operations, on our kernels where a picture suits them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance
from PIL.Image import Resampling

from rillflow._core.modes import settings
from rillflow._ops.random.generator import Generator
from rillflow.utils.data._worker_pool import preparations
from rillflow.vision.transforms import _packed_rgb
from rillflow.vision.transforms._memory import packed_colour, packed_pixels, picture_of
from rillflow.vision.transforms._noise import noise
from rillflow.vision.transforms._packed_rgb import REACHES, Box

_FEWEST_PIXELS, _MOST_PIXELS = 64 * 64, 2**31 - 1


def suits(picture: Any) -> bool:
    """Whether the kernels take a picture, and gain on it."""
    if not (settings.jit and isinstance(picture, Image.Image) and picture.mode == "RGB"):
        return False
    fewest = 1 if settings.tune_small else _FEWEST_PIXELS
    return fewest <= picture.width * picture.height <= _MOST_PIXELS


def resize(
    picture: Image.Image, height: int, width: int, filter: Resampling, box: Box | None = None
) -> Image.Image:
    """`Image.resize`, after `Image.crop` if there is a box, which must lie within the picture."""
    if not suits(picture) or filter not in REACHES:
        return (picture if box is None else picture.crop(box)).resize((width, height), filter)
    pixels = _packed_rgb.resize(
        packed_pixels(picture), height, width, filter, box or (0, 0, *picture.size)
    )
    return picture_of(pixels, picture)


def warp(
    picture: Image.Image, matrix: Sequence[float], filter: Resampling, fill: Any
) -> Image.Image:
    """`Image.transform` at the same size, by the six numbers that map the result to the source."""
    if not suits(picture) or filter not in REACHES:
        affine = Image.Transform.AFFINE
        return picture.transform(picture.size, affine, tuple(matrix), filter, fillcolor=fill)
    return picture_of(
        _packed_rgb.warp(packed_pixels(picture), matrix, filter, packed_colour(fill or 0)), picture
    )


def sharpen(picture: Image.Image, factor: float) -> Image.Image:
    """`ImageEnhance.Sharpness`."""
    if not suits(picture) or min(picture.size) < 3:
        return ImageEnhance.Sharpness(picture).enhance(factor)
    return picture_of(_packed_rgb.sharpen(packed_pixels(picture), factor), picture)


@functools.cache
def _warm_up() -> None:
    """Load the decoders and kernels that training uses, so that forked workers inherit them."""
    Image.preinit()
    if suits(picture := Image.new("RGB", (64, 64))):
        pixels = packed_pixels(resize(picture, 32, 64, Resampling.BICUBIC))
        for filter, (x, y) in itertools.product(REACHES, [(0, 1), (1, 0), (1, 1)]):
            _packed_rgb.warp(pixels, (1, 0, x, 0, 1, y), filter, 0)
        pixels = _packed_rgb.equalize(_packed_rgb.add_contrast(_packed_rgb.sharpen(pixels, 1), 1))
        _packed_rgb.normalised(pixels, np.ones((2, 3), np.float32))
        noise((1,), Generator())


preparations.append(_warm_up)
