"""Primitives that export as other primitives: through their `decompose`, or tensor code here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.tensor import Tensor
from rillflow._graph.ir import Node, Program, Value, replaced
from rillflow._graph.passes.rewriting import traced
from rillflow._ops.nn.normalization import (
    all_but_channels,
    channel_sums_p,
    moments_p,
    per_channel,
)
from rillflow.export._decompositions import DECOMPOSITIONS
from rillflow.export._tosa.lowerings.table import LOWERINGS
from rillflow.export._tosa.refusals import REFUSED


def _moments(x: Tensor, *, count: int) -> tuple[Tensor, Tensor]:
    """Of the batch itself, in two passes. Eager mode's one pass needs sums in float64."""
    x, dims = x._upcast(), all_but_channels(x.ndim)
    mean = x.mean(dims)
    return mean, (x - per_channel(mean, x)).square().mean(dims)


EXPANSIONS = DECOMPOSITIONS | {"moments": _moments}


def expansion(primitive: Primitive[Any]) -> Callable[..., Any] | None:
    if primitive in LOWERINGS or primitive.formula or primitive.name in REFUSED:
        return None
    return EXPANSIONS.get(primitive.name, primitive.decompose)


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
