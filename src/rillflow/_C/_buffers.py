"""Tensor buffers. They are `ofrecord`'s, which lies above this layer and loads when it is used."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rillflow import _lazy
from rillflow._C._registry import low_level
from rillflow._core.annotations import DType, Tensor
from rillflow._core.dtype import float32

_HOME = "rillflow.ofrecord"


@low_level
def tensor_to_tensor_buffer(input: Tensor, instance_dims: int) -> Any:
    """A buffer whose elements are copies of a tensor's last dimensions."""
    return _lazy.module(_HOME).tensor_to_tensor_buffer(input, instance_dims)


@low_level
def tensor_buffer_to_tensor(input: Any, instance_shape: Sequence[int], dtype: DType) -> Tensor:
    """A buffer's elements, stacked. The public function has the last two arguments swapped."""
    return _lazy.module(_HOME).tensor_buffer_to_tensor(input, dtype, instance_shape)


@low_level
def gen_tensor_buffer(
    shape: Sequence[int],
    shape_list: Sequence[Sequence[int]],
    value_list: Sequence[float],
    data_type: DType = float32,
    dynamic_out: bool = False,
) -> Any:
    """A buffer of arrays that are each full of one value."""
    arguments = shape, shape_list, value_list, data_type, dynamic_out
    return _lazy.module(_HOME).gen_tensor_buffer(*arguments)


@low_level
def image_flip(x: Any, flip_code: Tensor) -> Any:
    """Flips a buffer of pictures, as `nn.image.flip` does."""
    return _lazy.module("rillflow.nn.image").flip()(x, flip_code)
