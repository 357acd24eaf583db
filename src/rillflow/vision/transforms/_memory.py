"""Between an RGB picture and packed RGB: an array with one 32-bit integer for each pixel."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from rillflow._backends.cpu.runtime import allocator

PIXEL = np.dtype(np.int32)
PackedRGB: TypeAlias = np.ndarray
"""A picture's (height, width) pixels. The highest byte of each means nothing."""

_FEWEST_ROUNDED = 2**14


def scratch(*shape: int) -> np.ndarray:
    """Uninitialised pixels for a step's result, whose size changes with each picture.

    They come from blocks of few sizes, so that a worker keeps reusing the same pages.
    """
    if (count := math.prod(shape)) < _FEWEST_ROUNDED:
        return allocator.empty(shape, PIXEL)
    return allocator.empty((1 << (count - 1).bit_length(),), PIXEL)[:count].reshape(shape)


class _ArrowArray(ctypes.Structure):
    """The start of an array in Arrow's C data interface, through which Pillow lends its memory."""


_ArrowArray._fields_ = [
    *((name, ctypes.c_int64) for name in ("length", "nulls", "offset", "n_buffers", "n_children")),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(_ArrowArray))),
]

_opened = ctypes.PYFUNCTYPE(ctypes.POINTER(_ArrowArray), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Loan(ctypes.Array):
    """Pillow's memory, which stays alive with its capsule."""

    _type_, _length_ = ctypes.c_char, 2**62
    __slots__ = ("capsule",)


def _borrowed(picture: Image.Image) -> _Loan | None:
    picture.load()
    # Pillow cannot lend what it has borrowed itself, nor rows that it has padded.
    if picture.readonly or Image.core.get_alignment() != 1:
        return None
    try:
        _, capsule = picture.__arrow_c_array__()
    except (AttributeError, ValueError):  # An older Pillow, or a picture in several blocks.
        return None
    pixels, size = _opened(capsule, b"arrow_array").contents, picture.width * picture.height
    if (pixels.length, pixels.offset, pixels.n_children) != (size, 0, 1):
        return None
    levels = pixels.children[0].contents
    if (levels.length, levels.offset, levels.n_buffers) != (4 * size, 0, 2):
        return None
    loan: Any = _Loan.from_address(levels.buffers[1])
    loan.capsule = capsule
    return loan


def packed_pixels(picture: Image.Image) -> PackedRGB:
    """The (height, width) pixels, for reading. They are copied only if Pillow cannot lend them."""
    loan = _borrowed(picture)
    memory: Any = picture.tobytes("raw", "RGBX") if loan is None else loan
    return np.ndarray(picture.size[::-1], PIXEL, memory)


def picture_of(pixels: PackedRGB, model: Image.Image | None = None) -> Image.Image:
    """A picture with a copy of these pixels, and the notes of another."""
    picture = Image.new("RGB", (pixels.shape[1], pixels.shape[0]), None)
    picture.frombytes(pixels.data, "raw", "RGBX")
    if model is not None:
        picture.info = model.info.copy()
    return picture


@functools.lru_cache(maxsize=64)
def packed_colour(colour: int | tuple[int, ...]) -> int:
    """The pixel that Pillow paints for a colour."""
    return int.from_bytes(Image.new("RGB", (1, 1), colour).tobytes(), "little")
