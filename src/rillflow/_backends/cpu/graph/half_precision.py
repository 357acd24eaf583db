"""Spell out the fallback for half precision, so that its conversions can be hoisted and fused."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from rillflow._backends.array.half_precision import Upcasting, is_half
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import float32
from rillflow._graph.ir import Node, Program, Value
from rillflow._ops.nn.normalization import batch_norm_p
from rillflow._ops.shape.conversion import copy_p


def _is_half(x: Any) -> bool:
    return type(x) is Value and is_half(x.spec)


def _gains(node: Node) -> bool:
    """A copy of a broadcast operand would be larger. Batch norm fuses only in float32."""
    halves = [x.spec for x in node.operands if _is_half(x)]
    if not halves or "upcast" not in node.primitive.binders or any(x.is_expanded for x in halves):
        return False
    specs = [x.spec if type(x) is Value else x for x in node.operands]
    kernel = Call(node.primitive, specs, node.attrs).kernel
    return isinstance(kernel, Upcasting) or node.primitive is batch_norm_p


def upcast_half_precision(program: Program, weights: Collection[Value]) -> None:
    def wide(x: Any) -> Any:
        return Value(x.spec.preserved(float32)) if _is_half(x) else x

    def conversions(node: Node, sources: list[Any], targets: list[Any]) -> list[Node]:
        return [
            node.derive(copy_p, [source], [target], dtype=target.spec.dtype, order=None)
            for source, target in zip(sources, targets, strict=True)
            if source is not target
        ]

    nodes: list[Node] = []
    for node in program.nodes:
        if not _gains(node):
            nodes.append(node)
            continue
        operands, results = list(map(wide, node.operands)), list(map(wide, node.results))
        nodes += conversions(node, node.operands, operands)
        nodes.append(node.derive(node.primitive, operands, results, **node.attrs))
        nodes += conversions(node, results, node.results)
    program.nodes = nodes
