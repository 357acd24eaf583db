"""Reductions, scans and matrix products."""

from __future__ import annotations

from typing import Any

from rillflow._core.dtype import bool_, float64, int32, int64
from rillflow.export._capture.expressions import build
from rillflow.export._capture.ir import Node
from rillflow.export._capture.proofs import Prover
from rillflow.export._onnx.graph import (
    Term,
    cast,
    current,
    emit,
    has_opset,
    integers,
    numeric,
    working_dtype,
)
from rillflow.export._onnx.lowerings.table import lowering
from rillflow.export._onnx.movement import moved, reduce, transpose
from rillflow.export._onnx.sizes import product, scalar


def _as_result(node: Node, x: Term) -> Term:
    return numeric(cast(x, working_dtype(node.results[0].dtype)))


@lowering("sum", "prod")
def _total(node: Node, x: Term, *, dims: Any, keepdim: bool) -> Term:
    return reduce(node.op.title(), _as_result(node, x), dims, keepdim)


@lowering("mean")
def _mean(node: Node, x: Term, *, dims: Any, keepdim: bool) -> Term:
    """ONNX leaves the mean of nothing open, and runtimes give 0. Pooling never asks for it."""
    count, x = product([x.shape[dim] for dim in dims]), _as_result(node, x)
    is_filled = Prover(current().program.ranges).truth(build("ge", count, 1))
    if is_filled or "pool" in node.origin.operator:
        return reduce("Mean", x, dims, keepdim)
    return reduce("Sum", x, dims, keepdim) / scalar(count, x.dtype)


@lowering("any")
def _any(node: Node, x: Term, *, dims: Any, keepdim: bool) -> Term:
    return reduce("Max", cast(cast(x, bool_), int32), dims, keepdim) > 0


@lowering("extreme")
def _extreme(node: Node, x: Term, *, dims: Any, keepdim: bool, largest: bool) -> Term:
    return reduce("Max" if largest else "Min", numeric(x), dims, keepdim)


@lowering("arg_extreme")
def _arg_extreme(node: Node, x: Term, *, dims: Any, keepdim: bool, largest: bool) -> Term:
    if not x.shape:
        return integers(0)
    x = cast(x, float64) if x.dtype is int64 and not has_opset(13) else numeric(x)
    op = "ArgMax" if largest else "ArgMin"
    return emit(op, x, dtype=int64, axis=dims[0], keepdims=int(keepdim))


@lowering("cumsum")
def _cumsum(node: Node, x: Term, *, dim: int) -> Term:
    return emit("CumSum", _as_result(node, x), integers(dim))


@lowering("softmax")
def _softmax(node: Node, x: Term, *, dim: int, log: bool) -> Term:
    """Before opset 13, it runs over all dimensions from its axis on."""
    op, rank = "LogSoftmax" if log else "Softmax", len(x.shape)
    if has_opset(13):
        return emit(op, x, axis=dim)
    return moved(emit(op, moved(x, rank, dim, rank - 1), axis=rank - 1), rank, rank - 1, dim)


@lowering("matmul")
def _matmul(node: Node, a: Term, b: Term) -> Term:
    return emit("MatMul", a, b)


@lowering("linear")
def _linear(node: Node, x: Term, weight: Term, bias: Term | None) -> Term:
    if len(x.shape) == 2 and bias is not None and x.is_float:
        if flipped := weight.made_by("Transpose"):
            return emit("Gemm", x, flipped.inputs[0], bias)
        return emit("Gemm", x, weight, bias, transB=1)
    product = emit("MatMul", x, transpose(weight, (1, 0)))
    return product if bias is None else product + bias
