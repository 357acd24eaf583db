"""Tensors from Python's and NumPy's data, and their elements as Python's values."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat, Unpack

import numpy as np

from rillflow._core.annotations import DeviceLike, DType, Shape, Spec, Tensor
from rillflow._core.checks import describe
from rillflow._core.device import CPU, META, usable_device
from rillflow._core.dialect import qualified
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dispatch.plans import Plans
from rillflow._core.dtype import Kind, from_numpy_dtype, int64, promote_types, uint64
from rillflow._core.modes import modes
from rillflow._core.promotion import NUMBER_TYPES, number_dtype
from rillflow._core.pytree import tree_leaves
from rillflow._core.sizes import SYMBOLIC
from rillflow._core.spec import MAX_RANK, make_spec
from rillflow._core.storage import Storage
from rillflow._core.tensor import adopt, assemble
from rillflow._ops.creation.factories import Options, Request, full, requested_dtype
from rillflow._ops.shape.shaping import stack

_NUMPY_DATA = (np.ndarray, np.generic)


def elements(input: Tensor) -> np.ndarray:
    """A tensor's elements for reading at once. Unlike `numpy()`, this leaves its layout private."""
    device = input._spec.device
    if device is META:
        raise RuntimeError("a meta tensor has no elements to read")
    if modes.on_graph_break is not None:
        modes.on_graph_break()
    array = input._array() if modes.tracer is None else modes.tracer.elements(input)
    if device is CPU or isinstance(array, np.ndarray):
        return array
    return device._local._backend.to_host(array)


@functools.lru_cache(maxsize=1024)
def _shared_specs(shape: Shape, strides: Shape, dtype: np.dtype) -> tuple[Spec, Spec] | None:
    """If an array can be shared: its spec, and that of a storage that also covers its gaps."""
    size = from_numpy_dtype(dtype).itemsize
    if not dtype.isnative or any(
        n > 1 and (s < 0 or s % size) for n, s in zip(shape, strides, strict=True)
    ):
        return None
    spec = make_spec(shape, from_numpy_dtype(dtype), CPU, tuple(abs(s) // size for s in strides))
    return spec, spec if spec.is_dense else spec.new((spec.span // size,))


@operator(FLOW, planned=False)
def from_numpy(ndarray: np.ndarray) -> Tensor:
    """A tensor that shares an array's memory.

    If the array is read-only, the tensor's first write moves it to a copy, with a warning.

    >>> array = np.zeros(2)
    >>> shared = flow.from_numpy(array)
    >>> array[0] = 5
    >>> shared
    tensor([5., 0.], dtype=rillflow.float64)
    """
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"expected a NumPy array, got {describe(ndarray)}")
    array = ndarray.view(np.ndarray)
    if (specs := _shared_specs(array.shape, array.strides, array.dtype)) is None:
        raise ValueError(
            "to be shared, an array must have native byte order and strides that are whole,"
            f" non-negative numbers of elements; got {array.dtype.str} with strides"
            f" {array.strides}. {qualified('tensor')}() copies any array"
        )
    spec, whole = specs
    if whole is not spec:
        opaque = array.view(f"V{array.itemsize}")
        memory = np.lib.stride_tricks.as_strided(opaque, whole.shape, whole.byte_strides)
        array = memory.view(array.dtype)
    return assemble(spec, Storage(array, whole, exported=True), 0, [0])


def _plain(data: Any, found: set[DType], depth: int = 0) -> Any:
    """Nested data as lists, arrays and numbers. The dtypes that occur are added to `found`."""
    if type(data) is not list and type(data) is not tuple:
        if (leaf := _plain_leaf(data, found)) is not None:
            return leaf
        data = list(data)
    if depth == MAX_RANK:
        raise ValueError(f"data must be nested at most {MAX_RANK} deep")
    if (types := set(map(type, data))).issubset(NUMBER_TYPES):
        found.update(map(number_dtype, types))
        return data
    return [_plain(item, found, depth + 1) for item in data]


def _plain_leaf(data: Any, found: set[DType]) -> Any:
    """A number or an array, or None for a sequence."""
    if isinstance(data, _NUMPY_DATA):
        found.add(from_numpy_dtype(data.dtype))
        return data
    if isinstance(data, NUMBER_TYPES):
        found.add(number_dtype(type(data)))
        return data
    if isinstance(data, Tensor):
        if data.numel() != 1:
            raise ValueError(
                f"a tensor inside data must have one element, got shape {data._spec.shape};"
                " stack() joins tensors"
            )
        found.add(data.dtype)
        return data.item()
    if isinstance(data, numbers.Number) and isinstance(data, SupportsFloat):  # Such as a Fraction.
        return _plain_leaf(float(data), found)
    is_text = isinstance(data, str | bytes)
    if is_text or isinstance(data, Mapping) or not _is_sequence(data):
        raise (TypeError if is_text else RuntimeError)(
            f"data must be numbers, arrays, tensors or sequences of them, not {describe(data)}"
        )
    return None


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
    if not array.dtype.hasobject:
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if wanted._kind is Kind.INTEGER:
        raise ValueError("data has an integer that does not fit in 64 bits")
    return array.astype(np.complex128 if wanted.is_complex else np.float64)


FOREIGN_ARRAYS: dict[str, Callable[[Any], Tensor]] = {}
"""By the attribute that marks another library's array on a device: a tensor in its memory."""


def shared_if_foreign(data: Any) -> Any:
    for attribute, share in () if isinstance(data, Tensor) else FOREIGN_ARRAYS.items():
        if hasattr(data, attribute):
            return share(data)
    return data


def _of_sizes(plain: Any, request: Request) -> Tensor:
    """Data with symbolic sizes in it is computed in each run of an exported program."""
    if isinstance(plain, list | tuple):
        return stack([_of_sizes(item, request) for item in plain])
    return full((), plain, dtype=request.dtype, device=request.device)


def _from_data(data: Any, options: Options, model: Tensor | None = None) -> Tensor:
    if isinstance(data := shared_if_foreign(data), Tensor):
        request = Request(options, data if model is None else model)
        return request.finish(data.detach().to(request.device, request.dtype, copy=True))
    found: set[DType] = set()
    plain = _plain(data, found)
    natural = functools.reduce(promote_types, found) if found else None
    dtype = requested_dtype(options, model, natural if model is None else None)
    if modes.tracer is not None and any(type(x) in SYMBOLIC for x in tree_leaves(plain)):
        request = Request(options, model, dtype)
        return request.finish(_of_sizes(plain, request))
    array = _array_of(plain, natural, dtype)
    if not isinstance(data, _NUMPY_DATA):
        _check_representable(array, dtype)
    raw = adopt(array, make_spec(array.shape, from_numpy_dtype(array.dtype)))
    if modes.tracer is not None:
        modes.tracer.constant(raw)
    return _as_requested.run((raw, dtype, model), options)


def _convert(args: Sequence[Any], options: Any) -> Tensor:
    raw, dtype, model = args
    request = Request(options, model, dtype)
    values = request.device._from_data(raw).to(request.device, dtype)
    return request.finish(values, for_each_example=False)


_as_requested = Plans("tensor", _convert)


def _check_representable(array: np.ndarray, dtype: DType) -> None:
    if array.dtype.kind == "c" and Kind.BOOL < dtype._kind < Kind.COMPLEX:
        raise TypeError(f"complex data does not fit in {dtype}")
    if dtype._kind is Kind.INTEGER and array.size and array.dtype != dtype._numpy:
        limits = np.iinfo(dtype._numpy)
        low, high = array.min().item(), array.max().item()
        if not (limits.min or -limits.max) - 1 < low <= high < limits.max + 1:
            raise RuntimeError(f"data from {low} to {high} does not fit in {dtype}")


@operator(FLOW, planned=False)
def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """A new tensor with a copy of `data`: a number, an array, a tensor or nested sequences.

    >>> flow.tensor([[1, 2], [3, 4.5]])
    tensor([[1.0000, 2.0000],
            [3.0000, 4.5000]])
    """
    return _from_data(data, options)


@operator(METHOD, planned=False)
def new_tensor(input: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """`rillflow.tensor`, with this tensor's dtype and device."""
    return _from_data(data, options, input)


@operator(FLOW, planned=False)
def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike | None = None) -> Tensor:
    """`data` as a tensor, sharing its memory and history where that is possible."""
    if isinstance(data, np.ndarray) and _shared_specs(data.shape, data.strides, data.dtype):
        shared, place = from_numpy(data), usable_device(device)
        return shared if place is CPU and dtype in (None, shared.dtype) else shared.to(place, dtype)
    if isinstance(data := shared_if_foreign(data), Tensor):
        return data.to(device, dtype)
    return _from_data(data, {"dtype": dtype, "device": device})


@operator(METHOD, planned=False)
def tolist(input: Tensor) -> Any:
    """The elements as nested Python lists."""
    return elements(input if input.dtype._in_numpy else input.detach().float()).tolist()


@operator(METHOD, planned=False)
def item(input: Tensor) -> Any:
    """The only element, as a Python number."""
    if input._spec.numel != 1:
        raise RuntimeError(
            f"the tensor must have exactly one element, got shape {input._spec.shape}"
        )
    return elements(input).item()


def host_number(input: Tensor) -> Any:
    """`item`, for a counter that a graph can read before each run."""
    return elements(input).item() if modes.tracer is None else modes.tracer.number(input)
