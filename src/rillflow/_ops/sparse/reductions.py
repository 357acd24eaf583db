"""Sums and softmax over a sparse tensor's entries."""

from __future__ import annotations

import math

from rillflow._core.annotations import DType, Ints, Shape, Tensor
from rillflow._core.checks import FLOATING, canonical_dim, check_kind
from rillflow._core.dispatch.operator import SPARSE, operator
from rillflow._core.dtype import as_dtype
from rillflow._ops.reduce.reduction import reduced_dims, sum_p
from rillflow._ops.sparse.pattern import COO, Pattern, flat_positions
from rillflow._ops.sparse.storage import (
    coalesced,
    entries,
    from_coordinates,
    from_values,
    pattern_of,
)


def summed(x: Tensor, *, dims: Shape, keepdim: bool) -> Tensor:
    """The result is dense if no sparse dimension is left."""
    pattern, values = entries(x)
    rank, dtype = len(pattern.sizes), sum_p.infer(x._spec, dims=dims, keepdim=keepdim).dtype
    inner = tuple(dim - rank + 1 for dim in dims if dim >= rank)
    left = [dim for dim in range(rank) if keepdim or dim not in dims]
    if not left:
        return values.sum((0, *inner)) if rank or not keepdim else values.sum(0).sum(dims, True)
    values = sum_p(values._upcast(), dims=inner, keepdim=keepdim)
    indices = pattern.indices[left] * pattern.indices.new_tensor([[d not in dims] for d in left])
    sizes = tuple(1 if dim in dims else pattern.sizes[dim] for dim in left)
    layout = pattern.layout if len(left) == rank else COO
    return coalesced(from_coordinates(sizes, indices, values), layout).to(dtype)


@operator(SPARSE, planned=False)
def sum(input: Tensor, dim: Ints | None = None, dtype: DType | None = None) -> Tensor:
    """The sum over some dimensions, or all. It is dense if no sparse dimension is left.

    >>> flow.sparse.sum(flow.tensor([[1, 0, 2], [3, 0, 0]]).to_sparse(), 0).values()
    tensor([4, 2])
    """
    pattern_of(input)
    x = input if dtype is None else input.to(as_dtype(dtype))
    total = summed(x, dims=reduced_dims(x, dim), keepdim=False)
    return total if dtype is None else total.to(dtype)


def _pooled(pattern: Pattern, values: Tensor, dim: int, log: bool) -> Tensor:
    """Softmax among the entries that differ in one coordinate alone."""
    others = [d for d in range(len(pattern.sizes)) if d != dim]
    lines, slots = flat_positions(pattern.indices, pattern.sizes, others).unique(
        return_inverse=True
    )
    plain, shape = values.detach(), (len(lines), *values.shape[1:])
    shifted = values - plain.new_full(shape, -math.inf).index_reduce(0, slots, plain, "amax")[slots]
    weights = shifted.exp()
    totals = weights.new_zeros(shape).index_add(0, slots, weights)[slots]
    return shifted - totals.log() if log else weights / totals


def _softmax(input: Tensor, dim: int, dtype: DType | None, log: bool) -> Tensor:
    x = coalesced(input if dtype is None else input.to(as_dtype(dtype)))
    check_kind("input", x.dtype, FLOATING)
    (pattern, values), dim = entries(x), canonical_dim(dim, x.ndim)
    if (inner := dim - len(pattern.sizes) + 1) > 0 and x.ndim:
        return from_values(pattern, values.log_softmax(inner) if log else values.softmax(inner))
    return from_values(pattern, _pooled(pattern, values._upcast(), dim, log).to(x.dtype))


@operator(SPARSE, planned=False)
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """Softmax among the entries along a dimension, as if the other elements were minus infinity.

    >>> flow.sparse.softmax(flow.tensor([[3.0, 0.0, 3.0]]).to_sparse(), 1).to_dense()
    tensor([[0.5000, 0.0000, 0.5000]])
    """
    return _softmax(input, dim, dtype, log=False)


@operator(SPARSE, planned=False)
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The logarithms of the entries of `sparse.softmax`."""
    return _softmax(input, dim, dtype, log=True)
