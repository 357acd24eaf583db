"""Sum a pointwise node's result as it is made, where nothing else needs it."""

from __future__ import annotations

from typing import Any

from rillflow._backends.cpu.graph.fused import fused_sum_p
from rillflow._backends.fusion import expression_of, formula_of
from rillflow._core.dtype import float32
from rillflow._graph.ir import Program, Value
from rillflow._ops.reduce.reduction import sum_p


def fuse_reductions(program: Program) -> None:
    producers, uses = program.producers(), program.use_counts()

    def suits(operand: Any, terms: Value) -> bool:
        if type(operand) is not Value:
            return type(operand) in (int, float)
        return (operand.spec.shape, operand.spec.dtype) == (terms.spec.shape, float32)

    for i, node in enumerate(program.nodes):
        if node.primitive is not sum_p or uses[terms := node.operands[0]] > 1:
            continue
        maker = producers.get(terms)
        if maker is None or maker.results != [terms] or maker.section != node.section:
            continue
        is_plain = all(suits(x, terms) for x in (*maker.operands, terms))
        if is_plain and maker.values and formula_of(maker):
            expression = expression_of([maker], operands := list[Any](), [terms])
            numbers = tuple(None if type(x) is Value else float(x) for x in operands)
            attrs = {"numbers": numbers, "dims": node.attrs["dims"], "result": node.results[0].spec}
            values = [x for x in operands if type(x) is Value]
            fused = node.derive(fused_sum_p, values, node.results, expression=expression, **attrs)
            program.nodes[i] = fused
