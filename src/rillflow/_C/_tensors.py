"""Arithmetic, shapes, indexing and factories."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Sequence
from typing import Any

from rillflow import _operators as flow
from rillflow import linalg
from rillflow._C._registry import low_level
from rillflow._core.annotations import DeviceLike, DType, Ints, Number, Tensor
from rillflow._core.checks import as_ints, canonical_dim, check_choice, check_shape
from rillflow._core.dtype import int32
from rillflow._core.modes import modes, no_grad
from rillflow.nn import functional as F


@low_level
def add(input: Any, other: Any = None, *, alpha: Number = 1, inplace: bool = False) -> Tensor:
    """`input + alpha * other`, or the sum of a list of tensors."""
    if other is None and isinstance(input, list | tuple) and input:
        terms = [term if alpha == 1 else alpha * term for term in input[1:]]
        return functools.reduce(Tensor.add_ if inplace else flow.add, terms, input[0])
    return input.add_(other, alpha=alpha) if inplace else flow.add(input, other, alpha=alpha)


def _with_inplace(name: str, public: str, **fixed: Any) -> None:
    def compute(input: Any, other: Any, *, inplace: bool = False, **options: Any) -> Tensor:
        function = getattr(Tensor, f"{public}_") if inplace else getattr(flow, public)
        return function(input, other, **fixed, **options)

    compute.__doc__ = f"`{public}`, which writes to its input if `inplace`."
    low_level(compute, name)


for _name in "sub", "mul", "floor_divide", "fmod":
    _with_inplace(_name, _name)
_with_inplace("trunc_divide", "div", rounding_mode="trunc")


@low_level
def pow(input: Any, exponent: Any, *, inplace: bool = False) -> Tensor:
    """`input ** exponent`."""
    return input.pow_(exponent) if inplace else flow.pow(input, exponent)


@low_level
def noncontiguous_binary_op(
    lhs: Tensor, rhs: Tensor, op: str = "add", inplace: bool = False
) -> Tensor:
    """One of `add`, `sub`, `mul` and `div`, by name."""
    check_choice("op", op, ("add", "sub", "mul", "div"))
    return getattr(lhs, op + "_" * inplace)(rhs)


@low_level
def reciprocal_no_nan(x: Tensor) -> Tensor:
    """`1 / x`, but zero where `x` is."""
    return (x != 0) / x.masked_fill(x == 0, 1)


@low_level
def sqrt_square_sum(x: Tensor) -> Tensor:
    """The Euclidean norm of all elements."""
    return linalg.vector_norm(x)


@low_level
def batch_matmul(
    a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False, alpha: float = 1.0
) -> Tensor:
    """`bmm`."""
    return flow.bmm(a, b, transpose_a, transpose_b, alpha)


@low_level
def bias_add(x: Tensor, bias: Tensor, axis: int = 1) -> Tensor:
    """Add a vector along one dimension."""
    dim = canonical_dim(axis, x.ndim, "axis")
    check_shape("bias", bias, x.shape[dim : dim + 1])
    return x + bias.view(len(bias), *[1] * (x.ndim - dim - 1))


@low_level
def identity(x: Tensor) -> Tensor:
    """A copy."""
    return x.clone()


@low_level
def amp_white_identity(x: Tensor) -> Tensor:
    """A copy. OneFlow takes it as a hint to go on in half precision, which does nothing here."""
    return x.clone()


@low_level
def amp_black_identity(x: Tensor) -> Tensor:
    """A copy, in float32 if `x` has half precision and autocast is on."""
    return x.to(x._upcast().dtype if modes.autocast else x.dtype, copy=True)


@low_level
def cast(x: Tensor, dtype: DType, pin_memory: bool = False) -> Tensor:
    """`x.to(dtype)`."""
    return x.to(dtype).pin_memory() if pin_memory else x.to(dtype)


@low_level
def copy(
    x: Tensor, device: DeviceLike, device_id: int | None = None, pin_memory: bool = False
) -> Tensor:
    """A copy on a device."""
    moved = x.to(device if device_id is None else f"{device}:{device_id}", copy=True)
    return moved.pin_memory() if pin_memory else moved


@low_level
def transpose(
    input: Tensor, dim0: Any = None, dim1: int | None = None, *, perm: Ints | None = None
) -> Tensor:
    """`permute` by a sequence, or `transpose` of two dimensions."""
    if perm is not None and (dim0, dim1) != (None, None):
        raise TypeError("give perm or two dimensions, not both")
    return (
        input.permute(dim0 if perm is None else perm)
        if dim1 is None
        else input.transpose(dim0, dim1)
    )


@low_level
def reshape_like(x: Tensor, like: Tensor) -> Tensor:
    """`x` in the shape of another tensor."""
    return x.reshape(like.shape)


@low_level
def broadcast_like(x: Tensor, like: Tensor, broadcast_axes: Ints = ()) -> Tensor:
    """The top level's `broadcast_like`."""
    return flow.broadcast_like(x, like, as_ints("broadcast_axes", broadcast_axes) or None)


@low_level
def reduce_sum_like(x: Tensor, like: Tensor, axis: Ints) -> Tensor:
    """The sums over `axis`, in the shape of another tensor. No axis means no sum."""
    return (x.sum(axis) if as_ints("axis", axis) else x.clone()).reshape(like.shape)


@low_level
def split_like(x: Tensor, like: Sequence[Tensor], axis: int) -> tuple[Tensor, ...]:
    """Copies of parts that are as long as the given tensors are along `axis`."""
    return tuple(part.clone() for part in x.split([part.shape[axis] for part in like], axis))


@low_level
def unfold_tensor(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """`Tensor.unfold`."""
    return x.unfold(dimension, size, step)


def _window(x: Tensor, start: Ints, stop: Ints, step: Ints) -> Tensor:
    bounds = [as_ints(*pair) for pair in (("start", start), ("stop", stop), ("step", step))]
    if any(len(values) != x.ndim for values in bounds):
        raise RuntimeError(f"start, stop and step must have {x.ndim} values each, got {bounds}")
    return x[tuple(map(builtins.slice, *bounds))]


@low_level
def slice(
    x: Tensor, start: Ints, stop: Ints, step: Ints, enable_view_slice: bool | None = None
) -> Tensor:
    """A slice of every dimension. It is a copy unless `enable_view_slice`."""
    window = _window(x, start, stop, step)
    return window if enable_view_slice else window.clone()


@low_level
def slice_update(
    ref: Tensor, value: Tensor, start: Ints, stop: Ints, step: Ints, inplace: bool = False
) -> Tensor:
    """`ref` with `value` in place of a slice."""
    result = ref if inplace else ref.clone()
    _window(result, start, stop, step).copy_(value)
    return result


@low_level
def tensor_setitem(x: Tensor, index: Any, value: Tensor) -> None:
    """`x[index] = value`."""
    x[index] = value


@low_level
def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The slices along `axis` that `indices` names. Its dimensions take the place of that one."""
    dim = canonical_dim(axis, x.ndim, "axis")
    if x.ndim == 2 and dim == 0:
        return F.embedding(indices, x)
    picked = x.index_select(dim, indices.reshape(-1))
    return picked.reshape(x.shape[:dim] + indices.shape + x.shape[dim + 1 :])


@low_level
def unsorted_segment_sum(x: Tensor, segment_ids: Tensor, axis: int, num_segments: int) -> Tensor:
    """The transpose of `gather`: add each slice to the one that its id names."""
    dim = canonical_dim(axis, x.ndim, "axis")
    before, after = x.shape[:dim], x.shape[dim + segment_ids.ndim :]
    check_shape("segment_ids", segment_ids, x.shape[dim : dim + segment_ids.ndim])
    slices = x.reshape(*before, segment_ids.numel(), *after)
    return x.new_zeros(*before, num_segments, *after).index_add(dim, segment_ids.flatten(), slices)


@low_level
def unsorted_segment_sum_like(x: Tensor, segment_ids: Tensor, like: Tensor, axis: int) -> Tensor:
    """`unsorted_segment_sum`, into the shape of another tensor."""
    return unsorted_segment_sum(x, segment_ids, axis, like.shape[axis])


@low_level
def scatterndlike(like: Tensor, updates: Tensor, indices: Tensor) -> Tensor:
    """`scatter_nd`, into the shape of another tensor."""
    return flow.scatter_nd(indices, updates, like.shape)


@low_level
def tensor_scatter_nd_update(
    tensor: Tensor, indices: Tensor, updates: Tensor, inplace: bool = False
) -> Tensor:
    """The top level's `tensor_scatter_nd_update`."""
    result = flow.tensor_scatter_nd_update(tensor, indices, updates)
    return tensor.copy_(result) if inplace else result


def _scattering(name: str) -> None:
    def scatter(input: Tensor, *args: Any, inplace: bool = False, **kwargs: Any) -> Tensor:
        return getattr(input, name + "_" * inplace)(*args, **kwargs)

    scatter.__doc__ = f"`Tensor.{name}`, which writes to its input if `inplace`."
    low_level(scatter, name)


_scattering("scatter")
_scattering("scatter_add")


@low_level
def arg_sort(x: Tensor, direction: str) -> Tensor:
    """The int32 positions that sort the last dimension, "ASCENDING" or "DESCENDING"."""
    check_choice("direction", direction, ("ASCENDING", "DESCENDING"))
    return x.argsort(dim=-1, descending=direction == "DESCENDING").to(int32)


@low_level
def isclose(
    input: Tensor, other: Tensor, atol: float = 1e-8, rtol: float = 1e-5, equal_nan: bool = False
) -> Tensor:
    """The top level's `isclose`, with `atol` first."""
    return flow.isclose(input, other, rtol=rtol, atol=atol, equal_nan=equal_nan)


@low_level
def allclose(
    input: Tensor, other: Tensor, atol: float = 1e-8, rtol: float = 1e-5, equal_nan: bool = False
) -> bool:
    """The top level's `allclose`, with `atol` first."""
    return flow.allclose(input, other, rtol=rtol, atol=atol, equal_nan=equal_nan)


@low_level
def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """The top level's `einsum`."""
    return flow.einsum(equation, *operands)


@low_level
def tensordot(a: Tensor, b: Tensor, dims: Any, dims_b: Ints | None = None) -> Tensor:
    """The top level's `tensordot`, which may be given each tensor's dimensions apart."""
    return flow.tensordot(a, b, dims if dims_b is None else (dims, dims_b))


def _constant(shape: Ints, value: Any, **options: Any) -> Tensor:
    """`full`."""
    return flow.full(shape, value, **options)


for _name in "constant", "tensor_constant", "global_constant", "global_tensor_constant":
    low_level(_constant, _name)


@low_level
def eye_(x: Tensor) -> Tensor:
    """Make a matrix the identity."""
    x.zero_().diagonal().fill_(1)
    return x


@low_level
def new_zeros(x: Tensor, size: Ints | None = None, *args: Any, **options: Any) -> Tensor:
    """`x.new_zeros`. By default the result has the shape of `x`."""
    return x.new_zeros(x.shape if size is None else size, **_by_name(args), **options)


@low_level
def new_empty(x: Tensor, size: Ints, *args: Any, **options: Any) -> Tensor:
    """`x.new_empty`."""
    return x.new_empty(size, **_by_name(args), **options)


@low_level
def new_full(x: Tensor, size: Ints, fill_value: Number, *args: Any, **options: Any) -> Tensor:
    """`x.new_full`."""
    return x.new_full(size, fill_value, **_by_name(args), **options)


def _by_name(options: Sequence[Any]) -> dict[str, Any]:
    names = "dtype", "device", "placement", "sbp", "requires_grad"
    if len(options) > len(names):
        raise TypeError(f"only {', '.join(names)} may follow, got {len(options)} more arguments")
    return dict(zip(names, options, strict=False))


@low_level
def multi_tensor_yolov5_weight_update(
    model: Sequence[Tensor], model_update: Sequence[Tensor], d: float
) -> None:
    """A step of moving averages: each of `model` keeps the share `d` of itself."""
    with no_grad():
        for average, value in list(zip(model, model_update, strict=True)):
            average.lerp_(value, 1 - d)
