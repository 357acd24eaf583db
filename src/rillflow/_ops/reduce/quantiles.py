"""Medians, quantiles and modes."""

from __future__ import annotations

import math
from typing import Any

from rillflow._core.annotations import Tensor
from rillflow._core.checks import (
    REAL,
    REAL_NUMERIC,
    as_number,
    canonical_dim,
    check_choice,
    check_dtype,
    check_kind,
    check_probability,
    check_rank,
    check_same_dtype,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dtype import float32, float64, int64
from rillflow._core.duals import may_be_differentiated
from rillflow._ops.creation.factories import arange
from rillflow._ops.index.indexing import at_least_1d
from rillflow._ops.index.sorting import kthvalue_index_p
from rillflow._ops.pointwise.requirements import required
from rillflow._ops.reduce.cumulative import shifted
from rillflow._ops.reduce.reduction import (
    ValuesAndIndices,
    check_not_empty,
    pick,
    reduced_dims,
    reduced_shape,
)
from rillflow._ops.shape.views import detached_view

_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}
_INTERPOLATIONS = ("linear", "midpoint", *_ROUNDINGS)
_EXACT_IN_FLOAT32 = 2**24


def _middle_position(x: Tensor, dim: int, skip_nan: bool) -> Tensor:
    check_not_empty(x._spec, (dim,))
    if skip_nan and x.is_floating_point():
        last = (~x.isnan()).sum(dim, keepdim=True).clamp_min(1) - 1
        return x.argsort(dim).gather(dim, last // 2)
    middle = kthvalue_index_p(x, dim=dim, k=(x.shape[dim] + 1) // 2)
    has_nan, first_nan = x.isnan().max(dim, keepdim=True)
    return first_nan.where(has_nan, middle)


def _median(input: Tensor, dim: int | None, keepdim: bool, skip_nan: bool) -> Any:
    check_kind("input", input.dtype, REAL_NUMERIC)
    if dim is not None:
        x, dim = at_least_1d(input), canonical_dim(dim, input.ndim)
        return pick(x, _middle_position(x, dim, skip_nan), dim, keepdim and input.ndim > 0)
    if keepdim:
        raise TypeError("keepdim needs a dim")
    x = input.flatten()
    if not len(x) and x.is_floating_point():
        return x.sum() + math.nan
    middle = pick(x.detach(), _middle_position(x, 0, skip_nan), 0, keepdim=False).values
    if not may_be_differentiated(x):
        return middle
    ties = (x == middle) | (x.isnan() & middle.isnan())
    return x.where(ties, -math.inf).amax()  # The same value, but ties share its gradient.


@operator(FLOW | METHOD)
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle element, or the lower of two; along `dim`, with its position. NaN wins.

    >>> flow.tensor([4, 1, 3, 2]).median()
    tensor(2)
    """
    return _median(input, dim, keepdim, skip_nan=False)


@operator(FLOW | METHOD)
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The `median` of the elements that are not NaN."""
    return _median(input, dim, keepdim, skip_nan=True)


@operator(FLOW | METHOD)
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The commonest element along a dimension, or the smallest of those, and its last position.

    >>> flow.tensor([2, 7, 7, 5]).mode()
    ValuesAndIndices(values=tensor(7), indices=tensor(2))
    """
    check_kind("input", input.dtype, REAL)
    x, dim = at_least_1d(input), canonical_dim(dim, input.ndim)
    check_not_empty(x._spec, (dim,))
    values, order = x.detach().sort(dim)
    ranks = arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - dim - 1))
    run_starts = ranks.where(values != shifted(values, dim, 0), 0).cummax(dim).values
    longest_end = (ranks - run_starts).argmax(dim, keepdim=True)
    return pick(x, order.gather(dim, longest_end), dim, keepdim and input.ndim > 0)


def _fractions(q: Tensor | float, input: Tensor) -> Tensor:
    if not isinstance(q, Tensor):
        check_probability("q", q := as_number("q", q))
        return input.new_full((), q)
    check_rank("q", q, 0, 1)
    check_same_dtype(input=input, q=q)
    return required(q, (q >= 0) & (q <= 1), "q must be from 0 to 1, got {}")


def _quantiles(name: str, skip_nan: bool, doc: str) -> None:
    def function(
        input: Tensor,
        q: Tensor | float,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
    ) -> Tensor:
        check_dtype("input", input, float32, float64)
        check_choice("interpolation", interpolation, _INTERPOLATIONS, RuntimeError)
        if not input.numel():
            raise RuntimeError(f"input must not be empty, got shape {input._spec.shape}")
        q = _fractions(q, input)
        shape = reduced_shape(input.shape, reduced_dims(input, dim), keepdim)
        rows = input.flatten() if dim is None else at_least_1d(input).movedim(dim, -1)
        rows, size = rows.sort().values, rows.shape[-1]
        fractions = q.flatten().to(q.dtype if size <= _EXACT_IN_FLOAT32 else float64)
        last = (~rows.isnan()).sum(-1, keepdim=True) - 1
        ranks = fractions * last.clamp_min(0)
        if not skip_nan:  # NaN sorts last, so a row that has one reads its end.
            ranks = ranks.where(last == size - 1, size - 1)
        result = _interpolated(rows, ranks, interpolation).movedim(-1, 0)
        return detached_view(result.contiguous().view((*q.shape, *shape)))

    function.__doc__ = doc
    operator(FLOW | METHOD, name=name)(function)


def _interpolated(rows: Tensor, ranks: Tensor, interpolation: str) -> Tensor:
    """Read sorted rows at ranks that need not be whole."""

    def read(rounding: str) -> Tensor:
        return rows.gather(-1, getattr(ranks.detach(), rounding)().to(int64))

    if interpolation in _ROUNDINGS:
        return read(_ROUNDINGS[interpolation])
    weight = 0.5 if interpolation == "midpoint" else (ranks - ranks.detach().floor()).to(rows.dtype)
    return read("floor").lerp(read("ceil"), weight)


_quantiles(
    "quantile",
    skip_nan=False,
    doc="""The value that a fraction `q` of the elements lie below, along a dimension or overall.

    A vector of fractions gives a leading dimension. Between two elements, `interpolation` is
    `"linear"`, `"lower"`, `"higher"`, `"nearest"` or `"midpoint"`.

    >>> flow.tensor([0.0, 10.0, 20.0]).quantile(0.25)
    tensor(5.)
    """,
)
_quantiles("nanquantile", skip_nan=True, doc="The `quantile` of the elements that are not NaN.")
