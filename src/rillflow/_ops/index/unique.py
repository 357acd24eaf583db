"""The distinct elements or slices of a tensor."""

from __future__ import annotations

from typing import Any

from rillflow._core.annotations import DType, Spec, Tensor
from rillflow._core.checks import REAL, canonical_dim, check_choice, check_kind
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import bool_, int32, int64
from rillflow._ops.shape.shaping import cat
from rillflow._ops.shape.views import detached_view


@primitive(sbp=lambda rows: [])
def lexsort_p(rows: Spec) -> Spec:
    """The positions that would sort a matrix's rows as a dictionary does."""
    return rows.new(rows.shape[:1], int64)


def _as_rows(input: Tensor, dim: int | None) -> tuple[Tensor, int, Tensor]:
    """What to choose slices of, along which dimension, and each of those slices as a row."""
    check_kind("input", input.dtype, REAL)
    x, dim = (input.flatten(), 0) if dim is None else (input, canonical_dim(dim, input.ndim))
    size = x.size(dim)
    if not x.numel() and (size or x.shape.count(0) > 1):
        raise RuntimeError(f"only dimension {dim} may be empty, got shape {x._spec.shape}")
    return x, dim, x.detach().movedim(dim, 0).reshape(size, -1 if size else 1)


def _run_starts(rows: Tensor) -> Tensor:
    """Which rows differ from the one before."""
    differs = (rows[1:] != rows[:-1]).any(1)
    return cat([rows.new_ones(min(len(rows), 1), dtype=bool_), differs])


def _distinct(
    input: Tensor, dim: int | None, sort: bool, with_inverse: bool, with_counts: bool, dtype: DType
) -> Any:
    x, along, rows = _as_rows(input, dim)
    order = lexsort_p(rows) if sort else None
    is_start = _run_starts(rows if order is None else rows[order])
    starts, extras = is_start.nonzero().flatten(), []
    values = x.index_select(along, starts if order is None else order[starts])
    if with_inverse:
        runs = is_start.cumsum(0) - 1
        inverse = runs if order is None else runs.scatter(0, order, runs)
        extras.append(detached_view(inverse.view(input.shape)) if dim is None else inverse)
    if with_counts:
        extras.append(cat([starts, starts.new_full((1,), len(rows))])[1:] - starts)
    return (values, *(extra.to(dtype) for extra in extras)) if extras else values


@operator(FLOW | METHOD)
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
    *,
    dtype: DType = int64,
) -> Any:
    """The distinct elements, or slices along `dim`, always in order. No NaN equals another.

    On request, also where each of the input's went, and how often each occurs, both in `dtype`.

    >>> flow.tensor([3, 1, 3]).unique(return_inverse=True, return_counts=True)
    (tensor([1, 3]), tensor([1, 0, 1]), tensor([1, 2]))
    """
    check_choice("dtype", dtype, (int64, int32), RuntimeError)
    return _distinct(input, dim, True, return_inverse, return_counts, dtype)


@operator(FLOW | METHOD)
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """Like `unique`, but only neighbours merge, and the order stays.

    >>> flow.tensor([3, 3, 1, 3]).unique_consecutive()
    tensor([3, 1, 3])
    """
    return _distinct(input, dim, False, return_inverse, return_counts, int64)
