"""The handler of sparse gradients, which can be copied, scaled and added, and nothing else.

It works above autograd. A rule computes on the stored rows, which are plain tensors, so autograd
records those calls.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.annotations import DType, Number, Operand, Tensor
from rillflow._core.autograd.graph import attach, edge_of
from rillflow._core.checks import check_shape
from rillflow._core.dispatch.call import Call, handler
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import promote_types
from rillflow._core.sparse import overwrite, payload_of, refuse, rows_of, sparse_rows
from rillflow._ops.shape.shaping import cat


@handler("sparse")
class SparseCall(Call):
    """Runs the primitive's rule in place of inference, autograd and the kernel."""

    def __init__(
        self, primitive: Primitive[Any], operands: Sequence[Any], attrs: dict[str, Any]
    ) -> None:
        rule = functools.partial(_RULES.get(primitive.name) or refuse(), **attrs)

        def redispatch(operands: Sequence[Any], out: Any) -> Any:
            result = rule(*operands, out=out)
            return result if out is None else out

        self.redispatch = redispatch


def _into(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    return overwrite(out, result) if out.is_sparse else refuse()


def _map_rows(x: Tensor, function: Callable[[Tensor], Tensor], out: Tensor | None) -> Tensor:
    """Apply a linear function to the rows."""
    payload = payload_of(x)
    rows = function(rows_of(x))
    return _into(sparse_rows(payload.positions.clone(), rows, len(x), payload.coalesced), out)


def _is_sparse(x: Operand) -> bool:
    return isinstance(x, Tensor) and x.is_sparse


def _scalar(x: Operand) -> Operand:
    return refuse() if isinstance(x, Tensor) and x.ndim else x


def _mul(a: Any, b: Any, *, out: Tensor | None) -> Tensor:
    x, factor = (a, b) if _is_sparse(a) else (b, a)
    return _map_rows(x, lambda rows: rows * _scalar(factor), out)


def _div(a: Any, b: Any, *, out: Tensor | None) -> Tensor:
    divisor = _scalar(b)
    return _map_rows(a, lambda rows: rows / divisor, out)


def _copy(x: Tensor, *, dtype: DType, out: Tensor | None, **layout: Any) -> Tensor:
    return _map_rows(x, lambda rows: rows.to(dtype, copy=True), out)


def _assign(target: Tensor, source: Operand, *, out: Tensor | None) -> Tensor:
    if isinstance(source, Tensor) and source.is_sparse:
        check_shape("src", source, target.shape)
        return _copy(source, dtype=target.dtype, out=out)
    if isinstance(source, Tensor) or source != 0:
        refuse()
    positions, rows = payload_of(target).positions[:0], rows_of(target).detach()[:0]
    return _into(sparse_rows(positions.clone(), rows.clone(), len(target), True), out)


def _add(a: Operand, b: Operand, alpha: Number = 1, *, out: Tensor | None) -> Tensor:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        refuse()
    check_shape("other", b, a.shape)
    if not b.is_sparse:
        total = a.to_dense().add(b, alpha=alpha)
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
        return _into(total.coalesce() if total._nnz() > 2 * len(a) else total, out)
    if out is None:
        out = a.to(promote_types(a.dtype, b.dtype), copy=True)
    return out.index_add_(0, positions, rows.to(out.dtype))


_RULES: dict[str, Callable[..., Tensor]] = {
    "add": _add,
    "add_scaled": _add,
    "sub": lambda a, b, out: _add(a, b, -1, out=out),
    "neg": lambda x, out: _map_rows(x, lambda rows: -rows, out),
    "mul": _mul,
    "div": _div,
    "copy": _copy,
    "assign": _assign,
}
"""By a primitive's name: `rule(*operands, out, **attrs)`."""
