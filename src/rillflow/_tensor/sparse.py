"""What can be done with a sparse gradient: reading it, and the arithmetic that accumulates it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._core.annotations import DType, Number, Operand, Tensor
from rillflow._core.autograd.graph import attach, edge_of
from rillflow._core.checks import check_shape
from rillflow._core.dispatch.operator import METHOD, operator
from rillflow._core.dtype import promote_types
from rillflow._core.sparse import RULES, overwrite, payload_of, refuse, rows_of, sparse_rows
from rillflow._ops.shape.shaping import cat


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
    """The row for each of `_indices`, without history."""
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


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    return overwrite(out, result) if out.is_sparse else refuse()


def _mapped(x: Tensor, function: Callable[[Tensor], Tensor], out: Tensor | None) -> Tensor:
    """Apply a linear function to the rows."""
    payload = payload_of(x)
    rows = function(rows_of(x))
    return _deliver(sparse_rows(payload.positions.clone(), rows, len(x), payload.coalesced), out)


def _is_sparse(x: Operand) -> bool:
    return isinstance(x, Tensor) and x.is_sparse


def _scalar(x: Operand) -> Operand:
    return refuse() if isinstance(x, Tensor) and x.ndim else x


def _mul(a: Any, b: Any, *, out: Tensor | None) -> Tensor:
    x, factor = (a, b) if _is_sparse(a) else (b, a)
    return _mapped(x, lambda rows: rows * _scalar(factor), out)


def _div(a: Any, b: Any, *, out: Tensor | None) -> Tensor:
    divisor = _scalar(b)
    return _mapped(a, lambda rows: rows / divisor, out)


def _copy(x: Tensor, *, dtype: DType, out: Tensor | None, **layout: Any) -> Tensor:
    return _mapped(x, lambda rows: rows.to(dtype, copy=True), out)


def _assign(target: Tensor, source: Operand, *, out: Tensor | None) -> Tensor:
    if isinstance(source, Tensor) and source.is_sparse:
        check_shape("src", source, target.shape)
        return _copy(source, dtype=target.dtype, out=out)
    if isinstance(source, Tensor) or source != 0:
        refuse()
    positions, rows = payload_of(target).positions[:0], rows_of(target).detach()[:0]
    return _deliver(sparse_rows(positions.clone(), rows.clone(), len(target), True), out)


def _add(a: Operand, b: Operand, alpha: Number = 1, *, out: Tensor | None) -> Tensor:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        refuse()
    check_shape("other", b, a.shape)
    if not b.is_sparse:
        total = to_dense(a).add(b, alpha=alpha)
        if out is None:
            return total
        # A weight that is also used densely gets both kinds of gradient, and their sum is dense.
        out._take_payload(total := total.to(out.dtype))
        return attach(out, edge_of(total))
    positions, rows = payload_of(b).positions, rows_of(b) if alpha == 1 else rows_of(b) * alpha
    if a.is_sparse:
        joined = cat([payload_of(a).positions, positions]), cat([rows_of(a), rows])
        total = sparse_rows(*joined, len(a))
        # However often gradients accumulate, they stay within twice the dense size.
        return _deliver(coalesce(total) if _nnz(total) > 2 * len(a) else total, out)
    if out is None:
        out = a.to(promote_types(a.dtype, b.dtype), copy=True)
    return out.index_add_(0, positions, rows.to(out.dtype))


RULES.update(
    add=_add,
    add_scaled=_add,
    sub=lambda a, b, out: _add(a, b, -1, out=out),
    neg=lambda x, out: _mapped(x, lambda rows: -rows, out),
    mul=_mul,
    div=_div,
    copy=_copy,
    assign=_assign,
)
