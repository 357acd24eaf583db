"""Gathering, scattering and sorting. Runtimes check the positions, and wrap negative ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rillflow._core.dtype import int64
from rillflow.export._capture.ir import Node
from rillflow.export._onnx import sizes
from rillflow.export._onnx.graph import Term, cast, emit, emit_several, need_opset, numeric
from rillflow.export._onnx.lowerings.table import lowering
from rillflow.export._onnx.movement import END, concat, expand, sliced, take, transpose, unsqueeze


@lowering("embedding", widens=False)
def _embedding(node: Node, weight: Term, index: Term, **attrs: Any) -> Term:
    return take(weight, 0, index)


def _spanned(indices: Sequence[Term]) -> list[Any]:
    """The shape that they broadcast to."""
    rank = max(len(x.shape) for x in indices)
    shapes = [(1,) * (rank - len(x.shape)) + x.shape for x in indices]
    return [next((n for n in column if n != 1), 1) for column in zip(*shapes, strict=True)]


def _coordinates(indices: Sequence[Term]) -> Term:
    shape = _spanned(indices)
    return concat([unsqueeze(expand(cast(x, int64), shape), len(shape)) for x in indices], -1)


def _to_front(rank: int, dim: int, count: int) -> list[int]:
    return [*range(dim, dim + count), *range(dim), *range(dim + count, rank)]


def _inverse(order: list[int]) -> list[int]:
    return list(map(order.index, range(len(order))))


@lowering("index", widens=False)
def _index(node: Node, x: Term, *indices: Term, dim: int, wrap: bool) -> Term:
    if len(indices) == 1:
        return take(x, dim, indices[0])
    front = transpose(x, _to_front(len(x.shape), dim, len(indices)))
    order = _to_front(len(node.results[0].shape), dim, len(_spanned(indices)))
    return transpose(emit("GatherND", front, _coordinates(indices)), _inverse(order))


def _scattered(op: str, x: Term, places: Term, new: Term, how: str | None, **attrs: Any) -> Term:
    if how is None:
        return emit(op, x, places, new, **attrs)
    need_opset(16 if how in ("add", "mul") else 18)
    return cast(emit(op, numeric(x), places, numeric(new), reduction=how, **attrs), x.dtype)


@lowering("index_put")
def _index_put(
    node: Node, x: Term, values: Term, *indices: Term, dim: int, wrap: bool, accumulate: bool
) -> Term:
    spanned, order = _spanned(indices), _to_front(len(x.shape), dim, len(indices))
    shape = [*x.shape[:dim], *spanned, *x.shape[dim + len(indices) :]]
    values = transpose(expand(values, shape), _to_front(len(shape), dim, len(spanned)))
    how = "add" if accumulate else None
    written = _scattered("ScatterND", transpose(x, order), _coordinates(indices), values, how)
    return transpose(written, _inverse(order))


@lowering("gather", widens=False)
def _gather(node: Node, x: Term, index: Term, *, dim: int) -> Term:
    return emit("GatherElements", x, index, axis=dim)


@lowering("scatter", "scatter_reduce")
def _scatter(
    node: Node,
    x: Term,
    index: Term,
    source: Term,
    *,
    dim: int,
    accumulate: bool = False,
    reduce: str = "",
) -> Term:
    how = "add" if accumulate else {"prod": "mul", "amax": "max", "amin": "min"}.get(reduce)
    return _scattered("ScatterElements", x, index, expand(source, index.shape), how, axis=dim)


def _best(x: Term, dim: int, k: Any, largest: bool) -> list[Term]:
    """The `k` best elements and their positions, in order. Of equal ones the earlier come first."""
    x = numeric(x)
    inputs = x, sizes.vector([k])
    return emit_several("TopK", inputs, [x.dtype, int64], axis=dim, largest=int(largest))


@lowering("argsort")
def _argsort(node: Node, x: Term, *, dim: int, descending: bool) -> Term:
    return _best(x, dim, x.shape[dim], descending)[1]


@lowering("topk_indices")
def _topk_indices(node: Node, x: Term, *, dim: int, k: Any, largest: bool) -> Term:
    return _best(_best(x, dim, k, largest)[1], dim, k, largest=False)[0]


@lowering("kthvalue_index")
def _kthvalue_index(node: Node, x: Term, *, dim: int, k: Any) -> Term:
    return sliced(_best(x, dim, k, largest=False)[1], dim, -1, END)
