"""Putting elements in order. NaN counts as the largest value, and ties keep their order."""

from __future__ import annotations

from rillflow._core.annotations import Spec, Tensor
from rillflow._core.checks import REAL, REAL_NUMERIC, as_int, canonical_dim, check_kind
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import int64
from rillflow._ops.index.indexing import at_least_1d, gather_p, with_rank_of
from rillflow._ops.reduce.cumulative import along_signatures
from rillflow._ops.reduce.reduction import ValuesAndIndices, check_not_empty, pick
from rillflow._ops.shape.views import replaced


@primitive(sbp=along_signatures)
def argsort_p(x: Spec, *, dim: int, descending: bool) -> Spec:
    check_kind("input", x.dtype, REAL)
    return x.preserved(int64)


@operator(FLOW | METHOD)
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tensor:
    """The positions that would sort a dimension. The sort is always stable."""
    dim = canonical_dim(dim, input.ndim)
    return with_rank_of(input, argsort_p(at_least_1d(input), dim=dim, descending=bool(descending)))


@operator(FLOW | METHOD)
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> ValuesAndIndices:
    """The elements in order along a dimension, and where they were. The sort is always stable.

    >>> flow.tensor([3, 1, 2]).sort().values
    tensor([1, 2, 3])
    """
    order = argsort(input, dim, descending)
    return ValuesAndIndices(input.gather(dim, order), order)


@operator(FLOW | METHOD)
def msort(input: Tensor) -> Tensor:
    """The elements in order along the first dimension."""
    return sort(input, 0).values


def _check_selection(x: Spec, dim: int, k: int, least: int) -> None:
    check_kind("input", x.dtype, REAL_NUMERIC)
    if not least <= k <= x.shape[dim]:
        raise RuntimeError(
            f"k must be from {least} to the dimension's size, {x.shape[dim]}, got {k}"
        )


@primitive(sbp=along_signatures)
def topk_indices_p(x: Spec, *, dim: int, k: int, largest: bool) -> Spec:
    """Where the `k` largest or smallest elements are, in order of position, in linear time."""
    _check_selection(x, dim, k, least=0)
    return x.new(replaced(x.shape, dim, k), int64)


@operator(FLOW | METHOD)
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """The `k` largest or smallest elements along a dimension, and their positions.

    They always come in order, whatever `sorted` says. Of equal elements, the earlier come first.

    >>> flow.tensor([3, 9, 5]).topk(2).indices
    tensor([1, 2])
    """
    x, dim, largest = at_least_1d(input), canonical_dim(dim, input.ndim), bool(largest)
    k = as_int("k", k) if input.ndim or k else 1  # A 0-d result cannot be empty.
    chosen = topk_indices_p(x, dim=dim, k=k, largest=largest)
    order = argsort_p(gather_p(x.detach(), chosen, dim=dim), dim=dim, descending=largest)
    index = gather_p(chosen, order, dim=dim)
    values = gather_p(x, index, dim=dim)
    return ValuesAndIndices(with_rank_of(input, values), with_rank_of(input, index))


@primitive(sbp=along_signatures)
def kthvalue_index_p(x: Spec, *, dim: int, k: int) -> Spec:
    """The `k`th entry of `argsort`, counted from 1, in linear time."""
    check_not_empty(x, (dim,))
    _check_selection(x, dim, k, least=1)
    return x.new(replaced(x.shape, dim, 1), int64)


@operator(FLOW | METHOD)
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The `k`th smallest element along a dimension, counted from 1, and its position.

    >>> flow.tensor([3, 9, 5]).kthvalue(2).values
    tensor(5)
    """
    x, dim = at_least_1d(input), canonical_dim(dim, input.ndim)
    return pick(x, kthvalue_index_p(x, dim=dim, k=as_int("k", k)), dim, keepdim and input.ndim > 0)
