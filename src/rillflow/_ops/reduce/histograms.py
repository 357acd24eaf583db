"""Counting the elements that fall in each of some ranges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rillflow._core.annotations import Tensor
from rillflow._core.checks import (
    FLOATING,
    as_int,
    as_number,
    check_kind,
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
    """The last bin includes its upper edge. Elements outside go to a spare bin."""
    slots = slots.clamp(0, bins - 1).where(inside, bins)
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
    slots = ((x - low) * float(bins) / (high - low)).to(int64)
    return _filled(bins, slots, (x >= low) & (x <= high)).to(input.dtype)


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
    x = input.detach().flatten()
    if isinstance(bins, Tensor):
        if range is not None:
            raise TypeError("range must be None where bins gives the edges")
        check_rank("bins", bins, 1)
        check_same_dtype(input=input, bins=bins)
        check_positive("the number of bins", count := len(bins) - 1)
        edges = bins.detach().clone()
    else:
        check_positive("bins", count := as_int("bins", bins))
        if range is not None and len(range) != 2:
            raise RuntimeError(f"range must hold two numbers, got {range}")
        (low, high), steps = _limits(x, range, 0.5), arange(count + 1, device=x.device)
        inner = low + steps.to(float64) * ((high - low) / count)
        edges = inner.where(steps < count, high).to(x.dtype)
    if weight is not None:
        check_shape("weight", weight, input.shape)
        check_same_dtype(input=input, weight=weight)
        weight = weight.detach().flatten()
    slots = searchsorted(edges, x, right=True) - 1
    totals = _filled(count, slots, (x >= edges[0]) & (x <= edges[-1]), weight)
    if density:
        totals = totals.to(float64) / totals.sum() / (edges[1:] - edges[:-1])
    return Histogram(totals.to(x.dtype, copy=True), edges)
