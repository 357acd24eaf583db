"""Fold batch norm with fixed statistics into the convolution before it, or else make it fusible."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from rillflow._backends.array import normalization as formulas
from rillflow._core.dtype import float32
from rillflow._core.tensor import Tensor
from rillflow._graph.fused import Instruction, Recipe, fused_p
from rillflow._graph.ir import Node, Program, Value
from rillflow._graph.passes.hoisting import steady_values
from rillflow._graph.passes.rewriting import traced
from rillflow._ops.nn.convolution import conv_p
from rillflow._ops.nn.normalization import batch_norm_p, per_channel

_APPLY = Recipe((Instruction("batch_norm", formulas.forward, (), (0, 1, 2, 3)),), (4,))


def _scale(variance: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return (1.0 if weight is None else weight) / (variance + eps).sqrt()


def _folded(
    x: Tensor, filters: Tensor, offset: Any, *norm: Any, eps: float, attrs: dict[str, Any]
) -> Tensor:
    mean, variance, weight, bias = norm
    scale = _scale(variance, weight, eps)
    result = conv_p(x, filters * scale.view(-1, *[1] * (filters.ndim - 1)), **attrs)
    shift = (0.0 if offset is None else offset.flatten()) * scale - mean * scale
    return result + per_channel(shift if bias is None else shift + bias, result)


def fold_batch_norm(program: Program, weights: Collection[Value]) -> None:
    producers, uses = program.producers(), program.use_counts()
    steady = steady_values(program, weights)

    def maker(value: Any, name: str) -> Node | None:
        node = producers.get(value)
        return node if node and node.primitive.name == name and uses[value] == 1 else None

    nodes: list[Node] = []
    results = {}
    for node in program.nodes:
        nodes.append(node)
        if node.primitive is not batch_norm_p or not steady.issuperset(node.values[1:]):
            continue
        x, offset = node.operands[0], None
        if (addition := maker(x, "add")) and _is_per_channel(addition.operands[1], x, steady):
            x, offset = addition.operands
        if (conv := maker(x, "conv")) and conv.operands[1] in steady:
            function = functools.partial(_folded, eps=node.attrs["eps"], attrs=conv.attrs)
            operands = [*conv.operands, offset, *node.operands[1:]]
            results[node.results[0]] = traced(function, operands, node, nodes)
    program.nodes = nodes
    program.substitute(results)


def _is_per_channel(offset: Any, x: Value, steady: Collection[Value]) -> bool:
    channels = (x.spec.shape[1], *[1] * (x.spec.ndim - 2))
    is_steady = type(offset) is Value and offset in steady
    return is_steady and offset.spec.shape in (channels, (1, *channels))


def expand_batch_norm(program: Program) -> None:
    """As a pointwise node, it can share its pass with the activation and the residual."""
    nodes: list[Node] = []
    for node in program.nodes:
        out = node.results[0].spec
        if node.primitive is not batch_norm_p or out.dtype is not float32 or not out.numel:
            nodes.append(node)
            continue
        x, mean, variance, weight, bias = node.operands
        scale = traced(_scale, [variance, weight, node.attrs["eps"]], node, nodes)
        vectors = [
            0.0 if v is None else traced(per_channel, [v, x], node, nodes)
            for v in (mean, scale, bias)
        ]
        fused = node.beside(fused_p, [x, *vectors], node.results, recipe=_APPLY, results=(out,))
        nodes.append(fused)
    program.nodes = nodes
