"""Fold batch norm with fixed statistics into the convolution before it."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from rillflow._core.dtype import computing_dtype
from rillflow._core.tensor import Tensor
from rillflow._graph.ir import Node, Program, Value
from rillflow._graph.passes.hoisting import invariant_values
from rillflow._graph.passes.rewriting import traced
from rillflow._ops.nn.convolution import conv_p
from rillflow._ops.nn.normalization import batch_norm_p, per_channel


def channel_scale(variance: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return (1.0 if weight is None else weight) / (variance + eps).sqrt()


def _folded(
    x: Tensor, filters: Tensor, offset: Any, *norm: Any, eps: float, attrs: dict[str, Any]
) -> Tensor:
    mean, variance, weight, bias = norm
    scale = channel_scale(variance, weight, eps)
    result = conv_p(x, filters * scale.view(-1, *[1] * (filters.ndim - 1)), **attrs)
    shift = (0.0 if offset is None else offset.flatten()) * scale - mean * scale
    return result + per_channel(shift if bias is None else shift + bias, result)


def fold_batch_norm(program: Program, weights: Collection[Value]) -> None:
    producers, uses = program.producers(), program.use_counts()
    invariant = invariant_values(program, weights)

    def maker(value: Any, name: str) -> Node | None:
        node = producers.get(value)
        return node if node and node.primitive.name == name and uses[value] == 1 else None

    nodes: list[Node] = []
    results = {}
    for node in program.nodes:
        nodes.append(node)
        if node.primitive is not batch_norm_p or not invariant.issuperset(node.values[1:]):
            continue
        x, offset = node.operands[0], None
        if computing_dtype(x.spec.dtype) is not x.spec.dtype:
            continue  # In half precision the scaled filters would lose digits.
        if (addition := maker(x, "add")) and _is_per_channel(addition.operands[1], x, invariant):
            x, offset = addition.operands
        if (conv := maker(x, "conv")) and conv.operands[1] in invariant:
            function = functools.partial(_folded, eps=node.attrs["eps"], attrs=conv.attrs)
            operands = [*conv.operands, offset, *node.operands[1:]]
            results[node.results[0]] = traced(function, operands, node, nodes)
    program.nodes = nodes
    program.substitute(results)


def _is_per_channel(offset: Any, x: Value, invariant: Collection[Value]) -> bool:
    channels = (x.spec.shape[1], *[1] * (x.spec.ndim - 2))
    is_invariant = type(offset) is Value and offset in invariant
    return is_invariant and offset.spec.shape in (channels, (1, *channels))
