"""Counting the elements that fall in each of some ranges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rillflow._core.annotations import Tensor
from rillflow._core.checks import (
    FLOATING,
    as_int,
    as_number,
    check_kind,
    check_min_rank,
    check_positive,
    check_rank,
    check_same_dtype,
    check_shape,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dtype import float64, int64
from rillflow._ops.creation.factories import arange
from rillflow._ops.index.searching import searchsorted
from rillflow._ops.pointwise.requirements import required
from rillflow._ops.shape.shaping import stack


class Histogram(NamedTuple):
    """The content of each bin, and the edges around them."""

    hist: Tensor
    bin_edges: Tensor


class JointHistogram(NamedTuple):
    """The content of each bin of a grid, and each coordinate's edges."""

    hist: Tensor
    bin_edges: tuple[Tensor, ...]


def _limits(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, ...]:
    """The ends of a range in float64, by default the data's. A point is widened by `margin`."""
    if given is None and len(x):
        limits = stack(x.aminmax()).to(float64)
    else:
        low, high = (as_number("the range", end) for end in given or (0, 1))
        if low > high:
            raise RuntimeError(f"the range must not end before it starts, got {low} to {high}")
        limits = x.new_tensor([float(low), float(high)], dtype=float64)
    low, high = required(limits, limits.isfinite(), "the range must be finite, got {}").unbind()
    widening = (low == high) * margin
    return low - widening, high + widening


def _filled(bins: int, slots: Tensor, inside: Tensor, weight: Tensor | None = None) -> Tensor:
    """Elements outside go to a spare bin."""
    slots = slots.where(inside, bins)
    terms = slots.new_ones(()).expand(slots.shape) if weight is None else weight.to(float64)
    return terms.new_zeros(bins + 1).index_add(0, slots, terms)[:bins]


@operator(FLOW | METHOD)
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The counts in equal bins from `min` to `max` or, if those are equal, across the data.

    >>> flow.tensor([1.0, 2.0, 1.0]).histc(4, min=0, max=3)
    tensor([0., 2., 1., 0.])
    """
    check_kind("input", input.dtype, FLOATING)
    check_positive("bins", bins := as_int("bins", bins))
    x = input.detach().flatten()._upcast()
    low, high = (end.to(x.dtype) for end in _limits(x, None if min == max else (min, max), 1))
    slots = ((x - low) * float(bins) / (high - low)).to(int64).clamp(0, bins - 1)
    return _filled(bins, slots, (x >= low) & (x <= high)).to(input.dtype)


def _edges(x: Tensor, bins: int | Tensor, ends: Sequence[float] | None) -> Tensor:
    if isinstance(bins, Tensor):
        if ends is not None:
            raise TypeError("range must be None where bins gives the edges")
        check_rank("bins", bins, 1)
        check_same_dtype(input=x, bins=bins)
        check_positive("the number of bins", len(bins) - 1)
        return bins.detach().clone()
    check_positive("bins", count := as_int("bins", bins))
    (low, high), steps = _limits(x, ends, 0.5), arange(count + 1, device=x.device)
    inner = low + steps.to(float64) * ((high - low) / count)
    return inner.where(steps < count, high).to(x.dtype)


def _weights(weight: Tensor | None, input: Tensor, shape: Sequence[int]) -> Tensor | None:
    if weight is None:
        return None
    check_shape("weight", weight, shape)
    check_same_dtype(input=input, weight=weight)
    return weight.detach().flatten()


def _binned(
    columns: Sequence[Tensor], edges: Sequence[Tensor], weight: Tensor | None, density: bool
) -> Tensor:
    """The content of a grid of bins. Each coordinate has a column of values, and its edges."""
    shape = [len(bounds) - 1 for bounds in edges]
    slots: Any = 0
    inside: Any = True
    for x, bounds, count in zip(columns, edges, shape, strict=True):
        slots = slots * count + (searchsorted(bounds, x, right=True) - 1).clamp(0, count - 1)
        inside = inside & (x >= bounds[0]) & (x <= bounds[-1])
    totals = _filled(math.prod(shape), slots, inside, weight).view(shape)
    if density:
        totals = totals.to(float64) / totals.sum()
        for later, bounds in enumerate(reversed(edges)):
            totals = totals / (bounds[1:] - bounds[:-1]).view(-1, *[1] * later)
    return totals.to(columns[0].dtype, copy=True)


@operator(FLOW | METHOD)
def histogram(
    input: Tensor,
    bins: int | Tensor = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """The counts, or sums of `weight`, in a number of equal bins or between given edges.

    With `density`, the result is scaled to integrate to one.

    >>> flow.tensor([1.0, 2.0, 1.0]).histogram(2).hist
    tensor([2., 1.])
    """
    check_kind("input", input.dtype, FLOATING)
    if range is not None and len(range) != 2 and not isinstance(bins, Tensor):
        raise RuntimeError(f"range must hold two numbers, got {range}")
    x = input.detach().flatten()
    edges = _edges(x, bins, range)
    return Histogram(_binned([x], [edges], _weights(weight, input, input.shape), density), edges)


@operator(FLOW)
def histogramdd(
    input: Tensor,
    bins: int | Sequence[int] | Sequence[Tensor],
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> JointHistogram:
    """`histogram` of points, whose coordinates are the last dimension of `input`.

    `bins` gives each coordinate its number of bins or its edges, and `range` its two ends in turn.

    >>> flow.histogramdd(flow.tensor([[0.0, 0.0], [1.0, 1.0], [0.9, 0.8]]), 2).hist
    tensor([[1., 0.],
            [0., 2.]])
    """
    check_kind("input", input.dtype, FLOATING)
    check_min_rank("input", input, 2)
    rank = input.shape[-1]
    each = bins if isinstance(bins, Sequence) else [as_int("bins", bins)] * rank
    if len(each) != rank:
        raise RuntimeError(f"bins must have {rank} entries, one for a coordinate, got {len(each)}")
    if len({isinstance(entry, Tensor) for entry in each}) > 1:
        raise TypeError("bins must hold only numbers or only tensors")
    if range is not None and len(range) != 2 * rank:
        raise RuntimeError(f"range must hold {2 * rank} numbers, got {range}")
    weight = _weights(weight, input, input.shape[:-1])
    if not rank:
        return JointHistogram(input.new_full((), math.nan if density else 0), ())
    columns = input.detach().flatten(0, -2).unbind(1)
    edges = tuple(
        _edges(x, each[i], None if range is None else range[2 * i : 2 * i + 2])
        for i, x in enumerate(columns)
    )
    return JointHistogram(_binned(columns, edges, weight, density), edges)
