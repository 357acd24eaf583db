"""Finite differences between neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rillflow._core.annotations import Ints, Operand, Tensor
from rillflow._core.checks import (
    NUMERIC,
    as_int,
    as_number,
    canonical_dim,
    canonical_dims,
    check_choice,
    check_kind,
    check_min_rank,
    check_not_negative,
    check_shape,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dtype import bool_, uint8
from rillflow._core.promotion import inexact
from rillflow._ops.pointwise.arithmetic import result_type
from rillflow._ops.shape.shaping import cat
from rillflow._ops.shape.views import sliced


@operator(FLOW | METHOD)
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """Each element less the one before it, `n` times over. The two extras are joined on first.

    >>> flow.tensor([1, 4, 9]).diff()
    tensor([3, 5])
    """
    check_min_rank("input", input, 1)
    check_not_negative("n", n := as_int("n", n))
    dim = canonical_dim(dim, input.ndim)
    pieces = [x for x in (prepend, input, append) if x is not None]
    result = cat(pieces, dim) if len(pieces) > 1 else input
    if not n:
        return input.clone()
    for _ in range(min(n, max(result.shape[dim], 1))):
        later, earlier = sliced(result, dim, slice(1, None)), sliced(result, dim, slice(-1))
        result = later != earlier if result.dtype is bool_ else later - earlier
    return result


def _end_slope(f: Sequence[Tensor], h: Sequence[Any]) -> Tensor:
    """The slope at the first of two or three points, which lie `h` apart."""
    if len(f) == 2:
        return (f[1] - f[0]) / h[0]
    near, far = h[0], h[0] + h[1]
    return (f[1] * (far / near) - f[2] * (near / far)) / h[1] - f[0] * (1 / near + 1 / far)


def _slopes(f: Tensor, spacing: Operand, order: int) -> Tensor:
    """Along the last dimension. `spacing` is one distance, or each point's coordinate."""
    size = f.shape[-1]
    if size <= order:
        raise RuntimeError(f"edge_order {order} needs sizes of {order + 1} or more, got {size}")
    before, here, after = f[..., :-2], f[..., 1:-1], f[..., 2:]
    if isinstance(spacing, Tensor):
        check_shape("each tensor in spacing", spacing, (size,))
        gaps = spacing._upcast().diff()
        left, right = gaps[:-1], gaps[1:]
        inner = (after * (left / right) - before * (right / left)) / (left + right)
        inner = inner + here * (1 / left - 1 / right)
    else:
        gaps = f.new_full((1,), as_number("spacing", spacing)).expand(size - 1)
        inner = (after - before) / (2 * gaps[1:])
    first = _end_slope(f[..., : order + 1].split(1, -1), gaps[:order].split(1))
    last = -_end_slope(f[..., -order - 1 :].split(1, -1)[::-1], gaps[-order:].split(1)[::-1])
    return cat([first, inner, last], -1)


@operator(FLOW)
def gradient(
    input: Tensor,
    *,
    spacing: Operand | Sequence[Operand] | None = None,
    dim: Ints | None = None,
    edge_order: int = 1,
) -> tuple[Tensor, ...]:
    """Estimates of a sampled function's partial derivatives, by central differences.

    `spacing` is the distance between samples or, for each dimension, a distance or a vector of
    coordinates. The two ends use one-sided differences of `edge_order`, 1 or 2.

    >>> flow.gradient(flow.tensor([0.0, 1.0, 4.0, 9.0]), edge_order=2)
    (tensor([0., 2., 4., 6.]),)
    """
    check_kind("input", input.dtype, NUMERIC)
    if input.dtype is uint8:
        raise RuntimeError(f"input must be signed, got {uint8}")
    check_choice("edge_order", edge_order, (1, 2), RuntimeError)
    dims = canonical_dims(range(input.ndim) if dim is None else dim, input.ndim)
    if not isinstance(spacing, Sequence):
        spacing = [1 if spacing is None else as_number("spacing", spacing)] * len(dims)
    if len(spacing) != len(dims):
        raise RuntimeError(f"spacing must cover the {len(dims)} dimensions, got {len(spacing)}")
    if dims:
        check_min_rank("input", input, 1)
    values, slopes = input.to(inexact(input.dtype)), []
    for d, gaps in zip(dims, spacing, strict=True):
        slope = _slopes(values._upcast().movedim(d, -1), gaps, edge_order).movedim(-1, d)
        dtype = result_type(values, gaps) if isinstance(gaps, Tensor) else values.dtype
        slopes.append(slope.to(dtype).contiguous())
    return tuple(slopes)
