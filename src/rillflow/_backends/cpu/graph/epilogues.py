"""Apply a bias, a residual and an activation to a product's rows while they are still in cache."""

from __future__ import annotations

from typing import Any

from rillflow._backends.cpu.graph.fused import fused_matmul_p
from rillflow._backends.cpu.graph.packing import as_fused_product
from rillflow._backends.fusion import expression_of, formula_of
from rillflow._core.dtype import float32
from rillflow._graph.ir import Node, Program, Value
from rillflow._graph.windows import window_p


def fuse_epilogues(program: Program) -> None:
    producers, uses = program.producers(), program.use_counts()

    def product_behind(value: Value, user: Node) -> Node | None:
        """The product that makes a value, perhaps reshaped as in a batched linear layer."""
        maker = producers.get(value)
        if maker is None or uses[value] > user.values.count(value) or maker.section != user.section:
            return None
        if maker.primitive is not window_p:
            return as_fused_product(maker)
        frame, product = maker.attrs["frame"], product_behind(maker.operands[0], maker)
        reshapes = frame.is_whole and frame.view.is_contiguous and frame.layout.is_contiguous
        return product if reshapes and product and product.primitive is fused_matmul_p else None

    for i, node in enumerate(program.nodes):
        out = node.results[0].spec
        if len(node.results) > 1 or out.dtype is not float32 or formula_of(node) is None:
            continue
        for value in (x for x in node.values if x.spec.shape == out.shape):
            if (product := product_behind(value, node)) and product.attrs["expression"] is None:
                expression = expression_of([node], operands := list[Any]([value]), node.results)
                attrs = product.attrs | {"expression": expression, "result": out}
                operands[:1] = product.operands
                fused = product.derive(product.primitive, operands, node.results, **attrs)
                program.nodes[i] = fused
                break
