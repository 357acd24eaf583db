"""The transforms as deterministic functions, which also take the kinds of `tv_tensors`.

Masks are read at the nearest pixel, and boxes follow their corners. The functions that change
colours take pictures and videos only.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow._core.annotations import DType, Ints, Tensor
from rillflow._core.dtype import float32, uint8
from rillflow.nn import functional as F
from rillflow.vision import tv_tensors
from rillflow.vision.transforms import _conversion, _geometry
from rillflow.vision.transforms import functional as older
from rillflow.vision.transforms._geometry import BILINEAR, NEAREST, Interpolation
from rillflow.vision.transforms.functional import *  # noqa: F403
from rillflow.vision.transforms.v2 import _boxes
from rillflow.vision.tv_tensors import BoundingBoxes, Mask, TVTensor, wrap

__all__ = [
    *older.__all__, "get_size", "grayscale_to_rgb", "horizontal_flip", "to_dtype", "to_dtype_image",
    "to_image", "vertical_flip",
]  # fmt: skip

Function = Callable[..., Any]


def _moved_mask(move: Function, mask: Tensor, arguments: dict[str, Any]) -> Tensor:
    if "interpolation" in arguments:
        mode = _geometry.mode_of(move.__name__, arguments["interpolation"])
        is_kept = move.__name__ == "resize" and mode.value == "nearest-exact"
        arguments = arguments | {"interpolation": mode if is_kept else NEAREST}
    if not mask.shape[:-2].numel():  # A picture with no objects has no masks.
        size = move(mask.new_zeros(1, *mask.shape[-2:]), **arguments).shape[-2:]
        return mask.new_zeros(*mask.shape[:-2], *size)
    is_wide = mask.dtype.itemsize >= 4 and not (mask.is_floating_point() or mask.is_meta)
    is_rounded = is_wide and mask.numel() and mask.abs().max() > 2**24  # In float32, that is.
    planes = mask.double() if is_rounded else mask
    moved = move(planes[None], **arguments)[0] if mask.ndim < 3 else move(planes, **arguments)
    return moved.to(mask.dtype)


def _by_kind(on_picture: Function, on_boxes: Function | None = None, unused: str = "") -> Function:
    """Extends a function to the kinds. Only one with `on_boxes` takes masks and boxes.

    That gets the arguments by name, but for the `unused` ones, which concern pixels.
    """
    signature = inspect.signature(on_picture)
    first = next(iter(signature.parameters))

    @functools.wraps(on_picture)
    def function(*args: Any, **kwargs: Any) -> Any:
        if not args:
            args = (kwargs.pop("inpt" if "inpt" in kwargs else first),)
        if not isinstance(inpt := args[0], TVTensor):
            return on_picture(*args, **kwargs)
        plain = inpt.as_subclass(Tensor)
        if not isinstance(inpt, Mask | BoundingBoxes):
            result = on_picture(plain, *args[1:], **kwargs)
            if isinstance(result, tuple):
                return tuple(wrap(x, like=inpt) for x in result)
            return wrap(result, like=inpt)
        if on_boxes is None:
            raise TypeError(f"{on_picture.__name__}: expected a picture, got {type(inpt).__name__}")
        (call := signature.bind(*args, **kwargs)).apply_defaults()
        given = {name: x for name, x in call.arguments.items() if name != first}
        if isinstance(inpt, BoundingBoxes):
            return on_boxes(inpt, **{k: x for k, x in given.items() if k not in unused.split()})
        return wrap(_moved_mask(on_picture, plain, given), like=inpt)

    function.__module__ = __name__
    return function


def resize(  # type: ignore[no-redef]
    inpt: Any,
    size: Ints,
    interpolation: Interpolation | str = BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Any:
    """Resize. Unlike the older function, it clips bytes after each axis, as Pillow does."""
    mode = _geometry.mode_of("resize", interpolation)
    is_bytes = isinstance(inpt, Tensor) and inpt.dtype is uint8
    if not is_bytes or mode.value not in ("bilinear", "bicubic", "lanczos"):
        return older.resize(inpt, size, mode, max_size, antialias)
    if (new := _geometry.new_size(inpt, size, max_size)) == inpt.shape[-2:]:
        return inpt
    batch = inpt.reshape(-1, *_conversion.dimensions("resize", inpt))
    result = F.interpolate(batch, new, mode=mode.value, antialias=bool(antialias))
    return result.reshape(*inpt.shape[:-2], *new)


def resized_crop(  # type: ignore[no-redef]
    inpt: Any,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Ints,
    interpolation: Interpolation = BILINEAR,
    antialias: bool | None = True,
) -> Any:
    """`crop`, and then `resize`."""
    if not isinstance(inpt, Tensor):
        return older.resized_crop(inpt, top, left, height, width, size, interpolation, antialias)
    return resize(crop(inpt, top, left, height, width), size, interpolation, None, antialias)


def grayscale_to_rgb(inpt: Any) -> Any:
    """Repeat a lone channel three times."""
    if not isinstance(inpt, Tensor):
        return inpt.convert("RGB")
    return inpt if inpt.shape[-3] >= 3 else inpt.repeat_interleave(3, -3)


def to_image(inpt: Any) -> tv_tensors.Image:
    """A picture or a (height, width, channels) array as an `Image`, with its levels as they are."""
    is_array = isinstance(inpt, np.ndarray)
    return tv_tensors.Image(_conversion.channels_first("to_image", inpt) if is_array else inpt)


def to_dtype(inpt: Tensor, dtype: DType = float32, scale: bool = False) -> Tensor:
    """Change the dtype. With `scale`, a picture's levels are brought to that dtype's range."""
    if scale and not isinstance(inpt, Mask | BoundingBoxes):
        return convert_image_dtype(inpt, dtype)
    return inpt.to(dtype)


def get_size(inpt: Any) -> list[int]:
    """[height, width]."""
    is_boxes = isinstance(inpt, BoundingBoxes)
    return list(inpt.canvas_size if is_boxes else _conversion.dimensions("get_size", inpt)[1:])


resize = _by_kind(resize, _boxes.resize, "interpolation antialias")
crop = _by_kind(older.crop, _boxes.crop)
center_crop = _by_kind(older.center_crop, _boxes.center_crop)
pad = _by_kind(older.pad, _boxes.pad, "fill")
hflip = horizontal_flip = _by_kind(older.hflip, _boxes.hflip)
vflip = vertical_flip = _by_kind(older.vflip, _boxes.vflip)
affine = _by_kind(older.affine, _boxes.affine, "interpolation fill")
rotate = _by_kind(older.rotate, _boxes.rotate, "interpolation fill")
perspective = _by_kind(older.perspective, _boxes.perspective, "interpolation fill")
convert_image_dtype = _by_kind(older.convert_image_dtype)
grayscale_to_rgb = _by_kind(grayscale_to_rgb)
to_dtype_image = to_dtype

_OF_PICTURES_ONLY = """
    adjust_brightness adjust_contrast adjust_gamma adjust_hue adjust_saturation adjust_sharpness
    autocontrast equalize erase five_crop gaussian_blur invert normalize posterize rgb_to_grayscale
    solarize ten_crop to_grayscale
"""
globals().update({name: _by_kind(getattr(older, name)) for name in _OF_PICTURES_ONLY.split()})
