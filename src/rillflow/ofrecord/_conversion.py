"""Between tensors and tensor buffers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from rillflow._core.annotations import DType, Shape, Tensor
from rillflow._core.checks import (
    as_int,
    as_ints,
    as_number,
    check_fits,
    check_not_negative,
    describe,
)
from rillflow._core.dispatch.errors import reporting
from rillflow._core.dtype import as_dtype, float32
from rillflow._core.sbp import Split
from rillflow._distributed.placement import BROADCAST
from rillflow.ofrecord import _host
from rillflow.ofrecord._buffer import TensorBuffer, checked


def as_shape(name: str, value: Sequence[int]) -> Shape:
    check_not_negative(name, shape := as_ints(name, value), ValueError)
    return shape


def _copy(target: np.ndarray, element: np.ndarray) -> None:
    if (element.shape, element.dtype) != (target.shape, target.dtype):
        raise RuntimeError(
            f"an element must be {target.dtype} of shape {target.shape}, but is {element.dtype} of"
            f" shape {element.shape}"
        )
    target[...] = element


@reporting
def tensor_to_tensor_buffer(x: Tensor, instance_dims: int) -> TensorBuffer:
    """A buffer whose elements are copies of a tensor's last dimensions. It has no gradient.

    >>> flow.tensor_to_tensor_buffer(flow.ones(2, 3, 4), instance_dims=2).shape
    rillflow.Size([2])
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not {describe(x)}")
    if not 0 < (outer := x.ndim - as_int("instance_dims", instance_dims)) <= x.ndim:
        raise ValueError(f"instance_dims must be from 0 to {x.ndim - 1}, got {instance_dims}")
    shape, sharding = tuple(x.shape), None
    if x.is_global:
        sbp = [one if isinstance(one, Split) and one.dim < outer else BROADCAST for one in x.sbp]
        x, sharding = x.to_global(sbp=sbp), x.placement._sharding(sbp)

    def split(array: np.ndarray) -> list[np.ndarray]:
        return [array[(*index, ...)] for index in np.ndindex(array.shape[:outer])]

    return TensorBuffer(_host.call("tensor_to_tensor_buffer", split, x), shape[:outer], sharding)


@reporting
def tensor_buffer_to_tensor(x: TensorBuffer, dtype: DType, instance_shape: Sequence[int]) -> Tensor:
    """A buffer's elements, stacked. All must have this dtype and this shape."""
    shape = as_shape("instance_shape", instance_shape)
    return checked("x", x)._dense("tensor_buffer_to_tensor", _copy, shape, as_dtype(dtype))


def _copy_element(index: int, target: np.ndarray, elements: list[np.ndarray]) -> None:
    element = elements[index]
    _copy(target, element.reshape(target.shape) if element.size == target.size else element)


@reporting
def tensor_buffer_to_list_of_tensors(
    tensor: TensorBuffer, out_shapes: Sequence[Sequence[int]], out_dtypes: Sequence[DType]
) -> list[Tensor]:
    """A tensor for each element of a local buffer, which must have the size and the dtype given."""
    if checked("tensor", tensor).is_global:
        raise RuntimeError("the buffer must be local; to_local() gives this rank's elements")
    if not len(out_shapes) == len(out_dtypes) == (count := math.prod(tensor.shape)):
        raise ValueError(
            f"out_shapes and out_dtypes must have an entry for each of the {count} elements, got"
            f" {len(out_shapes)} and {len(out_dtypes)}"
        )
    return [
        _host.tensor(
            "tensor_buffer_to_list_of_tensors",
            functools.partial(_copy_element, i),
            [tensor._items],
            as_shape("out_shapes", shape),
            as_dtype(dtype),
            None,
        )
        for i, (shape, dtype) in enumerate(zip(out_shapes, out_dtypes, strict=True))
    ]


@reporting
def gen_tensor_buffer(
    shape: Sequence[int],
    shape_list: Sequence[Sequence[int]],
    value_list: Sequence[float],
    data_type: DType = float32,
    dynamic_out: bool = False,
) -> TensorBuffer:
    """A buffer of arrays that are each full of one value. `dynamic_out` is refused."""
    if dynamic_out:
        raise NotImplementedError("dynamic_out must be False: a buffer's own shape is fixed")
    if not (outer := as_shape("shape", shape)):
        raise ValueError("shape must have at least 1 dimension")
    if not len(shape_list) == len(value_list) == math.prod(outer):
        raise ValueError(
            f"shape_list and value_list must have an entry for each element of shape {outer}, got"
            f" {len(shape_list)} and {len(value_list)}"
        )
    dtype, items = as_dtype(data_type), []
    for size, value in zip(shape_list, value_list, strict=True):
        check_fits("value", number := as_number("value_list", value), dtype)
        items.append(np.full(as_shape("shape_list", size), np.array(number).astype(dtype._numpy)))
    return TensorBuffer(items, outer)
