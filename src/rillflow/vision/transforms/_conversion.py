"""Between pictures, arrays and tensors, and between the types of their levels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from rillflow import _operators as flow
from rillflow._core.annotations import DType, Tensor
from rillflow._core.checks import describe
from rillflow._core.dtype import float32, float64, int32, int64, uint8
from rillflow.vision.transforms import _packed_rgb, _pillow
from rillflow.vision.transforms._memory import packed_pixels

Picture = TypeVar("Picture", Image.Image, Tensor)
"""A Pillow picture, or a tensor of (..., channels, height, width)."""

Moments = float | Sequence[float] | Tensor

UNCHANGED = np.array([[0, 0, 0], [1, 1, 1]], np.float32)
_MODES = {1: ("L",), 2: ("LA",), 3: ("RGB", "YCbCr", "HSV"), 4: ("RGBA", "CMYK", "RGBX")}
_WIDE_MODES = {"int16": "I;16", "int32": "I", "float32": "F"}


def dimensions(name: str, img: Any) -> tuple[int, int, int]:
    """The channels, height and width of what must be a picture."""
    if isinstance(img, Image.Image):
        return len(img.getbands()), img.height, img.width
    if not isinstance(img, Tensor) or img.ndim < 2:
        raise TypeError(
            f"{name}: expected a Pillow picture or a tensor of (..., channels, height, width),"
            f" got {describe(img)}"
        )
    return 1 if img.ndim == 2 else img.shape[-3], img.shape[-2], img.shape[-1]


def get_dimensions(img: Picture) -> list[int]:
    """[channels, height, width]."""
    return list(dimensions("get_dimensions", img))


def get_image_size(img: Picture) -> list[int]:
    """[width, height]."""
    return list(dimensions("get_image_size", img)[:0:-1])


def get_image_num_channels(img: Picture) -> int:
    """The number of channels."""
    return dimensions("get_image_num_channels", img)[0]


def white(dtype: DType) -> int:
    """The highest level of a type."""
    return 1 if dtype.is_floating_point else int(np.iinfo(dtype._numpy).max)


def channels_first(name: str, array: np.ndarray) -> Tensor:
    if array.ndim not in (2, 3):
        raise ValueError(f"{name}: an array must have 2 or 3 dimensions, got shape {array.shape}")
    return flow.from_numpy(np.array(np.atleast_3d(array).transpose(2, 0, 1), order="C"))


def pil_to_tensor(pic: Image.Image) -> Tensor:
    """A picture's levels as they are, with channels first."""
    if not isinstance(pic, Image.Image):
        raise TypeError(f"pil_to_tensor: expected a Pillow picture, got {describe(pic)}")
    return channels_first("pil_to_tensor", np.asarray(pic))


def to_tensor(pic: Image.Image | np.ndarray) -> Tensor:
    """A picture or a (height, width, channels) array, as channels first. Bytes become 0 to 1.

    >>> to_tensor(np.array([[0, 51, 255]], np.uint8))
    tensor([[[0.0000, 0.2000, 1.0000]]])
    """
    if isinstance(pic, Image.Image):
        if _pillow.suits(pic) and flow.get_default_dtype() is float32:
            return _packed_rgb.normalised(packed_pixels(pic), UNCHANGED)
        pic = np.asarray(pic.convert("L") if pic.mode == "1" else pic)
    if not isinstance(pic, np.ndarray):
        raise TypeError(f"to_tensor: expected a Pillow picture or an array, got {describe(pic)}")
    values = channels_first("to_tensor", pic)
    return values / 255 if values.dtype is uint8 else values


def to_pil_image(pic: Tensor | np.ndarray, mode: str | None = None) -> Image.Image:
    """A (channels, height, width) tensor or a (height, width, channels) array, as a picture.

    Floats from 0 to 1 become bytes, unless `mode` is "F".
    """
    if not isinstance(pic, Tensor | np.ndarray):
        raise TypeError(f"to_pil_image: expected a tensor or an array, got {describe(pic)}")
    if pic.ndim not in (2, 3):
        raise ValueError(f"to_pil_image: pic must have 2 or 3 dimensions, got {tuple(pic.shape)}")
    if isinstance(pic, Tensor):
        pic = (pic.permute(1, 2, 0) if pic.ndim == 3 else pic).numpy(force=True)
    array = np.atleast_3d(pic)
    if array.dtype.kind == "f" and mode != "F":
        array = (array * 255).astype(np.uint8)
    height, width, channels = array.shape
    modes: Sequence[str] | None = _MODES.get(channels)
    if modes is None:
        raise ValueError(f"to_pil_image: pic must have 1 to 4 channels, got {channels}")
    if channels == 1 and array.dtype.name in _WIDE_MODES:
        modes = [_WIDE_MODES[array.dtype.name]]
    elif array.dtype != np.uint8:
        raise TypeError(f"to_pil_image: no mode has {channels} channels of {array.dtype}")
    if mode is not None and mode not in modes:
        raise ValueError(f"to_pil_image: mode must be one of {modes} for this pic, got {mode!r}")
    return Image.frombytes(mode or modes[0], (width, height), array.tobytes())


def convert_image_dtype(image: Tensor, dtype: DType = float32) -> Tensor:
    """A tensor in another type, with its levels scaled to that type's range."""
    if not isinstance(image, Tensor):
        raise TypeError(f"convert_image_dtype: expected a tensor, got {describe(image)}")
    if image.dtype is dtype:
        return image
    old, new = white(image.dtype), white(dtype)
    if dtype.is_floating_point:
        return image.to(dtype) / old
    if not image.is_floating_point():
        ratio = (max(old, new) + 1) // (min(old, new) + 1)
        return (image // ratio).to(dtype) if old > new else image.to(dtype) * ratio
    if (image.dtype, dtype) in ((float32, int32), (float32, int64), (float64, int64)):
        raise RuntimeError(f"convert_image_dtype: {image.dtype} is too coarse to become {dtype}")
    return (image * (new + 1 - 1e-3)).to(dtype)


def normalize(tensor: Tensor, mean: Moments, std: Moments, inplace: bool = False) -> Tensor:
    """Subtract a mean from each channel, and divide by a deviation."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        raise TypeError(f"normalize: expected a floating-point tensor, got {describe(tensor)}")
    if tensor.ndim < 3:
        raise ValueError(
            f"normalize: expected (..., channels, height, width), got shape {tuple(tensor.shape)}"
        )
    shift, scale = (flow.as_tensor(x, tensor.dtype, tensor.device) for x in (mean, std))
    shift, scale = (x.view(-1, 1, 1) if x.ndim == 1 else x for x in (shift, scale))
    if not scale.all():
        raise ValueError(f"normalize: std must not be zero, got {std}")
    if any(x.ndim == 3 and len(x) not in (1, tensor.shape[-3]) for x in (shift, scale)):
        raise RuntimeError(
            f"normalize: mean and std need an entry for each of the {tensor.shape[-3]} channels,"
            f" got {mean} and {std}"
        )
    return (tensor if inplace else tensor.clone()).sub_(shift).div_(scale)
