"""Norms of the elements over some dimensions. Where a norm has a kink, its gradient is zero."""

from __future__ import annotations

import math

from rillflow._core import sbp
from rillflow._core.annotations import DType, Ints, Shape, Spec, Tensor
from rillflow._core.checks import (
    FLOATING,
    INEXACT,
    as_number,
    canonical_dim,
    check_choice,
    check_kind,
    check_min_rank,
    check_not_negative,
    check_positive,
)
from rillflow._core.dispatch.operator import EVERYWHERE, FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import Primitive, primitive
from rillflow._core.dtype import as_dtype, promote_types
from rillflow._ops.linalg.norms import matrix_norm
from rillflow._ops.pointwise.definition import pointwise
from rillflow._ops.pointwise.selection import where_p
from rillflow._ops.reduce.reduction import (
    check_not_empty,
    kept,
    reduced_count,
    reduced_dims,
    reduced_shape,
    result_labels,
    sum_p,
)

safe_sqrt_p: Primitive[Tensor] = pointwise(
    "safe_sqrt",
    lambda m, x: m.sqrt(x),
    (lambda g, out: where_p(out == 0, False, g / where_p(out == 0, True, 2 * out)),),
)
"""A square root whose gradient at zero is zero, as norms and deviations want."""


@primitive(
    grad=(lambda g, x, dims: x * (2 * kept(g, x._spec, dims)),),
    decompose=lambda x, dims, keepdim: sum_p(x.square(), dims=dims, keepdim=keepdim),
    decomposed_by=["sparse"],
    sbp=lambda x, dims, keepdim: sbp.signatures(
        [sbp.labels(x.ndim)], result_labels(x, dims, keepdim)
    ),
)
def sum_of_squares_p(x: Spec, *, dims: Shape, keepdim: bool) -> Spec:
    """The sum of `x * x` in one pass, where squaring first would take three."""
    check_kind("input", x.dtype, FLOATING)
    return x.new(reduced_shape(x.shape, dims, keepdim))


def energy(x: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    """The sum of the squared magnitudes."""
    if x.dtype.is_complex:
        return (x * x.conj()).real.sum(dims, keepdim)
    return sum_of_squares_p(x, dims=dims, keepdim=bool(keepdim))


def _power_away_from_zero(x: Tensor, exponent: float) -> Tensor:
    """`x ** exponent` for x >= 0, with a gradient of zero at zero."""
    at_zero = x == 0
    powers = where_p(at_zero, True, x) ** exponent
    return where_p(at_zero, 0.0 if exponent > 0 else math.inf, powers)


def _vector_norm(x: Tensor, order: float, dims: Shape, keepdim: bool) -> Tensor:
    if order < 0:
        check_not_empty(x._spec, dims)
    if order == 0:
        return where_p(x.isnan(), True, x.abs().sign()).sum(dims, keepdim)
    if order == 1 or reduced_count(x, dims) == 1:  # A lone element's square could overflow.
        return x.abs().sum(dims, keepdim)
    if order == 2:
        return safe_sqrt_p(energy(x, dims, keepdim))
    if math.isinf(order):
        return x.abs().amax(dims, keepdim) if order > 0 else x.abs().amin(dims, keepdim)
    total = _power_away_from_zero(x.abs(), order).sum(dims, keepdim)
    return _power_away_from_zero(total, 1 / order)


def _real_number(name: str, value: object) -> float:
    if isinstance(number := as_number(name, value), complex):
        raise RuntimeError(f"{name} must be real, got {number}")
    return float(number)


@operator(FLOW | METHOD)
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The p-norm of the elements over some dimensions, or all.

    `"fro"` is the 2-norm, and `"nuc"` the sum of a matrix's singular values.

    >>> flow.tensor([3.0, 4.0]).norm()
    tensor(5.)
    """
    own, dims = input.dtype, reduced_dims(input, dim)
    check_kind("input", own, INEXACT)
    dtype = own if dtype is None else as_dtype(dtype)
    if dtype._kind is not own._kind or promote_types(own, dtype) is not dtype:
        raise RuntimeError(f"dtype must be {own} or a wider one of its kind, got {dtype}")
    if isinstance(p, str):
        check_choice("p", p, ("fro", "nuc"), RuntimeError)
        if p == "nuc":
            return matrix_norm(input, p, dims, keepdim, dtype=dtype)
    order = 2 if p is None or isinstance(p, str) else _real_number("p", p)
    return _vector_norm(input.to(dtype)._upcast(), order, dims, keepdim).to(dtype.to_real())


@operator(EVERYWHERE)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scale down each slice along `dim` whose p-norm exceeds `maxnorm`.

    >>> flow.tensor([[3.0, 4.0], [0.3, 0.4]]).renorm(2, 0, 1.0)
    tensor([[0.6000, 0.8000],
            [0.3000, 0.4000]])
    """
    check_kind("input", input.dtype, INEXACT)
    check_min_rank("input", input, 2)
    check_positive("p", p := _real_number("p", p))
    check_not_negative("maxnorm", maxnorm := _real_number("maxnorm", maxnorm))
    x, dim = input._upcast(), canonical_dim(dim, input.ndim)
    norms = _vector_norm(x, p, tuple(d for d in range(x.ndim) if d != dim), keepdim=True)
    exceeds = norms > maxnorm
    factors = where_p(exceeds, maxnorm / (where_p(exceeds, norms, True) + 1e-7), True)
    return (x * factors).to(input.dtype)
