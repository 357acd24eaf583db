"""The parts of a sparse tensor. They share its memory."""

from __future__ import annotations

from typing import Any

from rillflow._core.annotations import Layout, Tensor
from rillflow._core.autograd.views import link_to
from rillflow._core.dispatch.operator import METHOD, PROPERTY, operator
from rillflow._ops.sparse.pattern import COO, CSR, INDEX_NAMES, Pattern
from rillflow._ops.sparse.storage import (
    coalesced,
    is_recorded,
    is_sparse,
    own_pattern,
    pattern_of,
    storage_of,
    values_of,
)


def _pattern_in(input: Tensor, layout: Layout) -> Pattern:
    if input.layout is not layout:
        raise RuntimeError(f"input must have the layout {layout}, got {input.layout}")
    return pattern_of(input)


def _exposed(input: Tensor, layout: Layout) -> Pattern:
    _pattern_in(input, layout)
    return own_pattern(input)


@operator(PROPERTY)
def is_sparse_csr(input: Tensor) -> bool:
    """Whether the tensor is stored as compressed sparse rows."""
    return input.layout is CSR


@operator(METHOD)
def sparse_dim(input: Tensor) -> int:
    """How many dimensions the indices cover, apart from a compressed layout's batch."""
    if not is_sparse(input):
        return 0
    return len(pattern_of(input).sizes) if input.is_sparse else 2


@operator(METHOD)
def dense_dim(input: Tensor) -> int:
    """How many dimensions each stored value has."""
    return storage_of(input).values.ndim - 1 if is_sparse(input) else input.ndim


@operator(METHOD)
def is_coalesced(input: Tensor) -> bool:
    """Whether a COO tensor is known to have its entries in order, each in a place of its own."""
    return _pattern_in(input, COO).is_coalesced


@operator(METHOD, planned=False)
def coalesce(input: Tensor) -> Tensor:
    """A COO tensor with its entries in order, and those in one place added up.

    >>> flow.sparse_coo_tensor([[2, 0, 2]], [1, 2, 3]).coalesce().values()
    tensor([2, 4])
    """
    _pattern_in(input, COO)
    return coalesced(input)


@operator(METHOD, planned=False)
def _coalesced_(input: Tensor, coalesced: bool) -> Tensor:
    """Set what `is_coalesced` says. It says so only if that is true."""
    old = _pattern_in(input, COO)
    new = Pattern(COO, old.sizes, old.indices, coalesced=None if coalesced else False)
    storage_of(input).pattern, new.is_exposed = new, old.is_exposed
    return input


def _check_coalesced(input: Tensor) -> None:
    if not is_coalesced(input):
        raise RuntimeError("entries may repeat in this sparse tensor; call coalesce() first")


@operator(METHOD, planned=False)
def _indices(input: Tensor) -> Tensor:
    """Like `indices`, but entries may repeat."""
    return _exposed(input, COO).indices._alias()


@operator(METHOD, planned=False)
def indices(input: Tensor) -> Tensor:
    """The coordinates of a coalesced COO tensor's entries, a column for each."""
    _check_coalesced(input)
    return _indices(input)


@operator(METHOD, planned=False)
def _values(input: Tensor) -> Tensor:
    """Like `values`, but detached, and entries may repeat."""
    return _in_batches(input, storage_of(input).values.detach())


def _repeats(pattern: Pattern) -> bool:
    return not pattern.is_unique and pattern.sorted_into(COO)[0].count < pattern.count


def _in_batches(x: Tensor, flat: Tensor) -> Tensor:
    if x.is_sparse or len(pattern_of(x).sizes) == 2:
        return flat
    return flat.unflatten(0, pattern_of(x).compressed()[1].shape)


@operator(METHOD, planned=False)
def values(input: Tensor) -> Tensor:
    """The value of each entry. Gradients flow through them."""
    pattern = pattern_of(input)
    if input.is_sparse:
        _check_coalesced(input)
    elif is_recorded(input) and _repeats(pattern):
        raise RuntimeError("entries repeat, so they have no gradients; use to_sparse() first")
    flat = values_of(input)
    # As an untracked view, it refuses a write that the sparse tensor's history would miss.
    flat._view = link_to(storage_of(input).values, (), tracked=False)
    return _in_batches(input, flat)


@operator(METHOD)
def _nnz(input: Tensor) -> int:
    """The number of entries or, in a compressed batch, that of each matrix."""
    pattern = pattern_of(input)
    return pattern.count if input.is_sparse else pattern.compressed()[1].shape[-1]


def _compressed(layout: Layout, position: int, doc: str) -> None:
    def part(input: Tensor) -> Tensor:
        return _exposed(input, layout).compressed()[position]._alias()

    part.__doc__ = doc
    operator(METHOD, name=INDEX_NAMES[layout][position], planned=False)(part)


_compressed(CSR, 0, "Where each row's entries start in a CSR tensor, and then where the last ends.")
_compressed(CSR, 1, "The column of each entry in a CSR tensor.")
_compressed(Layout.sparse_csc, 0, "Like `crow_indices`, for the columns of a CSC tensor.")
_compressed(Layout.sparse_csc, 1, "The row of each entry in a CSC tensor.")


def named_parts(x: Tensor) -> dict[str, Any]:
    """The tensors that a sparse one is built from, by the names that its constructor has."""
    if x.is_sparse:
        return {"indices": pattern_of(x).indices, "values": _values(x)}
    parts = dict(zip(INDEX_NAMES[x.layout], pattern_of(x).compressed(), strict=True))
    return parts | {"values": _values(x)}
