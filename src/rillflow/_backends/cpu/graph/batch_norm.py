"""Rewrite batch norm as a pointwise node, which can fuse with an activation and a residual."""

from __future__ import annotations

from rillflow._backends.array import normalization as formulas
from rillflow._backends.fusion import Expression, Instruction, fused_p
from rillflow._core.dtype import float32
from rillflow._graph.ir import Node, Program
from rillflow._graph.passes.batch_norm import channel_scale
from rillflow._graph.passes.rewriting import traced
from rillflow._ops.nn.normalization import batch_norm_p, per_channel

_APPLY = Expression((Instruction("batch_norm", formulas.forward, (), (0, 1, 2, 3)),), (4,))


def expand_batch_norm(program: Program) -> None:
    nodes: list[Node] = []
    for node in program.nodes:
        out = node.results[0].spec
        if node.primitive is not batch_norm_p or out.dtype is not float32 or not out.numel:
            nodes.append(node)
            continue
        x, mean, variance, weight, bias = node.operands
        scale = traced(channel_scale, [variance, weight, node.attrs["eps"]], node, nodes)
        vectors = [
            0.0 if v is None else traced(per_channel, [v, x], node, nodes)
            for v in (mean, scale, bias)
        ]
        fused = node.derive(fused_p, [x, *vectors], node.results, expression=_APPLY, results=(out,))
        nodes.append(fused)
    program.nodes = nodes
