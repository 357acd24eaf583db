"""For inference, lay weights out as the product kernel reads them. Hoisting then does it once."""

from __future__ import annotations

from collections.abc import Collection

from rillflow._backends.cpu import winograd
from rillflow._backends.cpu.blocks import FEW_ROWS
from rillflow._backends.cpu.graph.fused import fused_conv_p, fused_matmul_p
from rillflow._codegen.target import host
from rillflow._core.dtype import float32
from rillflow._core.spec import MemoryFormat
from rillflow._core.tensor import Tensor
from rillflow._graph.ir import Node, Program, Value
from rillflow._graph.passes.hoisting import invariant_values
from rillflow._graph.passes.rewriting import traced
from rillflow._ops.linalg.matmul import matmul_p
from rillflow._ops.nn.convolution import conv_input_grad_p, conv_p


def as_fused_product(node: Node) -> Node | None:
    """A product that the tiled kernel would compute, as a fused node with no epilogue yet."""
    if node.primitive in (fused_conv_p, fused_matmul_p):
        return node
    out = node.results[0].spec
    if node.primitive not in (conv_p, conv_input_grad_p, matmul_p) or out.dtype is not float32:
        return None
    has_few_rows = node.primitive is matmul_p and out.shape[:-1] <= (FEW_ROWS,) and out.ndim == 2
    if has_few_rows or not all(x.spec.numel for x in (*node.values, *node.results)):
        return None
    fused = fused_matmul_p if node.primitive is matmul_p else fused_conv_p
    attrs = {"expression": None, "packed": False, **node.attrs, "result": out}
    if fused is fused_conv_p:
        attrs["transposed"] = attrs.pop("size", None) is not None
    return node.derive(fused, node.operands, node.results, **attrs)


def _panels(filters: Tensor) -> Tensor:
    """Pack a weight whose shape is (filters, channels, *taps)."""
    grouped = filters.unflatten(0, (-1, host().tile[1]))
    return grouped.movedim(2, -1).movedim(1, -1).clone(memory_format=MemoryFormat.contiguous_format)


def _is_one_product(conv: Node) -> bool:
    batch, _, *output = conv.results[0].spec.shape
    weight, sliding, groups = (
        conv.operands[1].spec.shape,
        conv.attrs["sliding"],
        conv.attrs["groups"],
    )
    is_plain = groups == 1 and not conv.attrs["transposed"]
    return is_plain and not winograd.gains(batch, output, weight, sliding, groups)


def pack_weights(program: Program, weights: Collection[Value]) -> None:
    invariant, nodes = invariant_values(program, weights), list[Node]()
    for node in program.nodes:
        if (product := as_fused_product(node)) and (weight := node.operands[1]) in invariant:
            is_conv = product.primitive is fused_conv_p
            filters = weight.spec.shape[0 if is_conv else -1]
            fits = _is_one_product(product) if is_conv else weight.spec.ndim == 2
            if fits and not filters % host().tile[1]:
                pack = _panels if is_conv else lambda matrix: _panels(matrix.t())
                product.operands[1] = traced(pack, [weight], node, nodes)
                product.attrs["packed"], node = True, product
        nodes.append(node)
    program.nodes = nodes
