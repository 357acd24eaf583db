"""Reducing the elements that are sent to one place."""

from __future__ import annotations

import math

from rillflow._core import sbp
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.autograd.vjp import piecewise_linear
from rillflow._core.checks import (
    ANY,
    FLOATING,
    INTEGRAL,
    NUMERIC,
    REAL,
    canonical_dim,
    check_choice,
    check_kind,
)
from rillflow._core.dispatch.operator import EVERYWHERE, FLOW, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import Kind, bool_
from rillflow._ops.creation.factories import arange
from rillflow._ops.index.indexing import check_gather, gather_labels, with_rank_of
from rillflow._ops.index.scattering import scatter_operands, slice_operands
from rillflow._ops.index.searching import searchsorted
from rillflow._ops.limits import iinfo
from rillflow._ops.reduce.cumulative import linear_scan_p, shifted
from rillflow._ops.shape.shaping import cat

_KINDS = {"sum": ANY, "prod": ANY, "mean": NUMERIC, "amax": REAL, "amin": REAL}


def _product_before(values: Tensor, places: Tensor, dim: int) -> Tensor:
    """For each value, the product of the earlier ones in its run of equal places."""
    continues = places == shifted(places, dim, -1)
    factors = shifted(values, dim, 0).where(continues, 0)
    return linear_scan_p(factors, (~continues).to(values.dtype), dim=dim)


def _product_of_others(source: Tensor, index: Tensor, dim: int) -> Tensor:
    """For each element, the product of the others that go to its place. Nothing is divided."""
    places, order = index.sort(dim)
    values = source.gather(dim, order)
    after = _product_before(values.flip(dim), places.flip(dim), dim).flip(dim)
    return values.scatter(dim, order, _product_before(values, places, dim) * after)


def _grad(
    g: Tensor, x: Tensor, index: Tensor, source: Tensor, out: Tensor, dim: int, reduce: str
) -> tuple[Tensor, None, Tensor]:
    if reduce == "prod":
        arrivals = scatter_reduce_p(x.new_ones(x.shape), index, source, dim=dim, reduce=reduce)
        others = x.gather(dim, index) * _product_of_others(source, index, dim)
        return g * arrivals.conj(), None, g.gather(dim, index) * others.conj()
    stayed, won = x == out, source == out.gather(dim, index)
    share = g / stayed.int().scatter_add(dim, index, won.int()).clamp_min(1)
    return share * stayed, None, share.gather(dim, index) * won


@primitive(
    grad=_grad,
    sbp=lambda x, index, source, dim, reduce: sbp.signatures(
        [labels := gather_labels(x, index, dim), labels, labels], labels
    ),
)
def scatter_reduce_p(x: Spec, index: Spec, source: Spec, *, dim: int, reduce: str) -> Spec:
    """Like `scatter`, for `"prod"`, `"amax"` and `"amin"`. Ties share an extreme's gradient."""
    check_gather(x, index, dim)
    return x.preserved()


def _reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    check_kind("input", x.dtype, _KINDS[reduce])
    start, source = x._upcast(), source._upcast()
    if not include_self:
        start = start.scatter(dim, index, _neutral(reduce, start))
    if reduce not in ("sum", "mean"):
        reduced = scatter_reduce_p(start, index, source, dim=dim, reduce=reduce)
        return piecewise_linear(reduced).to(x.dtype)
    total = start.scatter_add(dim, index, source)
    if reduce == "mean":
        own = index.new_full(x.shape, int(include_self))
        counts = own.scatter(dim, index, 1, reduce="add").clamp_min(1)
        total = total // counts if x.dtype._kind < Kind.FLOAT else total / counts
    return total.to(x.dtype)


def _neutral(reduce: str, x: Tensor) -> float:
    """The value that leaves a reduction unchanged."""
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if x.is_floating_point():
        return -math.inf if reduce == "amax" else math.inf
    if x.dtype is bool_:
        return reduce == "amin"
    return int(iinfo(x.dtype).min if reduce == "amax" else iinfo(x.dtype).max)


@operator(EVERYWHERE)
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """The `"sum"`, `"prod"`, `"mean"`, `"amax"` or `"amin"` of what `scatter` sends to each place.

    The element that was there takes part if `include_self`, and stays if nothing is sent.

    >>> flow.zeros(3).scatter_reduce(0, flow.tensor([0, 0]), flow.tensor([4.0, 7.0]), "amax")
    tensor([7., 0., 0.])
    """
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    check_choice("reduce", reduce, _KINDS, RuntimeError)
    operands = scatter_operands(input, dim, index, src)
    return with_rank_of(input, _reduce(*operands, reduce, bool(include_self)))


@operator(EVERYWHERE)
def index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    """Like `scatter_reduce` for whole slices. For their sum, there is `index_add`."""
    check_choice("reduce", reduce, ("prod", "mean", "amax", "amin"), RuntimeError)
    x, dim, positions, values = slice_operands(input, dim, index, source)
    places = positions.view(positions.shape[0], *[1] * (x.ndim - dim - 1)).expand(values.shape)
    return with_rank_of(input, _reduce(x, dim, places, values, reduce, bool(include_self)))


def _segment_bounds(
    data: Tensor, axis: int, lengths: Tensor | None, offsets: Tensor | None
) -> Tensor:
    name, given = ("lengths", lengths) if offsets is None else ("offsets", offsets)
    if given is None:
        raise RuntimeError("needs lengths or offsets")
    check_kind(name, given.dtype, INTEGRAL)
    if given.ndim != axis + 1 or given.shape[:axis] != data.shape[:axis]:
        raise RuntimeError(
            f"{name} must have the sizes of data before axis {axis}, and one more, got"
            f" {tuple(given.shape)} for {tuple(data.shape)}"
        )
    if offsets is None:
        return cat([given.new_zeros((*given.shape[:-1], 1)), given], -1).cumsum(-1)
    if not given.shape[-1]:
        raise RuntimeError("offsets must not be empty")
    return given.long()


@operator(FLOW)
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    """The `"sum"`, `"prod"`, `"mean"`, `"max"` or `"min"` of consecutive runs along `axis`.

    Runs have `lengths`, which must cover the axis unless `unsafe`, or lie between `offsets`. Each
    reduction starts from `initial`, which a mean does not count.

    >>> flow.segment_reduce(flow.arange(4.0), "sum", lengths=flow.tensor([3, 0, 1]))
    tensor([3., 0., 3.])
    """
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    check_choice("reduce", reduce, _KINDS, RuntimeError)
    check_kind("data", data.dtype, FLOATING)
    if indices is not None:
        raise RuntimeError("indices are not supported; give lengths or offsets")
    axis = canonical_dim(axis, data.ndim, "axis")
    bounds = _segment_bounds(data, axis, lengths, offsets)
    counts, size, x = bounds.diff(), data.shape[axis], data._upcast()
    if offsets is None and not unsafe and ((counts < 0).any() | (bounds[..., -1] != size).any()):
        raise RuntimeError(f"lengths must not be negative, and must add up to {size}")
    trailing = (..., *[None] * (x.ndim - axis - 1))
    positions = arange(size, device=x.device).expand(x.shape[: axis + 1])
    # Two more runs take what lies before the first bound and after the last.
    runs = searchsorted(bounds, positions, right=True)[trailing].expand(x.shape)
    shape = (*x.shape[:axis], counts.shape[-1] + 2, *x.shape[axis + 1 :])
    start = x.new_full(shape, _neutral(reduce, x) if initial is None else initial)
    result = _reduce(start, axis, runs, x, "sum" if reduce == "mean" else reduce, True)
    result = result.narrow(axis, 1, counts.shape[-1])
    if reduce == "mean":
        result = result / (counts if initial is None else counts.clamp_min(1))[trailing]
    return result.to(data.dtype)
