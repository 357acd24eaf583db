"""Diagonals and triangles of matrices."""

from __future__ import annotations

from typing import Unpack

from rillflow._core.annotations import Number, Tensor
from rillflow._core.checks import (
    NUMERIC,
    as_int,
    as_number,
    canonical_dims,
    check_choice,
    check_fits,
    check_kind,
    check_min_rank,
    check_not_negative,
    check_rank,
)
from rillflow._core.dispatch.operator import EVERYWHERE, FLOW, METHOD, operator
from rillflow._core.dtype import int32, int64
from rillflow._core.sizes import sym_max, sym_min
from rillflow._ops.creation.factories import Options, Request, arange, empty
from rillflow._ops.index.searching import searchsorted
from rillflow._ops.pointwise.selection import where_p
from rillflow._ops.shape.padding import constant_pad_nd
from rillflow._ops.shape.shaping import cat, check_tensors, stack


def _triangle(input: Tensor, diagonal: int, upper: bool) -> Tensor:
    check_min_rank("input", input, 2)
    rows, columns = input.shape[-2:]
    diagonal = sym_max(-rows - 1, sym_min(as_int("diagonal", diagonal), columns + 1))
    edge = arange(diagonal, diagonal + rows, device=input.device).unsqueeze(1)
    column = arange(columns, device=input.device)
    return where_p(column >= edge if upper else column <= edge, input, False).contiguous()


@operator(EVERYWHERE)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros below a diagonal. Diagonal 0 is the main one, and 1 lies above it.

    >>> flow.ones(2, 3).triu(1)
    tensor([[0., 1., 1.],
            [0., 0., 1.]])
    """
    return _triangle(input, diagonal, upper=True)


@operator(EVERYWHERE)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros above a diagonal. Diagonal 0 is the main one, and 1 lies above it."""
    return _triangle(input, diagonal, upper=False)


@operator(FLOW | METHOD)
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices in `dim1` and `dim2`, with the input's last dimension on a diagonal."""
    check_min_rank("input", input, 1)
    dims = canonical_dims((dim1, dim2), input.ndim + 1, "dim1 and dim2")
    side, batch = input.shape[-1] + abs(as_int("offset", offset)), iter(input.shape)
    result = input.new_zeros([side if d in dims else next(batch) for d in range(input.ndim + 1)])
    result.diagonal(offset, *dims).copy_(input)
    return result


@operator(FLOW | METHOD)
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A matrix with a vector on one diagonal, or a copy of a matrix's diagonal.

    >>> flow.tensor([1, 2]).diag()
    tensor([[1, 0],
            [0, 2]])
    """
    check_rank("input", input, 1, 2)
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@operator(FLOW | METHOD)
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """A matrix with all of the input's elements on one diagonal."""
    return diag_embed(input.reshape(-1), offset)


@operator(FLOW | METHOD)
def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    check_rank("input", input, 2)
    check_kind("input", input.dtype, NUMERIC)
    return input.diagonal().sum()


@operator(METHOD)
def fill_diagonal_(input: Tensor, fill_value: Number, wrap: bool = False) -> Tensor:
    """Set the elements whose indices are all equal.

    With `wrap`, a tall matrix's diagonal starts again after one row's gap.

    >>> flow.zeros(2, 3).fill_diagonal_(5)
    tensor([[5., 0., 0.],
            [0., 5., 0.]])
    """
    check_min_rank("input", input, 2)
    if input.ndim > 2 and any(size != input.shape[0] for size in input.shape):
        raise RuntimeError(f"beyond matrices, all sizes must be equal, got {input._spec.shape}")
    value, diagonal = as_number("fill_value", fill_value), input
    while diagonal.ndim > 1:
        diagonal = diagonal.diagonal()
    diagonal.fill_(value)
    if wrap and input.ndim == 2:
        rows, columns = (arange(size, device=input.device) for size in input.shape)
        input.masked_fill_((rows % (len(columns) + 1)).unsqueeze(1) == columns, value)
    return input


@operator(FLOW)
def block_diag(*tensors: Tensor) -> Tensor:
    """A matrix with the tensors along its diagonal. A vector counts as one row.

    >>> flow.block_diag(flow.ones(2), flow.full((2, 1), 2.0))
    tensor([[1., 1., 0.],
            [0., 0., 2.],
            [0., 0., 2.]])
    """
    if not tensors:
        return empty(1, 0)
    check_tensors(tensors)
    for position, x in enumerate(tensors):
        check_rank(f"tensor {position}", x, 0, 1, 2)
    blocks = [x if x.ndim == 2 else x.reshape(1, x.numel()) for x in tensors]
    width, left, bands = sum(block.shape[1] for block in blocks), 0, []
    for block in blocks:
        bands.append(constant_pad_nd(block, (left, width - left - block.shape[1])))
        left += block.shape[1]
    return cat(bands)


def _triangle_indices(row: int, col: int, offset: int, options: Options, upper: bool) -> Tensor:
    request = Request(options, dtype=int64)
    check_choice("dtype", request.dtype, (int32, int64), RuntimeError)
    rows, columns, offset = as_int("row", row), as_int("col", col), as_int("offset", offset)
    check_not_negative("row and col", (rows, columns))
    check_fits("row and col", max(rows, columns), request.dtype)
    if upper:  # It is a lower triangle, turned by half a circle.
        offset = columns - rows - offset
    # From row `top` on, the rows lengthen by one, until from row `full` on they are whole.
    top = min(max(-offset, 0), rows) if columns else rows
    full = min(max(columns - 1 - offset, top), rows)
    shortest, growing = min(max(top + offset + 1, 0), columns), full - top
    total = growing * shortest + growing * (growing - 1) // 2 + (rows - full) * columns
    flat = arange(total, device=request.device)
    lengths = arange(shortest, shortest + rows - top, device=request.device).clamp_max(columns)
    ends = lengths.cumsum(0)
    band = searchsorted(ends, flat, right=True)
    i, j = band + top, flat - (ends - lengths)[band]
    pairs = stack([rows - 1 - i, columns - 1 - j]).flip(1) if upper else stack([i, j])
    return pairs.to(request.dtype)


@operator(FLOW)
def tril_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """The rows, and under them the columns, of the elements that `tril` keeps.

    >>> flow.tril_indices(2, 2)
    tensor([[0, 1, 1],
            [0, 0, 1]])
    """
    return _triangle_indices(row, col, offset, options, upper=False)


@operator(FLOW)
def triu_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """The rows, and under them the columns, of the elements that `triu` keeps."""
    return _triangle_indices(row, col, offset, options, upper=True)
