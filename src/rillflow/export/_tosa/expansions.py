"""Primitives that export as other primitives: through their `decompose`, or tensor code here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.tensor import Tensor
from rillflow._graph.ir import Node, Program, Value, replaced
from rillflow._graph.passes.rewriting import traced
from rillflow._ops.creation.factories import arange
from rillflow._ops.index.counting import repeat_indices_p
from rillflow._ops.index.searching import searchsorted_p
from rillflow._ops.nn import attention
from rillflow._ops.nn.normalization import (
    all_but_channels,
    batch_norm_p,
    channel_sums_p,
    moments_p,
    per_channel,
)
from rillflow._ops.reduce.distance import distances_p
from rillflow.export._tosa.lowerings.table import LOWERINGS
from rillflow.export._tosa.refusals import REFUSED


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    seeds: Any,
    *,
    causal: bool,
    scale: float,
    p: float,
    fused: bool,
) -> tuple[Tensor]:
    """Its second result serves the backward pass only."""
    q, k, v = (x._upcast() for x in (q, k, v))
    return (attention._dropper(seeds, k, p)(attention._weights(q, k, mask, causal, scale)) @ v,)


def _batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, *, eps: float, own: bool
) -> Tensor:
    scale = (variance + eps).rsqrt()
    y = (x._upcast() - per_channel(mean, x)) * per_channel(
        scale if weight is None else scale * weight, x
    )
    return y if bias is None else y + per_channel(bias, x)


def _moments(x: Tensor, *, count: int) -> tuple[Tensor, Tensor]:
    """Of the batch itself, in two passes. Eager mode's one pass needs sums in float64."""
    x, dims = x._upcast(), all_but_channels(x.ndim)
    mean = x.mean(dims)
    return mean, (x - per_channel(mean, x)).square().mean(dims)


def _distances(a: Tensor, b: Tensor, *, p: float) -> Tensor:
    return (a.unsqueeze(2) - b.unsqueeze(1)).norm(p, -1)


def _searchsorted(sequence: Tensor, values: Tensor, *, right: bool) -> Tensor:
    sequence = sequence.unsqueeze(-2) if sequence.ndim > 1 else sequence
    values = values.unsqueeze(-1)
    stops = sequence > values if right else sequence >= values
    return (~(stops | sequence.isnan())).sum(-1)


def _repeat_indices(repeats: Tensor, *, total: int) -> Tensor:
    return _searchsorted(repeats.cumsum(0), arange(total), right=True)


EXPANSIONS: dict[Primitive[Any], Callable[..., Any]] = {
    attention.attention_p: _attention,
    batch_norm_p: _batch_norm,
    distances_p: _distances,
    moments_p: _moments,
    repeat_indices_p: _repeat_indices,
    searchsorted_p: _searchsorted,
}


def expansion(primitive: Primitive[Any]) -> Callable[..., Any] | None:
    if primitive in LOWERINGS or primitive.formula or primitive.name in REFUSED:
        return None
    return EXPANSIONS.get(primitive, primitive.decompose)


def _result(function: Callable[..., Any], node: Node, index: int, *operands: Any) -> Tensor:
    results = function(*operands, **node.attrs)
    result = results if isinstance(results, Tensor) else results[index]
    return result.to(node.results[index].spec.dtype)


def expand(program: Program) -> None:
    """Until none is left, since an expansion may use other such primitives."""
    while any(expansion(node.primitive) for node in program.nodes):
        uses, producers = program.use_counts(), program.producers()
        nodes: list[Node] = []
        new: dict[Value, Value] = {}
        for node in program.nodes:
            if (function := expansion(node.primitive)) is None:
                nodes.append(node)
                continue
            operands = node.operands
            if node.primitive is moments_p and producers[operands[0]].primitive is channel_sums_p:
                operands = producers[operands[0]].operands[:1]
            for i, result in enumerate(node.results):
                if uses[result]:
                    part = functools.partial(_result, function, node, i)
                    new[result] = traced(part, replaced(operands, new), node, nodes)
        program.nodes = nodes
        program.substitute(new)
