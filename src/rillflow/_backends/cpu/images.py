"""Batches of images in channels-last order: padded copies, and views of their windows."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rillflow._backends.cpu.elementwise import copy
from rillflow._backends.cpu.registry import FLOAT32
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.tiles import LINE_FLOATS
from rillflow._core.spec import Shape


def channels_last(images: np.ndarray) -> np.ndarray:
    """A view of (batch, channels, *size) as (batch, *size, channels)."""
    return images.transpose(0, *range(2, images.ndim), 1)


def channels_first(images: np.ndarray) -> np.ndarray:
    return images.transpose(0, -1, *range(1, images.ndim - 1))


def empty_images(shape: Shape, dtype: np.dtype = FLOAT32) -> np.ndarray:
    """A channels-last array for images whose logical shape is (batch, channels, *size)."""
    return replay.empty((shape[0], *shape[2:], shape[1]), dtype)


def framed(images: np.ndarray, before: Shape, extent: Shape, fill: float = 0.0) -> np.ndarray:
    """Images as (batch, *extent, channels) with adjacent channels, starting `before` into `fill`.

    They are copied only if they need padding or lie in another order. What passes `extent` is
    cut off, or left in a view.
    """
    source = channels_last(images)
    batch, *size, channels = source.shape
    fits = not any(before) and all(n >= e for n, e in zip(size, extent, strict=True))
    if fits and (channels == 1 or source.strides[-1] == FLOAT32.itemsize):
        return source
    # Pixels a large power of two apart would compete for the same few cache sets.
    pitch = channels + LINE_FLOATS * (channels % 128 == 0)
    frame = replay.empty((batch, *extent, pitch), FLOAT32)[..., :channels]
    inside: list[Any] = [slice(None)]
    for start, n in zip(before, size, strict=True):
        for margin in slice(start), slice(start + n, None):
            if (border := frame[(*inside, margin)]).size:
                copy(border, fill)
        inside.append(slice(start, start + n))
    interior = frame[tuple(inside)]
    if interior.size:
        copy(interior, source[tuple(map(slice, interior.shape))])
    return frame


def windows(
    frame: np.ndarray, output: Shape, stride: Shape, kernel: Shape, dilation: Shape, groups: int = 1
) -> np.ndarray:
    """A view of a frame as (batch, *output, *kernel, group, channel)."""
    image, *steps, channel = frame.strides
    channels = frame.shape[-1] // groups
    jumps = [step * n for step, n in zip(steps * 2, stride + dilation, strict=True)]
    shape = frame.shape[0], *output, *kernel, groups, channels
    return as_strided(frame, shape, (image, *jumps, channel * channels, channel))
