"""Norms and attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rillflow._core.dtype import bool_, computing_dtype, int32
from rillflow.export._capture.expressions import build
from rillflow.export._capture.ir import Node
from rillflow.export._onnx import functions as m
from rillflow.export._onnx import sizes
from rillflow.export._onnx.graph import Term, cast, constant, emit, has_opset, where
from rillflow.export._onnx.lowerings.table import lowering
from rillflow.export._onnx.movement import (
    filled,
    iota,
    reduce,
    reshape,
    shaped,
    transpose,
    unsqueeze,
)


def _or_filled(vector: Term | None, value: int, size: Any, like: Term) -> Term:
    if vector is not None:
        return cast(vector, like.dtype)
    if type(size) is int:
        return constant(np.full(size, value), like.dtype)
    return filled([size], value, like.dtype)


def _affine(x: Term, weight: Term | None, bias: Term | None) -> Term:
    x = x if weight is None else x * cast(weight, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


@lowering("batch_norm")
def _batch_norm(
    node: Node,
    x: Term,
    mean: Term,
    variance: Term,
    weight: Any,
    bias: Any,
    *,
    eps: float,
    **attrs: Any,
) -> Term:
    x, channels = cast(x, mean.dtype), x.shape[1]
    affine = _or_filled(weight, 1, channels, x), _or_filled(bias, 0, channels, x)
    return emit("BatchNormalization", x, *affine, mean, variance, epsilon=eps)


@lowering("row_norm")
def _row_norm(node: Node, x: Term, weight: Any, bias: Any, *, eps: float, centred: bool) -> Term:
    if has_opset(17 if centred else 23):
        scale = _or_filled(weight, 1, x.shape[-1], x)
        if centred:
            return emit("LayerNormalization", x, scale, bias and cast(bias, x.dtype), epsilon=eps)
        return _affine(emit("RMSNormalization", x, scale, epsilon=eps), None, bias)
    x = cast(x, computing_dtype(x.dtype))  # Runtimes recognise this order of operators.
    x = x - reduce("Mean", x, [-1], True) if centred else x
    return _affine(x / m.sqrt(reduce("Mean", m.power(x, 2.0), [-1], True) + eps), weight, bias)


@lowering("group_norm")
def _group_norm(node: Node, x: Term, weight: Any, bias: Any, *, groups: int, eps: float) -> Term:
    """As an instance norm of the groups, which more runtimes have a kernel for."""
    (batch, channels, *size), ones = x.shape, [1] * (len(x.shape) - 2)
    if groups == channels and size:
        affine = _or_filled(weight, 1, channels, x), _or_filled(bias, 0, channels, x)
        return emit("InstanceNormalization", x, *affine, epsilon=eps)
    rows = [batch, groups, build("floordiv", sizes.product(x.shape[1:]), groups)]
    plain = _or_filled(None, 1, groups, x), _or_filled(None, 0, groups, x)
    standard = emit("InstanceNormalization", reshape(x, rows), *plain, epsilon=eps)
    weight, bias = (y and reshape(y, [channels, *ones]) for y in (weight, bias))
    return _affine(reshape(shaped(standard, rows), x.shape), weight, bias)


def _additive(q: Term, k: Term, mask: Term | None, causal: bool) -> Term | None:
    hidden = constant(-math.inf, q.dtype)
    if mask is not None:
        mask = where(mask, 0, hidden) if mask.dtype is bool_ else cast(mask, q.dtype)
    if not causal:
        return mask
    return where(iota(k.shape[-2]) > unsqueeze(iota(q.shape[-2]), 1), hidden, mask or 0)


@lowering("attention")
def _attention(
    node: Node,
    q: Term,
    k: Term,
    v: Term,
    mask: Any,
    seeds: Any,
    *,
    causal: bool,
    scale: Any,
    **attrs: Any,
) -> Term:
    """Layers that share a mask share all that is computed from it. Dropout is decomposed."""
    rank = len(q.shape)
    is_native = has_opset(23) and rank == 4 and type(scale) is float and scale > 0
    bias, blind = _additive(q, k, mask, causal and (mask is not None or not is_native)), None
    if bias is not None and mask is not None:  # A query that sees no key gives zeros.
        blind = reduce("Max", cast(bias != -math.inf, int32), [-1], True) == 0
        bias = where(blind, 0, bias)
    if is_native:
        bias = bias and emit("Expand", bias, sizes.vector([q.shape[-2], k.shape[-2]]))
        is_causal = int(causal and mask is None)
        result = emit("Attention", q, k, v, bias, scale=scale, is_causal=is_causal)
    else:
        keys, factor = (
            transpose(k, [*range(rank - 2), rank - 1, rank - 2]),
            sizes.scalar(scale, q.dtype),
        )
        if q.dtype._is_half:  # The plain product might overflow.
            scores = emit("MatMul", q * factor, keys)
        else:
            scores = emit("MatMul", q, keys) * factor
        weights = emit("Softmax", scores if bias is None else scores + bias, axis=rank - 1)
        result = emit("MatMul", weights, v)
    return result if blind is None else where(blind, 0, result)
