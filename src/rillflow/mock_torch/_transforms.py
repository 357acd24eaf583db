"""The functions of torchvision's `transforms.v2` that are new, or differ from the older ones."""

from __future__ import annotations

from typing import Any

import rillflow as flow
from rillflow._core.tensor import Tensor
from rillflow.nn import functional as F

_PILLOW_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}


def to_dtype(inpt: Tensor, dtype: flow.dtype = flow.float32, scale: bool = False) -> Tensor:
    return flow.vision.transforms.v2.ToDtype(dtype, scale)(inpt)


def grayscale_to_rgb(inpt: Any) -> Any:
    if not isinstance(inpt, Tensor):
        return inpt.convert("RGB")
    return inpt if inpt.shape[-3] >= 3 else inpt.repeat_interleave(3, -3)


def resize(
    inpt: Any,
    size: Any,
    interpolation: Any = 2,  # Pillow's number for bilinear.
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Any:
    """Bytes saturate after each axis, as in Pillow. The older `resize` keeps them as floats."""
    older = flow.vision.transforms.functional.resize
    mode = _PILLOW_FILTERS.get(interpolation) or getattr(interpolation, "value", interpolation)
    is_bytes = isinstance(inpt, Tensor) and inpt.dtype is flow.uint8
    if not is_bytes or mode not in _PILLOW_FILTERS.values():
        return older(inpt, size, interpolation, max_size, antialias)
    shape = older(inpt.to("meta"), size, max_size=max_size).shape
    if shape == inpt.shape:
        return inpt
    batch = inpt.reshape(-1, 1, *inpt.shape[-2:])
    return F.interpolate(batch, shape[-2:], mode=mode, antialias=bool(antialias)).reshape(shape)
