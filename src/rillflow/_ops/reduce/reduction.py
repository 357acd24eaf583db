"""Sums, means, extremes and truth over dimensions, and what all reductions share."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rillflow._core import sbp
from rillflow._core.annotations import DType, Ints, Shape, Spec, Tensor
from rillflow._core.checks import (
    ANY,
    FLOATING,
    INEXACT,
    REAL,
    OutOfRange,
    canonical_dims,
    check_kind,
    spread_ints,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, SPECIAL, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import Kind, as_dtype, bool_, int64, uint8
from rillflow._core.promotion import inexact
from rillflow._ops.index.indexing import gather_p
from rillflow._ops.pointwise.selection import where_p
from rillflow._ops.shape.views import detached_view


class ValuesAndIndices(NamedTuple):
    """Chosen elements, and where they were."""

    values: Tensor
    indices: Tensor


def reduced_dims(input: Tensor, dim: Ints | None) -> Shape:
    """The dimensions that `dim` names, in order. None and () name them all."""
    ndim = input._spec.ndim
    dims = () if dim is None else canonical_dims(dim, ndim)
    return tuple(sorted(dims)) if dims and ndim else tuple(range(ndim))


def reduced_shape(shape: Shape, dims: Shape, keepdim: bool) -> Shape:
    return tuple(1 if d in dims else n for d, n in enumerate(shape) if keepdim or d not in dims)


def reduced_count(input: Tensor, dims: Shape) -> int:
    return math.prod(input._spec.shape[d] for d in dims)


def kept(result: Tensor, x: Spec, dims: Shape) -> Tensor:
    """A reduction's result or gradient, shaped to broadcast against its operand."""
    return result.reshape(reduced_shape(x.shape, dims, keepdim=True))


def result_labels(x: Spec, dims: Shape, keepdim: bool) -> list[int | None]:
    return [None if d in dims else d for d in range(x.ndim) if keepdim or d not in dims]


def reduction_signatures(
    x: Spec, *, dims: Shape, keepdim: bool, **attrs: Any
) -> list[sbp.Signature]:
    """For a reduction that needs its dimensions whole."""
    return sbp.signatures([sbp.labels(x.ndim, dims)], result_labels(x, dims, keepdim))


def _sum_signatures(x: Spec, *, dims: Shape, keepdim: bool) -> list[sbp.Signature]:
    return sbp.signatures([sbp.labels(x.ndim)], result_labels(x, dims, keepdim), linear=[(0,)])


@primitive(
    grad=(lambda g, x_spec, dims: kept(g, x_spec, dims).expand(x_spec.shape),),
    sbp=_sum_signatures,
)
def sum_p(x: Spec, *, dims: Shape, keepdim: bool) -> Spec:
    check_kind("input", x.dtype, ANY)
    dtype = int64 if x.dtype._kind < Kind.FLOAT else x.dtype
    return x.new(reduced_shape(x.shape, dims, keepdim), dtype)


@operator(FLOW | METHOD)
def sum(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum over some dimensions, or all. Integers add up in int64. Long sums keep precision.

    >>> flow.arange(6).view(2, 3).sum(1)
    tensor([ 3, 12])
    """
    if dtype is None:
        return sum_p(input, dims=reduced_dims(input, dim), keepdim=bool(keepdim))
    return sum(input.to(as_dtype(dtype)), dim, keepdim).to(dtype)


@operator(METHOD)
def sum_to_size(input: Tensor, *size: Ints) -> Tensor:
    """Sum away the dimensions that broadcasting `size` to this tensor's shape would add."""
    shape, own = spread_ints("size", size), input._spec.shape
    extra = len(own) - len(shape)
    if extra < 0 or builtins.any(n not in (1, m) for n, m in zip(shape, own[extra:], strict=True)):
        raise RuntimeError(f"size {shape} does not broadcast to the input's shape, {own}")
    dims = *range(extra), *(d for d, n in enumerate(shape, extra) if n != own[d])
    if shape and not dims:  # No size at all means the sum, in which integers widen.
        return input
    total = sum_p(input, dims=dims, keepdim=len(dims) > extra)
    return total if total._spec.shape == shape else detached_view(total.view(shape))


def _decomposed_mean(x: Tensor, *, dims: Shape, keepdim: bool) -> Tensor:
    return (sum_p(x._upcast(), dims=dims, keepdim=keepdim) / reduced_count(x, dims)).to(x.dtype)


def _mean_grad(g: Tensor, x_spec: Spec, dims: Shape) -> Tensor:
    count = math.prod(x_spec.shape[d] for d in dims)
    return kept(g / count, x_spec, dims).expand(x_spec.shape)


@primitive(
    grad=(_mean_grad,),
    jvp=lambda t, dims, keepdim: mean_p(t[0], dims=dims, keepdim=keepdim),
    sbp=reduction_signatures,
    decompose=_decomposed_mean,
    decomposed_by=("sparse", "global", "traced"),
)
def mean_p(x: Spec, *, dims: Shape, keepdim: bool) -> Spec:
    """A primitive, since a sum in half precision could overflow before its division."""
    check_kind("input", x.dtype, INEXACT)
    return x.new(reduced_shape(x.shape, dims, keepdim))


@operator(FLOW | METHOD)
def mean(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The average over some dimensions, or all.

    >>> flow.tensor([1.0, 2.0]).mean()
    tensor(1.5000)
    """
    x = input if dtype is None else input.to(as_dtype(dtype))
    check_kind("input" if dtype is None else "dtype", x.dtype, INEXACT)
    return mean_p(x, dims=reduced_dims(x, dim), keepdim=bool(keepdim))


@operator(FLOW | METHOD)
def nansum(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum of the elements that are not NaN.

    >>> flow.tensor([1.0, float("nan"), 2.0]).nansum()
    tensor(3.)
    """
    check_kind("input", input.dtype, REAL)
    return sum(where_p(input.isnan(), False, input), dim, keepdim, dtype=dtype)


@operator(FLOW | METHOD)
def nanmean(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The average of the elements that are not NaN."""
    check_kind("input", input.dtype, FLOATING)
    x = input if dtype is None else input.to(as_dtype(dtype))
    check_kind("dtype", x.dtype, FLOATING)
    return (nansum(x._upcast(), dim, keepdim) / sum(~x.isnan(), dim, keepdim)).to(x.dtype)


@operator(FLOW | METHOD)
def count_nonzero(input: Tensor, dim: Ints | None = None) -> Tensor:
    """The number of non-zero elements over some dimensions, or all."""
    return sum(input.to(bool_), dim)


def check_not_empty(x: Spec, dims: Shape) -> None:
    if builtins.any(x.shape[d] == 0 for d in dims):
        raise OutOfRange(f"the reduced dimensions {dims} must not be empty, got shape {x.shape}")


def pick(x: Tensor, index: Tensor, dim: int, keepdim: bool) -> ValuesAndIndices:
    """The result of a reduction that chooses one element along `dim`, where `index` has size 1."""
    values = gather_p(x, index, dim=dim)
    if keepdim:
        return ValuesAndIndices(values, index)
    return ValuesAndIndices(detached_view(values.squeeze(dim)), detached_view(index.squeeze(dim)))


def _ties(x: Tensor, out: Tensor, dims: Shape) -> Tensor:
    extreme = kept(out, x._spec, dims)
    return (x == extreme) | (x.isnan() & extreme.isnan())


def _extreme_jvp(t: Sequence[Tensor], x: Tensor, out: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    chosen = _ties(x, out, dims)
    total = sum_p(t[0]._upcast().where(chosen, 0), dims=dims, keepdim=keepdim)
    return total / sum_p(chosen, dims=dims, keepdim=keepdim)


def _extreme_grad(g: Tensor, x: Tensor, out: Tensor, dims: Shape) -> Tensor:
    """Ties share the gradient equally."""
    chosen = _ties(x, out, dims)
    return kept(g, x._spec, dims)._upcast() / sum_p(chosen, dims=dims, keepdim=True) * chosen


@primitive(grad=(_extreme_grad,), sbp=reduction_signatures, jvp=_extreme_jvp)
def extreme_p(x: Spec, *, dims: Shape, keepdim: bool, largest: bool) -> Spec:
    check_kind("input", x.dtype, REAL)
    check_not_empty(x, dims)
    return x.new(reduced_shape(x.shape, dims, keepdim))


@primitive(
    sbp=reduction_signatures,
    decompose=lambda x, **attrs: sum_p(x, **attrs) > 0,
    decomposed_by=[
        "sparse",
        "global",
    ],  # Counts add up over ranks, so a split need not be gathered.
)
def any_p(x: Spec, *, dims: Shape, keepdim: bool) -> Spec:
    return x.new(reduced_shape(x.shape, dims, keepdim), bool_)


def _any(truths: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    """Unlike other reductions, it takes an empty `dim` to name no dimension."""
    dims = () if isinstance(dim, Sequence) and not dim else reduced_dims(truths, dim)
    return any_p(truths, dims=dims, keepdim=bool(keepdim))


@operator(FLOW | METHOD)
def any(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """Whether some element is non-zero. The answer for uint8 is uint8."""
    found = _any(input.to(bool_), dim, keepdim)
    return found.to(uint8) if input.dtype is uint8 else found


@operator(FLOW | METHOD)
def all(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """Whether every element is non-zero. The answer for uint8 is uint8."""
    holds = ~_any(input.logical_not(), dim, keepdim)
    return holds.to(uint8) if input.dtype is uint8 else holds


@operator(FLOW | METHOD | SPECIAL)
def logsumexp(input: Tensor, dim: Ints, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow.

    >>> flow.tensor([1000.0, 1000.0]).logsumexp(0)
    tensor(1000.6932)
    """
    dtype, dims = inexact(input.dtype), reduced_dims(input, dim)
    x = input.to(dtype)._upcast()
    peak = (x.detach().real.amax if x.numel() else x.detach().real.sum)(dims, keepdim=True)
    peak = where_p(peak.isinf(), False, peak)
    total = sum_p((x - peak).exp(), dims=dims, keepdim=bool(keepdim))
    return (total.log() + peak.reshape(total.shape)).to(dtype)
