"""Rearranging and reducing terms, in the form that each opset wants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rillflow._core.dtype import DType
from rillflow.export._capture.expressions import Expr
from rillflow.export._onnx.graph import Term, constant, emit, has_opset, integers
from rillflow.export._onnx.sizes import scalar, vector

END = 2**63 - 1


def shaped(x: Term, shape: Sequence[Any]) -> Term:
    x.shape = tuple(shape)
    return x


def with_axes(op: str, x: Term, axes: Sequence[int], **attrs: Any) -> Term:
    """The axes became an input in opset 13, and for most reductions in 18."""
    if has_opset(13 if op in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
        return emit(op, x, integers(list(axes)), **attrs)
    return emit(op, x, axes=list(axes), **attrs)


def reduce(op: str, x: Term, dims: Sequence[int], keepdim: bool) -> Term:
    return with_axes(f"Reduce{op}", x, dims, keepdims=int(keepdim)) if dims else x


def unsqueeze(x: Term, *dims: int) -> Term:
    return with_axes("Unsqueeze", x, dims) if dims else x


def squeeze(x: Term, *dims: int) -> Term:
    return with_axes("Squeeze", x, dims) if dims else x


def reshape(x: Term, shape: Sequence[Any]) -> Term:
    """Runtimes fuse best around a constant shape, where 0 keeps a size and -1 takes the rest."""
    if (shape := tuple(shape)) == x.shape:
        return x
    if x.array is not None and Expr not in map(type, shape):
        return constant(x.array.reshape(shape))
    if (node := x.made_by("Reshape")) and node.inputs[0] and node.inputs[0].shape is not None:
        return reshape(node.inputs[0], shape)
    old = x.shape or ()
    sizes = [0 if type(n) is Expr and old[d : d + 1] == (n,) else n for d, n in enumerate(shape)]
    if 0 not in shape and list(map(type, sizes)).count(Expr) <= 1:
        sizes = [-1 if type(n) is Expr else n for n in sizes]
        return shaped(emit("Reshape", x, integers(sizes)), shape)
    if has_opset(14):
        return shaped(emit("Reshape", x, vector(shape), allowzero=1), shape)
    return (
        filled(shape, 0, x.dtype)
        if 0 in shape
        else shaped(emit("Reshape", x, vector(shape)), shape)
    )


def transpose(x: Term, dims: Sequence[int]) -> Term:
    if list(dims) == sorted(dims):
        return x
    if x.array is not None:
        return constant(x.array.transpose(dims))
    if (node := x.made_by("Transpose")) and node.inputs[0]:
        return transpose(node.inputs[0], [node.attrs["perm"][d] for d in dims])
    result = emit("Transpose", x, perm=list(dims))
    return result if x.shape is None else shaped(result, [x.shape[d] for d in dims])


def moved(x: Term, rank: int, source: int, destination: int) -> Term:
    dims = [d for d in range(rank) if d != source]
    dims.insert(destination, source)
    return transpose(x, dims)


def expand(x: Term, shape: Sequence[Any]) -> Term:
    if x.shape == tuple(shape):
        return x
    old = (1,) * len(shape) + tuple(x.shape or ())
    sizes = [
        1 if n == own else n for n, own in zip(shape, old[len(old) - len(shape) :], strict=True)
    ]
    return shaped(emit("Expand", x, vector(sizes)), shape)


def filled(shape: Sequence[Any], value: Any, dtype: DType) -> Term:
    return expand(shaped(scalar(value, dtype), ()), shape)


def sliced(x: Term, dim: int, start: Any, stop: Any, step: int = 1) -> Term:
    return emit("Slice", x, vector([start]), vector([stop]), integers([dim]), integers([step]))


def flip(x: Term, dim: int) -> Term:
    return sliced(x, dim, -1, -END, -1)


def concat(pieces: Sequence[Term], dim: int) -> Term:
    return emit("Concat", *pieces, axis=dim) if len(pieces) > 1 else pieces[0]


def take(x: Term, dim: int, positions: Term) -> Term:
    return emit("Gather", x, positions, axis=dim)


def iota(count: Any) -> Term:
    return shaped(emit("Range", integers(0), scalar(count), integers(1)), [count])


def pad(x: Term, before: Sequence[Any], after: Sequence[Any], mode: str = "constant") -> Term:
    return emit("Pad", x, vector([*before, *after]), mode=mode)
