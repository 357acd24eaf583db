"""The storage of a sparse gradient: some rows of a matrix, which add up where positions repeat.

Its spec has the kind "sparse", so calls on it go to the handler in `_transforms/sparse.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

from rillflow._core.autograd.graph import Grads, Node, attach, edge_of
from rillflow._core.modes import modes
from rillflow._core.spec import Layout, Spec
from rillflow._core.storage import Storage
from rillflow._core.tensor import Tensor, assemble


def refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "a sparse gradient can only be copied, scaled and added; convert it with to_dense() first"
    )


class SparseSpec(Spec):
    """The spec of a matrix that stores only some rows."""

    __slots__ = ()
    kind = "sparse"
    to_plain = refuse


class SparseRows(Storage):
    """Positions, and a row for each. In-place operators replace them for all aliases."""

    __slots__ = ("coalesced", "positions", "rows")

    def __init__(self, spec: Spec, positions: Tensor, rows: Tensor, coalesced: bool) -> None:
        # It counts as exported since `_values()` hands the rows out, to be written unnoticed.
        super().__init__(None, spec, exported=True)  # type: ignore[arg-type]
        self.positions, self.rows, self.coalesced = positions, rows, coalesced

    window = admit = export = refuse

    def copy(self) -> SparseRows:
        return SparseRows(
            self.spec, self.positions.clone(), self.rows.detach().clone(), self.coalesced
        )

    def __repr__(self) -> str:
        fields = [
            f"indices={self.positions.unsqueeze(0)!r}".replace("\n", "\n" + " " * len("indices=")),
            f"values={self.rows.detach()!r}".replace("\n", "\n" + " " * len("values=")),
            f"size={self.spec.shape}, nnz={len(self.rows)}, layout={Layout.sparse_coo}",
        ]
        return "tensor(" + ",\n".join(fields).replace("\n", "\n" + " " * len("tensor(")) + ")"


class SparseRowsBackward(Node):
    """The autograd node from a sparse gradient to its rows, under `create_graph`."""

    __slots__ = ("positions",)

    def __init__(self, payload: SparseRows) -> None:
        payload.rows._refresh()
        super().__init__([edge_of(payload.rows)], [payload.spec])
        self.positions = payload.positions

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        return [None if g is None else g.to_dense().index_select(0, self.positions) for g in grads]


@functools.lru_cache(maxsize=256)
def _sparse_spec(dense: Spec) -> SparseSpec:
    return SparseSpec(dense.shape, dense.dtype, dense.device, dense.strides)


def _attach_to_rows(tensor: Tensor, payload: SparseRows) -> Tensor:
    recorded = modes.grad and payload.rows.requires_grad
    return attach(tensor, (SparseRowsBackward(payload), 0) if recorded else None)


def sparse_rows(positions: Tensor, rows: Tensor, height: int, coalesced: bool = False) -> Tensor:
    """A sparse matrix. It is `coalesced` if its positions are known to increase."""
    payload = SparseRows(rows._spec.new((height, rows.shape[1])), positions, rows, coalesced)
    return _attach_to_rows(assemble(_sparse_spec(payload.spec), payload, 0, [0]), payload)


def payload_of(tensor: Tensor) -> SparseRows:
    if not isinstance(payload := tensor._storage, SparseRows):
        raise RuntimeError("input must be a sparse gradient, got a dense tensor")
    return payload


def rows_of(tensor: Tensor) -> Tensor:
    """The stored rows. Aliases share them, so for a detached alias they are detached too."""
    rows = payload_of(tensor).rows
    return rows if tensor.requires_grad and modes.grad else rows.detach()


def overwrite(target: Tensor, source: Tensor) -> Tensor:
    """Replace a sparse tensor's contents, for all its aliases, by those of a fresh one."""
    payload, new = payload_of(target), payload_of(source)
    payload.positions, payload.coalesced = new.positions, new.coalesced
    payload.rows = rows_of(source).to(target.dtype)
    target._versions[0] += 1
    return _attach_to_rows(target, payload)
