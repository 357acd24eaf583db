"""Scans along a dimension. They accumulate in the widest dtype of their kind."""

from rillflow._backends.array.reduction import accumulator
from rillflow._backends.array.registry import Array, Namespace, array_kernel, host_kernel
from rillflow._core.spec import Shape, Spec
from rillflow._ops.reduce.cumulative import (
    cumprod_p,
    cumsum_p,
    linear_scan_p,
    prod_p,
    running_arg_extreme_p,
)


@array_kernel(cumsum_p)
def _cumsum(xp: Namespace, out: Spec, x: Array, *, dim: int) -> Array:
    return xp.cumsum(x, dim, accumulator(x))


@array_kernel(cumprod_p)
def _cumprod(xp: Namespace, out: Spec, x: Array, *, dim: int) -> Array:
    return xp.cumprod(x, dim, accumulator(x))


@array_kernel(prod_p)
def _prod(xp: Namespace, out: Spec, x: Array, *, dims: Shape, keepdim: bool) -> Array:
    return xp.prod(x, dims, accumulator(x), keepdims=keepdim)


def _solve(xp: Namespace, factors: Array, values: Array) -> None:
    """Turn terms into results along the first axis, in linear time.

    Pairs of steps merge into a recurrence of half the length, which gives the odd results. Each
    even one is then a single step on.
    """

    def scaled(factor: Array, carried: Array) -> Array:
        return xp.where(factor == 0, 0, factor * carried)

    if len(values) > 1:
        odd, firsts = slice(1, None, 2), slice(0, -1, 2)
        values[odd] += scaled(factors[odd], values[firsts])
        merged = xp.where(factors[firsts] == 0, 0, scaled(factors[odd], factors[firsts]))
        _solve(xp, merged, values[odd])
        values[2::2] += scaled(factors[2::2], values[1:-1:2])


@array_kernel(linear_scan_p)
def _linear_scan(xp: Namespace, out: Spec, factors: Array, terms: Array, *, dim: int) -> Array:
    values = terms.astype(accumulator(terms))
    _solve(xp, xp.moveaxis(factors.astype(values.dtype), dim, 0), xp.moveaxis(values, dim, 0))
    return values


@host_kernel(running_arg_extreme_p)
def _running_arg_extreme(xp: Namespace, out: Spec, x: Array, *, dim: int, largest: bool) -> Array:
    leads = (x == (xp.maximum if largest else xp.minimum).accumulate(x, dim)) | (x != x)
    return xp.maximum.accumulate(leads * xp.indices(x.shape, sparse=True)[dim], dim)
