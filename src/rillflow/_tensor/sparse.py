"""The methods that read a sparse gradient."""

from __future__ import annotations

from rillflow._core.annotations import Tensor
from rillflow._core.dispatch.operator import METHOD, operator
from rillflow._core.sparse import payload_of, rows_of, sparse_rows


@operator(METHOD)
def to_dense(input: Tensor) -> Tensor:
    """A sparse gradient as an ordinary tensor. An ordinary one is returned as it is.

    >>> table = nn.Embedding(3, 1, sparse=True)
    >>> table(flow.tensor([2, 0, 2])).sum().backward()
    >>> table.weight.grad.to_dense().flatten()
    tensor([1., 0., 2.])
    """
    if not input.is_sparse:
        return input
    rows = rows_of(input)
    return rows.new_zeros(input.shape).index_add_(0, payload_of(input).positions, rows)


@operator(METHOD)
def is_coalesced(input: Tensor) -> bool:
    """Whether a sparse gradient is known to hold each row at most once, and in order."""
    return payload_of(input).coalesced


@operator(METHOD)
def coalesce(input: Tensor) -> Tensor:
    """A sparse gradient with its rows in order, and those of one position added up."""
    if is_coalesced(input):
        return input
    positions, slots = payload_of(input).positions.unique(return_inverse=True)
    rows = rows_of(input)
    totals = rows.new_zeros(len(positions), input.shape[1]).index_add_(0, slots, rows)
    return sparse_rows(positions, totals, len(input), coalesced=True)


def _check_coalesced(input: Tensor) -> None:
    if not is_coalesced(input):
        raise RuntimeError("positions may repeat in this sparse gradient; call coalesce() first")


@operator(METHOD)
def _indices(input: Tensor) -> Tensor:
    """Like `indices`, but positions may repeat."""
    return payload_of(input).positions.unsqueeze(0)


@operator(METHOD)
def _values(input: Tensor) -> Tensor:
    """The row for each of `_indices`, detached."""
    return rows_of(input).detach()


@operator(METHOD)
def _nnz(input: Tensor) -> int:
    """The number of stored rows."""
    return len(payload_of(input).positions)


@operator(METHOD)
def indices(input: Tensor) -> Tensor:
    """The positions of a coalesced sparse gradient's rows, in shape (1, count)."""
    _check_coalesced(input)
    return _indices(input)


@operator(METHOD)
def values(input: Tensor) -> Tensor:
    """The stored rows of a coalesced sparse gradient."""
    _check_coalesced(input)
    return rows_of(input)
