"""Running sums, products and extremes along a dimension, and the products that rest on them."""

from __future__ import annotations

import math
from typing import Any

from rillflow._core import sbp
from rillflow._core.annotations import DType, Ints, Shape, Spec, Tensor
from rillflow._core.checks import ANY, INEXACT, REAL, canonical_dim, check_kind
from rillflow._core.dispatch.operator import EVERYWHERE, FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import Kind, as_dtype, int64
from rillflow._ops.index.indexing import at_least_1d, gather_p, with_rank_of
from rillflow._ops.pointwise.selection import where_p
from rillflow._ops.reduce.reduction import (
    ValuesAndIndices,
    kept,
    reduced_dims,
    reduced_shape,
    reduction_signatures,
)
from rillflow._ops.shape.shaping import cat
from rillflow._ops.shape.views import replaced


def along_signatures(*operands: Spec, dim: int, **attrs: Any) -> list[sbp.Signature]:
    """For a primitive whose operands and result line up, and which needs all of one dimension."""
    labels = sbp.labels(operands[0].ndim, [dim])
    return sbp.signatures([labels] * len(operands), labels)


def shifted(x: Tensor, dim: int, fill: float) -> Tensor:
    """Each element's predecessor along a dimension, with `fill` before the first."""
    front = x.new_full(replaced(x.shape, dim, 1), fill)
    return cat([front, x], dim).narrow(dim, 0, x.shape[dim])


def _carried_back(g: Tensor, factors: Tensor, dim: int) -> Tensor:
    """The transpose of a recurrence: `s[i] = g[i] + factors[i + 1] * s[i + 1]`."""
    return linear_scan_p(shifted(factors.flip(dim), dim, 0), g.flip(dim), dim=dim).flip(dim)


def _linear_scan_grad(g: Tensor, factors: Tensor, out: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    carried = _carried_back(g, factors, dim)
    return carried * shifted(out, dim, 0), carried


@primitive(grad=_linear_scan_grad, sbp=along_signatures, holomorphic=True)
def linear_scan_p(factors: Spec, terms: Spec, *, dim: int) -> Spec:
    """`y[i] = factors[i] * y[i - 1] + terms[i]`, where a factor of zero forgets even a NaN.

    Its gradient is another recurrence. So what is written with it has derivatives of every order
    without dividing, and they are right at zeros too.
    """
    return terms.new()


def _cumsum_signatures(x: Spec, *, dim: int) -> list[sbp.Signature]:
    labels = sbp.labels(x.ndim, [dim])
    return sbp.signatures([labels], labels, linear=[(0,)])


@primitive(grad=(lambda g, dim: cumsum_p(g.flip(dim), dim=dim).flip(dim),), sbp=_cumsum_signatures)
def cumsum_p(x: Spec, *, dim: int) -> Spec:
    return x.new()


def _cumprod_grad(g: Tensor, x: Tensor, out: Tensor, dim: int) -> Tensor:
    return _carried_back(g._upcast(), x._upcast(), dim) * shifted(out, dim, 1)


@primitive(grad=(_cumprod_grad,), sbp=along_signatures, holomorphic=True)
def cumprod_p(x: Spec, *, dim: int) -> Spec:
    return x.new()


def _accumulating(input: Tensor, dtype: DType | None) -> Tensor:
    """The input in the result's dtype, which for integers is int64 unless one is asked for."""
    check_kind("input", input.dtype, ANY)
    if dtype is None:
        return input.to(int64) if input.dtype._kind < Kind.FLOAT else input
    check_kind("dtype", as_dtype(dtype), ANY)
    return input.to(as_dtype(dtype))


@operator(EVERYWHERE)
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running sum along a dimension.

    >>> flow.tensor([1, 2, 3]).cumsum(0)
    tensor([1, 3, 6])
    """
    x = at_least_1d(_accumulating(input, dtype))
    return with_rank_of(input, cumsum_p(x, dim=canonical_dim(dim, x.ndim)))


@operator(EVERYWHERE)
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running product along a dimension.

    >>> flow.tensor([1, 2, 3]).cumprod(0)
    tensor([1, 2, 6])
    """
    x = at_least_1d(_accumulating(input, dtype))
    return with_rank_of(input, cumprod_p(x, dim=canonical_dim(dim, x.ndim)))


def _prod_grad(g: Tensor, x: Tensor, dims: Shape) -> Tensor:
    """The product of the other elements is that of those before, times that of those after."""
    back = tuple(range(x.ndim - len(dims), x.ndim))
    moved = x._upcast().movedim(dims, back)
    rows = moved.flatten(back[0]) if dims else moved.unsqueeze(-1)
    last = rows.ndim - 1
    before, after = (cumprod_p(shifted(r, last, 1), dim=last) for r in (rows, rows.flip(last)))
    others = (before * after.flip(last)).reshape(moved.shape).movedim(back, dims)
    return kept(g, x._spec, dims) * others


@primitive(grad=(_prod_grad,), sbp=reduction_signatures, holomorphic=True)
def prod_p(x: Spec, *, dims: Shape, keepdim: bool) -> Spec:
    return x.new(reduced_shape(x.shape, dims, keepdim))


@operator(FLOW | METHOD)
def prod(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The product over some dimensions, or all.

    >>> flow.tensor([2, 3, 4]).prod()
    tensor(24)
    """
    return prod_p(_accumulating(input, dtype), dims=reduced_dims(input, dim), keepdim=bool(keepdim))


@primitive(sbp=along_signatures)
def running_arg_extreme_p(x: Spec, *, dim: int, largest: bool) -> Spec:
    """The position of the extreme so far. The latest NaN wins, and else the latest of a tie."""
    check_kind("input", x.dtype, REAL)
    return x.new(dtype=int64)


def _running_extreme(input: Tensor, dim: int, largest: bool) -> ValuesAndIndices:
    x, dim = at_least_1d(input), canonical_dim(dim, input.ndim)
    index = running_arg_extreme_p(x, dim=dim, largest=largest)
    values = gather_p(x, index, dim=dim)
    return ValuesAndIndices(with_rank_of(input, values), with_rank_of(input, index))


@operator(FLOW | METHOD)
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    """The largest element so far along a dimension, and where it was last seen.

    >>> flow.tensor([1, 3, 2]).cummax(0).values
    tensor([1, 3, 3])
    """
    return _running_extreme(input, dim, largest=True)


@operator(FLOW | METHOD)
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    """The smallest element so far along a dimension, and where it was last seen."""
    return _running_extreme(input, dim, largest=False)


def _exp_below(x: Tensor, peak: Tensor) -> Tensor:
    """`exp(x - peak)`, where an infinity cancels itself."""
    return where_p(peak.isinf() & (x == peak), False, x - peak).exp()


def _on_running_branch(logs: Tensor, x: Tensor, dim: int) -> Tensor:
    """Move complex running log-sums by whole turns, to where repeated `logaddexp` has them.

    That keeps the angle near the one of its larger operand: the new term, or the sum before it.
    """
    sums, terms = logs.detach(), x.detach()
    follows = terms.real < shifted(sums.real, dim, -math.inf)
    angles = where_p(follows, shifted(sums.imag, dim, 0), terms.imag)
    steps = ((angles - sums.imag) / math.tau).round().nan_to_num(0, 0, 0)
    return logs + linear_scan_p(follows.to(steps.dtype), steps, dim=dim) * (math.tau * 1j)


@operator(FLOW | METHOD)
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(x)))`, without overflow: each sum is kept relative to its largest term."""
    check_kind("input", input.dtype, INEXACT)
    x, dim = at_least_1d(input._upcast()), canonical_dim(dim, input.ndim)
    peak = cummax(x.detach().real, dim).values
    decay = _exp_below(shifted(peak, dim, -float("inf")), peak).to(x.dtype)
    logs = linear_scan_p(decay, _exp_below(x, peak), dim=dim).log() + peak
    if x.dtype.is_complex:
        logs = _on_running_branch(logs, x, dim)
    return with_rank_of(input, logs.to(input.dtype).contiguous())
