"""Filling, copying, views, and writes through views."""

from __future__ import annotations

from typing import Any

import numpy as np

from rillflow._core.dtype import DType, bool_, float32
from rillflow.export._capture.expressions import Expr, build
from rillflow.export._capture.ir import Node, Value
from rillflow.export._onnx import movement, sizes
from rillflow.export._onnx.graph import (
    Inexpressible,
    Term,
    cast,
    emit,
    integers,
    working_dtype,
)
from rillflow.export._onnx.lowerings.recurrence import History
from rillflow.export._onnx.lowerings.table import LOWERINGS, lowering
from rillflow.export._onnx.movement import END, concat, iota, moved, reshape, shaped, sliced, take
from rillflow.export._onnx.refusals import FOR_OPERANDS


@lowering("full")
def _full(node: Node, value: Any, *, shape: Any, dtype: DType, **attrs: Any) -> Term:
    return movement.filled(shape, 0 if value is None else value, working_dtype(dtype))


@lowering("iota")
def _iota(node: Node, *, count: Any, **attrs: Any) -> Term:
    return iota(count)


@lowering("uniform")
def _uniform(node: Node, *draw: Any, shape: Any, dtype: DType, **attrs: Any) -> Term:
    if not dtype.is_floating_point:
        raise Inexpressible(FOR_OPERANDS["random integers"])
    return emit("RandomUniformLike", movement.filled(shape, 0, dtype))


@lowering("copy", "transfer", widens=False)
def _copy(node: Node, x: Term, **attrs: Any) -> Term:
    return x


@lowering("view", widens=False)
def _view(node: Node, x: Term, *, shape: Any) -> Term:
    return reshape(x, shape)


@lowering("permute", widens=False)
def _permute(node: Node, x: Term, *, dims: Any) -> Term:
    return movement.transpose(x, dims)


@lowering("expand")
def _expand(node: Node, x: Term, *, shape: Any) -> Term:
    return movement.expand(x, shape)


@lowering("unsqueeze", widens=False)
def _unsqueeze(node: Node, x: Term, *, dim: int) -> Term:
    return movement.unsqueeze(x, dim)


@lowering("squeeze", widens=False)
def _squeeze(node: Node, x: Term, *, dims: Any) -> Term:
    return movement.squeeze(x, *dims)


@lowering("slice", widens=False)
def _slice(node: Node, x: Term, *, dim: int, span: Any) -> Term:
    start, length, step = span
    if isinstance(x, History):
        return x.steps(dim, span)
    step = 1 if length == 1 else step
    stop = build("add", start, build("mul", length, step))
    return sliced(x, dim, start, END if stop == x.shape[dim] else stop, step)


@lowering("select", widens=False)
def _select(node: Node, x: Term, *, dim: int, index: Any) -> Term:
    return x.last(dim, index) if isinstance(x, History) else take(x, dim, sizes.scalar(index))


@lowering("diagonal", widens=False)
def _diagonal(node: Node, x: Term, *, dims: Any, offset: Any) -> Term:
    *others, length = node.results[0].shape
    rows, columns = (x.shape[d] for d in dims)
    order = [*(d for d in range(len(x.shape)) if d not in dims), *dims]
    flat = reshape(movement.transpose(x, order), [*others, sizes.product([rows, columns])])
    above, below = build("max", offset, 0), build("max", build("mul", -1, offset), 0)
    first = build("add", above, build("mul", below, columns))
    positions = iota(length) * sizes.size(build("add", columns, 1)) + sizes.size(first)
    return take(flat, len(others), positions)


@lowering("unfold", widens=False)
def _unfold(node: Node, x: Term, *, dim: int, size: Any, step: Any) -> Term:
    starts = movement.unsqueeze(iota(node.results[0].shape[dim]) * sizes.size(step), 1)
    rank = len(x.shape)
    return moved(take(x, dim, starts + iota(size)), rank + 1, dim + 1, rank)


@lowering("as_strided", widens=False)
def _as_strided(node: Node, x: Term, *, shape: Any, strides: Any, offset: int) -> Term:
    steps = (i * stride for i, stride in zip(np.indices(shape), strides, strict=True))
    return take(x, 0, integers(sum(steps, offset)))


@lowering("update")
def _update(node: Node, x: Term, new: Term, *, view: str, **attrs: Any) -> Term:
    dim = attrs.get("dim", 0)
    if view == "select" and type(index := attrs["index"]) is not Expr:
        stop = END if index == -1 else index + 1
        pieces = [sliced(x, dim, 0, index), movement.unsqueeze(new, dim), sliced(x, dim, stop, END)]
        return concat(pieces[index == 0 : 3 - (stop in (END, x.shape[dim]))], dim)
    if view == "slice" and attrs["span"][2] == 1:
        start, stop = attrs["span"][0], build("add", *attrs["span"][:2])
        pieces = [sliced(x, dim, 0, start), new, sliced(x, dim, stop, END)]
        return concat(pieces[start == 0 : 3 - (stop == x.shape[dim])], dim)
    # The same view of the elements' positions says where the new ones go.
    total, count = sizes.product(x.shape), sizes.product(new.shape)
    viewing = Node(view, [], attrs, [Value(new.shape, new.dtype)], node.origin)
    places = LOWERINGS[view].function(viewing, reshape(iota(total), x.shape), **attrs)
    places = reshape(shaped(places, new.shape), [count])
    flat = emit("ScatterElements", reshape(x, [total]), places, reshape(new, [count]))
    return reshape(shaped(flat, [total]), x.shape)


@lowering("flip", widens=False)
def _flip(node: Node, x: Term, *, dims: Any) -> Term:
    for dim in dims:
        x = movement.flip(x, dim)
    return x


@lowering("cat", widens=False)
def _cat(node: Node, *pieces: Term, dim: int) -> Term:
    return concat([x for x in pieces if x.shape[dim] != 0] or pieces[:1], dim)


@lowering("pad")
def _pad(node: Node, x: Term, *, widths: Any, mode: str) -> Term:
    before, after = zip(*widths, strict=True)
    if mode != "circular":
        x = cast(x, float32) if x.dtype is bool_ else x
        return movement.pad(x, before, after, "edge" if mode == "replicate" else mode)
    for dim, (size, head, tail) in enumerate(zip(x.shape, before, after, strict=True)):
        if head != 0 or tail != 0:
            start = build("add", size, build("mul", -1, head))
            x = concat([sliced(x, dim, start, END), x, sliced(x, dim, 0, tail)], dim)
    return x
