"""Tensors that say what they hold, so that `transforms.v2` moves each with the picture.

Operators give plain tensors, but for `clone`, `detach`, `to`, `pin_memory` and `requires_grad_`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import PIL.Image

from rillflow import as_tensor
from rillflow._core.checks import check_choice
from rillflow._core.dispatch.overrides import DisableTorchFunctionSubclass
from rillflow._core.tensor import Tensor
from rillflow.vision.transforms._conversion import pil_to_tensor

__all__ = ["BoundingBoxFormat", "BoundingBoxes", "Image", "Mask", "TVTensor", "Video", "wrap"]

T = TypeVar("T", bound="TVTensor")

_KEEPING = Tensor.clone, Tensor.detach, Tensor.to, Tensor.pin_memory, Tensor.requires_grad_


class TVTensor(Tensor):
    """The base of the kinds. It shares the memory of a tensor that it is given."""

    def __new__(
        cls, data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool | None = None
    ) -> Self:
        data = pil_to_tensor(data) if isinstance(data, PIL.Image.Image) else data
        tensor = as_tensor(data, dtype=dtype, device=device)
        if requires_grad is not None:
            tensor.requires_grad_(requires_grad)
        return cast(Self, cls._checked(tensor).as_subclass(cls))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def _checked(cls, tensor: Tensor) -> Tensor:
        return tensor

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            if func in _KEEPING and isinstance(args[0], TVTensor):
                return result if result is args[0] else wrap(result, like=args[0])
            return result.as_subclass(Tensor) if isinstance(result, TVTensor) else result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.detach().clone().requires_grad_(self.requires_grad)


class Image(TVTensor):
    """A picture of (..., channels, height, width)."""

    @classmethod
    def _checked(cls, tensor: Tensor) -> Tensor:
        if tensor.ndim < 2:
            raise ValueError(f"Image: data needs a height and a width, got {tensor.shape}")
        return tensor[None] if tensor.ndim == 2 else tensor


class Video(TVTensor):
    """Frames, as (..., frames, channels, height, width)."""

    @classmethod
    def _checked(cls, tensor: Tensor) -> Tensor:
        if tensor.ndim < 4:
            raise ValueError(f"Video: data needs at least 4 dimensions, got {tensor.shape}")
        return tensor


class Mask(TVTensor):
    """A class or a flag for each pixel, as (..., height, width). Its values are never blended."""


class BoundingBoxFormat(enum.Enum):
    """Two corners, a corner and the size, or the centre and the size."""

    XYXY = "XYXY"
    XYWH = "XYWH"
    CXCYWH = "CXCYWH"


class BoundingBoxes(TVTensor):
    """Rows of four numbers, in a picture whose `canvas_size` is (height, width).

    Transforms keep them inside the picture, unless `clamping_mode` is None.
    """

    format: BoundingBoxFormat
    canvas_size: tuple[int, int]
    clamping_mode: str | None

    def __new__(
        cls,
        data: Any,
        *,
        format: BoundingBoxFormat | str,
        canvas_size: tuple[int, int],
        clamping_mode: str | None = "soft",
        **options: Any,
    ) -> Self:
        name = format.upper() if isinstance(format, str) else format.name
        check_choice("BoundingBoxes: format", name, BoundingBoxFormat.__members__)
        check_choice("BoundingBoxes: clamping_mode", clamping_mode, ("soft", "hard", None))
        self = super().__new__(cls, data, **options)
        self.format, self.canvas_size = BoundingBoxFormat[name], canvas_size
        self.clamping_mode = clamping_mode
        return self

    @classmethod
    def _checked(cls, tensor: Tensor) -> Tensor:
        if tensor.ndim not in (1, 2) or (tensor.numel() and tensor.shape[-1] != 4):
            raise ValueError(f"BoundingBoxes: data must be rows of 4 numbers, got {tensor.shape}")
        return tensor.reshape(-1, 4) if tensor.numel() else tensor.reshape(0, 4)


def wrap(wrappee: Tensor, *, like: T, **kwargs: Any) -> T:
    """A tensor as the kind of `like`, with its attributes, but for those that `kwargs` give."""
    if unknown := kwargs.keys() - vars(like).keys():
        raise TypeError(f"wrap: a {type(like).__name__} has no {', '.join(sorted(unknown))}")
    if isinstance(format := kwargs.get("format"), str):
        kwargs["format"] = BoundingBoxFormat[format.upper()]
    result = cast(T, wrappee.as_subclass(type(like)))
    vars(result).update(vars(like) | kwargs)
    return result
