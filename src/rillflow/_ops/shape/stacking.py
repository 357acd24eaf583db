"""Joining and splitting in NumPy's manner: by rows, columns and depth, and at positions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.annotations import Ints, Tensor
from rillflow._core.checks import (
    as_int,
    as_ints,
    canonical_dim,
    check_dtype,
    check_min_rank,
    check_positive,
    check_rank,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dtype import int64
from rillflow._ops.shape.shaping import cat, check_piece_count, check_tensors, split_with_sizes
from rillflow._ops.shape.views import sliced


def _raised(x: Tensor, rank: int) -> Tensor:
    """A view with at least `rank` dimensions. A vector becomes a row, and a matrix gains depth."""
    while x.ndim < rank:
        x = x.unsqueeze(0 if x.ndim < 2 else 2)
    return x


def _at_least(rank: int) -> Callable[..., Any]:
    def at_least(*tensors: Any) -> Any:
        if len(tensors) == 1 and isinstance(tensors[0], Tensor):
            return _raised(tensors[0], rank)
        given = tensors[0] if len(tensors) == 1 else tensors
        if given:
            check_tensors(given)
        return tuple(_raised(x, rank) for x in given)

    at_least.__doc__ = f"Each tensor, with dimensions of size 1 added until it has {rank}."
    return operator(FLOW, name=f"atleast_{rank}d")(at_least)


atleast_1d, atleast_2d, atleast_3d = map(_at_least, (1, 2, 3))


@operator(FLOW)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors side by side: vectors end to end, and others along dimension 1."""
    check_tensors(tensors)
    return cat(atleast_1d(tensors), int(tensors[0].ndim > 1))


@operator(FLOW, aliases=["row_stack"])
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along dimension 0. A vector counts as one row.

    >>> flow.vstack([flow.zeros(2), flow.ones(1, 2)])
    tensor([[0., 0.],
            [1., 1.]])
    """
    check_tensors(tensors)
    return cat(atleast_2d(tensors), 0)


@operator(FLOW)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along dimension 2. A matrix counts as one plane."""
    check_tensors(tensors)
    return cat(atleast_3d(tensors), 2)


@operator(FLOW)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along dimension 1. A vector counts as one column."""
    check_tensors(tensors)
    return cat([x if x.ndim > 1 else x.reshape(x.numel(), 1) for x in tensors], 1)


@operator(FLOW | METHOD)
def tensor_split(
    input: Tensor,
    indices_or_sections: Ints | Tensor | None = None,
    dim: int = 0,
    *,
    sections: int | None = None,
    indices: Sequence[int] | None = None,
) -> tuple[Tensor, ...]:
    """Views of so many pieces, as equal as can be, or of the pieces between the positions listed.

    >>> flow.arange(5).tensor_split(3)
    (tensor([0, 1]), tensor([2, 3]), tensor([4]))
    >>> flow.arange(5).tensor_split([1])
    (tensor([0]), tensor([1, 2, 3, 4]))
    """
    check_min_rank("input", input, 1)
    dim = canonical_dim(dim, input.ndim)
    cuts = next((x for x in (indices_or_sections, sections, indices) if x is not None), None)
    if isinstance(cuts, Tensor):
        check_dtype("indices_or_sections", cuts, int64)
        check_rank("indices_or_sections", cuts, 0, 1)
        cuts = cuts.tolist()
    if isinstance(cuts, Sequence):
        bounds = itertools.pairwise((None, *as_ints("indices", cuts), None))
        return tuple(sliced(input, dim, slice(start, stop)) for start, stop in bounds)
    check_positive("sections", count := as_int("sections", cuts))
    check_piece_count("sections", count)
    size, longer = divmod(input.shape[dim], count)
    return split_with_sizes(input, [size + 1] * longer + [size] * (count - longer), dim)


def _even_split(name: str, dim: int, min_rank: int, doc: str) -> None:
    def split(input: Tensor, indices_or_sections: Ints) -> tuple[Tensor, ...]:
        check_min_rank("input", input, min_rank)
        along = min(dim, input.ndim - 1)
        if not isinstance(indices_or_sections, Sequence):
            count, size = as_int("sections", indices_or_sections), input.shape[along]
            if count <= 0 or size % count:
                raise RuntimeError(f"sections must divide dimension {along}'s {size}, got {count}")
        return tensor_split(input, indices_or_sections, along)

    split.__doc__ = f"`tensor_split` {doc}. A number of pieces must divide the size."
    operator(FLOW | METHOD, name=name)(split)


_even_split("vsplit", 0, 2, "along dimension 0")
_even_split("hsplit", 1, 1, "along dimension 1, or along a vector")
_even_split("dsplit", 2, 3, "along dimension 2")
