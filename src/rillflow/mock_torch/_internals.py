"""Functions that libraries call and rillflow does not publish, in terms of public ones."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import rillflow as flow
from rillflow._core.tensor import Tensor
from rillflow.nn import functional as F

_PILLOW_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}


def foreach(method: str) -> Callable[..., Any]:
    """A tensor method over a list. Arguments that are lists give an item to each call."""

    def apply(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        if not isinstance(tensors, list | tuple):  # A number to the power of each tensor.
            return tuple(getattr(flow, method)(tensors, other) for other in args[0])
        columns = [a if isinstance(a, list | tuple) else [a] * len(tensors) for a in args]
        if any(len(column) != len(tensors) for column in columns):
            lengths = [len(tensors), *map(len, columns)]
            raise RuntimeError(f"_foreach_{method}: the lists must be equally long, got {lengths}")
        results = tuple(
            _call(method, *row, **kwargs) for row in zip(tensors, *columns, strict=True)
        )
        return tensors if method.endswith("_") else results

    return apply


def _call(method: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if method.startswith("addc") and len(args) == 3:
        args, kwargs = args[:-1], {"value": args[-1]}
    if method == "norm" and "ord" in kwargs:
        kwargs["p"] = kwargs.pop("ord")
    # These take numbers too, and have in-place forms, which the methods of their names do not.
    method = method.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    return getattr(tensor, method)(*args, **kwargs)


def softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: Any) -> Tensor:
    return (output * (grad_output - (grad_output * output).sum(dim, keepdim=True))).to(input_dtype)


def masked_mean(
    input: Tensor, dim: Any = None, *, keepdim: bool = False, mask: Tensor | None = None
) -> Tensor:
    chosen = flow.ones_like(input, dtype=flow.bool) if mask is None else mask.expand_as(input)
    return flow.where(chosen, input, 0).sum(dim, keepdim) / chosen.sum(dim, keepdim)


def masked_var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    *,
    keepdim: bool = False,
    mask: Tensor | None = None,
) -> Tensor:
    chosen = flow.ones_like(input, dtype=flow.bool) if mask is None else mask.expand_as(input)
    deviations = flow.where(chosen, input - masked_mean(input, dim, keepdim=True, mask=mask), 0)
    freedom = (chosen.sum(dim, keepdim) - int(unbiased)).clamp_min(0)
    return deviations.square().sum(dim, keepdim) / freedom


def accelerator(check_available: bool = False) -> flow.device:
    return flow.device("cuda" if flow.cuda.is_available() else "cpu")


def device_module(device: Any = None) -> Any:
    return getattr(flow, (accelerator() if device is None else flow.device(device)).type)


def hub_home() -> str:
    return os.path.dirname(flow.hub.get_dir())


def with_grad_if_differentiable(step: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates an optimizer's `step`."""

    @functools.wraps(step)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        with flow.set_grad_enabled(self.defaults["differentiable"]):
            return step(self, *args, **kwargs)

    return wrapped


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
