"""Integrating sampled functions by the trapezoidal rule."""

from __future__ import annotations

from rillflow._core.annotations import DType, Tensor
from rillflow._core.checks import (
    NUMERIC,
    as_number,
    canonical_dim,
    check_kind,
    check_min_rank,
    check_shape,
)
from rillflow._core.dispatch.operator import FLOW, operator
from rillflow._core.promotion import common_dtype, inexact


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The left and right end of each interval."""
    leading = (slice(None),) * dim
    return x[(*leading, slice(-1))], x[(*leading, slice(1, None))]


def _areas(y: Tensor, x: Tensor | None, dx: float | None, dim: int) -> tuple[Tensor, int, DType]:
    """The area of each trapezoid, the dimension that they lie along, and the result's dtype."""
    check_min_rank("y", y, 1)
    check_kind("y", y.dtype, NUMERIC)
    dim = canonical_dim(dim, y.ndim)
    if x is None:
        dtype, width = inexact(y.dtype), 1 if dx is None else as_number("dx", dx)
        if isinstance(width, bool | complex):
            raise RuntimeError(f"dx must be a real number, got {width}")
    else:
        if dx is not None:
            raise TypeError("x and dx both give the spacing; give only one")
        check_kind("x", x.dtype, NUMERIC)
        if x.ndim == 1:
            check_shape("x", x, (y.shape[dim],))
            x = x.view(-1, *[1] * (y.ndim - dim - 1))
        x = x[(None,) * (y.ndim - x.ndim)]
        dtype = inexact(common_dtype([y._spec, x._spec]))
        start, end = _neighbours(x.to(dtype)._upcast(), dim)
        width = end - start
    left, right = _neighbours(y.to(dtype)._upcast(), dim)
    return (left + right) * width / 2, dim, dtype


@operator(FLOW, aliases=["trapz"])
def trapezoid(
    y: Tensor, x: Tensor | None = None, dim: int = -1, *, dx: float | None = None
) -> Tensor:
    """The integral of `y` along a dimension, sampled at the points `x`, or `dx` apart, or 1.

    >>> flow.trapezoid(flow.tensor([1.0, 3.0, 5.0]))
    tensor(6.)
    """
    areas, dim, dtype = _areas(y, x, dx, dim)
    return areas.sum(dim).to(dtype)


@operator(FLOW)
def cumulative_trapezoid(
    y: Tensor, x: Tensor | None = None, dim: int = -1, *, dx: float | None = None
) -> Tensor:
    """The `trapezoid` integral up to each sample after the first."""
    areas, dim, dtype = _areas(y, x, dx, dim)
    return areas.cumsum(dim).to(dtype)
