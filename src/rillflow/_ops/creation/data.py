"""Tensors from Python's and NumPy's data, and their elements as Python's values."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping
from typing import Any, SupportsFloat, Unpack

import numpy as np

from rillflow._core.annotations import DeviceLike, DType, Tensor
from rillflow._core.checks import describe
from rillflow._core.device import CPU, usable_device
from rillflow._core.dialect import qualified
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dtype import Kind, from_numpy_dtype, int64, promote_types, uint64
from rillflow._core.modes import modes
from rillflow._core.promotion import NUMBER_TYPES, number_dtype
from rillflow._core.spec import MAX_RANK, make_spec
from rillflow._core.storage import Storage
from rillflow._core.tensor import adopt, assemble
from rillflow._ops.creation.factories import Options, Request


def elements(input: Tensor) -> np.ndarray:
    """A tensor's elements for reading at once. Unlike `numpy()`, this leaves its layout private."""
    if input.is_meta:
        raise RuntimeError("a meta tensor has no elements to read")
    array = input._array() if modes.tracer is None else modes.tracer.elements(input)
    backend = input._spec.device._backend
    return backend.to_host(array) if backend.has_device_memory else array


def _is_shareable(array: np.ndarray) -> bool:
    steps = [stride for size, stride in zip(array.shape, array.strides, strict=True) if size > 1]
    return array.dtype.isnative and all(s >= 0 and s % (array.itemsize or 1) == 0 for s in steps)


@operator(FLOW)
def from_numpy(ndarray: np.ndarray) -> Tensor:
    """A tensor that shares an array's memory.

    >>> array = np.zeros(2)
    >>> shared = flow.from_numpy(array)
    >>> array[0] = 5
    >>> shared
    tensor([5., 0.], dtype=rillflow.float64)
    """
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"expected a NumPy array, got {describe(ndarray)}")
    dtype, array = from_numpy_dtype(ndarray.dtype), ndarray.view(np.ndarray)
    if not _is_shareable(array):
        raise ValueError(
            "to be shared, an array must have native byte order and strides that are whole,"
            f" non-negative numbers of elements; got {array.dtype.str} with strides"
            f" {array.strides}. {qualified('tensor')}() copies any array"
        )
    strides = tuple(abs(stride) // dtype.itemsize for stride in array.strides)
    spec = whole = make_spec(array.shape, dtype, CPU, strides)
    if not spec.is_dense:  # The storage must also cover the gaps.
        whole = spec.new((spec.span // dtype.itemsize,))
        opaque = array.view(f"V{dtype.itemsize}")
        memory = np.lib.stride_tricks.as_strided(opaque, whole.shape, whole.byte_strides)
        array = memory.view(array.dtype)
    return assemble(spec, Storage(array, whole, exported=True), 0, [0])


def _plain(data: Any, found: set[DType], depth: int = 0) -> Any:
    """Nested data as lists, arrays and numbers. The dtypes that occur are added to `found`."""
    if isinstance(data, Tensor):
        if data.numel() != 1:
            raise ValueError(
                f"a tensor inside data must have one element, got shape {data._spec.shape};"
                " stack() joins tensors"
            )
        found.add(data.dtype)
        return data.item()
    if isinstance(data, np.ndarray | np.generic):
        found.add(from_numpy_dtype(data.dtype))
        return data
    if isinstance(data, NUMBER_TYPES):
        found.add(number_dtype(type(data)))
        return data
    if isinstance(data, numbers.Number) and isinstance(data, SupportsFloat):  # Such as a Fraction.
        return _plain(float(data), found)
    is_text = isinstance(data, str | bytes)
    if is_text or isinstance(data, Mapping) or not _is_sequence(data):
        raise (TypeError if is_text else RuntimeError)(
            f"data must be numbers, arrays, tensors or sequences of them, not {describe(data)}"
        )
    if depth == MAX_RANK:
        raise ValueError(f"data must be nested at most {MAX_RANK} deep")
    items = list(data)
    if (types := set(map(type, items))).issubset(NUMBER_TYPES):
        found.update(map(number_dtype, types))
        return items
    return [_plain(item, found, depth + 1) for item in items]


def _is_sequence(data: object) -> bool:
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def _array_of(plain: Any, natural: DType | None, wanted: DType) -> np.ndarray:
    """A fresh array that holds the data without loss, as far as `wanted` can show any."""
    exact = (np.uint64 if wanted is uint64 else np.int64) if natural is int64 else None
    try:
        array = np.array(plain, exact, order="C")
    except ValueError:
        raise ValueError("data must be rectangular, but its rows differ in size") from None
    except OverflowError:
        array = np.array(plain, object)
    if array.dtype != object:
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if wanted._kind is Kind.INTEGER:
        raise ValueError("data has an integer that does not fit in 64 bits")
    return array.astype(np.complex128 if wanted.is_complex else np.float64)


def _from_data(data: Any, options: Options, model: Tensor | None = None) -> Tensor:
    if isinstance(data, Tensor):
        request = Request(options, data if model is None else model)
        return request.finish(data.detach().to(request.device, request.dtype, copy=True))
    found: set[DType] = set()
    plain = _plain(data, found)
    natural = functools.reduce(promote_types, found) if found else None
    request = Request(options, model, natural if model is None else None)
    array = _array_of(plain, natural, request.dtype)
    if not isinstance(data, np.ndarray | np.generic):
        _check_representable(array, request.dtype)
    raw = adopt(array, make_spec(array.shape, from_numpy_dtype(array.dtype)))
    if modes.tracer is not None:
        modes.tracer.constant(raw)
    return request.finish(request.device._from_data(raw).to(request.device, request.dtype))


def _check_representable(array: np.ndarray, dtype: DType) -> None:
    if array.dtype.kind == "c" and Kind.BOOL < dtype._kind < Kind.COMPLEX:
        raise TypeError(f"complex data does not fit in {dtype}")
    if dtype._kind is Kind.INTEGER and array.size and array.dtype != dtype._numpy:
        limits = np.iinfo(dtype._numpy)
        low, high = array.min().item(), array.max().item()
        if not (limits.min or -limits.max) - 1 < low <= high < limits.max + 1:
            raise RuntimeError(f"data from {low} to {high} does not fit in {dtype}")


@operator(FLOW)
def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """A new tensor with a copy of `data`: a number, an array, a tensor or nested sequences.

    >>> flow.tensor([[1, 2], [3, 4.5]])
    tensor([[1.0000, 2.0000],
            [3.0000, 4.5000]])
    """
    return _from_data(data, options)


@operator(METHOD)
def new_tensor(input: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """`rillflow.tensor`, with this tensor's dtype and device."""
    return _from_data(data, options, input)


@operator(FLOW)
def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike | None = None) -> Tensor:
    """`data` as a tensor, sharing its memory and history where that is possible."""
    if isinstance(data, np.ndarray) and _is_shareable(data):
        return from_numpy(data).to(usable_device(device), dtype)
    if isinstance(data, Tensor):
        return data.to(device, dtype)
    return _from_data(data, {"dtype": dtype, "device": device})


@operator(METHOD)
def tolist(input: Tensor) -> Any:
    """The elements as nested Python lists."""
    return elements(input if input.dtype._in_numpy else input.detach().float()).tolist()


@operator(METHOD)
def item(input: Tensor) -> Any:
    """The only element, as a Python number."""
    if input._spec.numel != 1:
        raise RuntimeError(
            f"the tensor must have exactly one element, got shape {input._spec.shape}"
        )
    return elements(input).item()


def host_number(input: Tensor) -> Any:
    """`item`, for a counter that a graph can read before each run."""
    return item(input) if modes.tracer is None else modes.tracer.number(input)
