"""Lending a tensor's elements to NumPy, to Python functions and to native code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow._core import dialect
from rillflow._core.annotations import Tensor
from rillflow._core.dispatch.operator import METHOD, operator
from rillflow._core.modes import modes
from rillflow._ops.creation.data import as_tensor, elements, tolist


@operator(METHOD)
def numpy(input: Tensor, *, force: bool = False) -> np.ndarray:
    """An array that shares the tensor's memory. Autograd does not see writes to it.

    As in OneFlow, the tensor may require gradients. Only a GPU's needs `force`, which copies it.
    For a global tensor every rank must call it, and gets the whole value, also from GPUs.
    """
    if input._spec.device.type == "cuda":
        if not (force or input.is_global or dialect.current().numpy_copies_from_gpu):
            raise TypeError(f"NumPy cannot share the memory of {input.device}; use .cpu() first")
        input = input.detach().cpu()
    if input.is_meta or not input.dtype._in_numpy:
        raise TypeError(
            f"NumPy cannot hold {input.dtype} on device '{input.device}'; convert it with .to()"
        )
    if modes.tracer is not None:
        return elements(input).copy()
    if modes.on_graph_break is not None:
        modes.on_graph_break()
    plain = input._spec.to_plain(input)
    plain._storage.export()
    return plain._array().view()


@operator(METHOD)
def __array__(input: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.array(numpy(input), dtype, copy=copy)


@operator(METHOD)
def __array_wrap__(input: Tensor, array: np.ndarray, *context: Any) -> Tensor:
    return as_tensor(array)


@operator(METHOD)
def apply_(input: Tensor, callable: Callable[[Any], Any]) -> Tensor:
    """Replace each element by a Python function's value for it. This is slow."""
    if input.requires_grad:
        raise RuntimeError("the tensor requires gradients; use .detach()")
    values = input.new_tensor([callable(value) for value in tolist(input.reshape(-1))])
    return input.copy_(values.view(input.shape))


@operator(METHOD)
def map_(input: Tensor, tensor: Tensor, callable: Callable[[Any, Any], Any]) -> Tensor:
    """`apply_` for a function of two elements, the second from `tensor`, broadcast."""
    others = iter(tolist(tensor.expand(input.shape).reshape(-1)))
    return apply_(input, lambda value: callable(value, next(others)))


@operator(METHOD)
def is_view(input: Tensor) -> bool:
    """OneFlow's test of whether the tensor is a view of another."""
    return input._base is not None


@operator(METHOD, aliases=["const_data_ptr"])
def data_ptr(input: Tensor) -> int:
    """The address of the first element, or 0 if there is none."""
    input = input._spec.stored(input)
    if input.is_meta or not input.numel():
        return 0
    input._storage.export()
    array: Any = input._array()
    return input._spec.device._backend.address(array)
