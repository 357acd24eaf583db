"""One channels-last copy of a convolution's filters, where each of its kernels would make its own.

Forward and backward share the copy, a cast fuses with it, and inference hoists it.
"""

from __future__ import annotations

from collections.abc import Collection

from rillflow._core.dtype import float64
from rillflow._core.spec import channels_last_order
from rillflow._graph.ir import Node, Program, Value
from rillflow._ops.nn.convolution import BIASED, conv_input_grad_p, conv_p
from rillflow._ops.shape.conversion import copy_p

_CONVOLUTIONS = {conv_p, conv_input_grad_p, *BIASED.values()}


def lay_out_filters(program: Program, weights: Collection[Value]) -> None:
    copies: dict[tuple[Value, int], Value] = {}
    nodes: list[Node] = []
    device = program.device
    for node in program.nodes:
        if node.primitive in _CONVOLUTIONS and node.results[0].spec.device is device:
            filters = node.operands[1]
            spec, key = filters.spec, (filters, node.section.micro_batch)
            order = channels_last_order(spec.ndim)
            is_moved = spec.shape[1] > 1 and spec.numel > spec.shape[0] * spec.shape[1]
            is_there = spec.strides == spec.new(order=order).strides
            if (
                is_moved
                and not is_there
                and spec.dtype.is_floating_point
                and spec.dtype is not float64
            ):
                if key not in copies:
                    copies[key] = Value(spec.new(order=order))
                    attrs = {"dtype": spec.dtype, "order": order}
                    nodes.append(node.derive(copy_p, [filters], [copies[key]], **attrs))
                node.operands[1] = copies[key]
        nodes.append(node)
    program.nodes = nodes
