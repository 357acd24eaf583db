"""Padding large half-precision products in the program, as for a vocabulary of 50,257 tokens.

The tensor cores need rows of whole 16 bytes. A builder pads its operands and copies its result out.
Here a gradient is padded once for both its products, a result is a window, and inference pads a
weight ahead of time.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from rillflow._backends.cuda.commands import ALIGNMENT
from rillflow._backends.cuda.kernels.products import WORTH_PADDING
from rillflow._core.tensor import Tensor
from rillflow._graph.ir import Node, Program, Value
from rillflow._graph.passes.rewriting import traced
from rillflow._ops.linalg.matmul import linear_p, linear_weight_grad_p, matmul_p
from rillflow._ops.shape.padding import pad

_SIZES: dict[Any, list[tuple[dict[int, int], int | None]]] = {
    linear_p: [({0: -1, 1: -1}, None), ({1: -2, 2: -1}, -1)],
    matmul_p: [({0: -1, 1: -2}, None)],
    linear_weight_grad_p: [({0: -1}, -2)],
}
"""For each size that may be padded: its dimension in some operands, and in the result."""


def _padded(x: Tensor, dim: int, extra: int) -> Tensor:
    return pad(x, (*(0, 0) * (-1 - dim), 0, extra))


def _product(*operands: Any, primitive: Any, dim: int | None, size: int) -> Tensor:
    result = primitive(*operands)
    return result if dim is None else result.narrow(dim, 0, size)


def _is_worth_padding(node: Node) -> bool:
    specs = [x.spec for x in (*node.operands[:2], *node.results)]
    sizes = [n for x in specs for n in (x.shape[-1], x.numel // max(x.shape[-1], 1))]
    return specs[0].dtype._is_half and min(sizes) >= WORTH_PADDING


def pad_products(program: Program, weights: Collection[Value]) -> None:
    device, padded = program.device, dict[tuple[Any, ...], Value]()
    nodes: list[Node] = []
    results: dict[Value, Value] = {}
    for node in program.nodes:
        nodes.append(node)
        is_own = node.primitive in _SIZES and node.results[0].spec.device is device
        for dims, result_dim in (
            _SIZES[node.primitive] if is_own and _is_worth_padding(node) else ()
        ):
            operands, (first, dim) = list(node.operands), next(iter(dims.items()))
            size = operands[first].spec.shape[dim]
            if not (extra := -size % (ALIGNMENT // operands[0].spec.dtype.itemsize)):
                continue
            for position, dim in dims.items():
                key = operands[position], dim, node.section.micro_batch
                if key[0] is not None and key not in padded:
                    padded[key] = traced(_padded, [key[0], dim, extra], node, nodes)
                operands[position] = padded.get(key)
            product = functools.partial(
                _product, primitive=node.primitive, dim=result_dim, size=size
            )
            results[node.results[0]] = traced(product, operands, node, nodes)
            break
    program.nodes = [node for node in nodes if node.results[0] not in results]
    program.substitute(results)
