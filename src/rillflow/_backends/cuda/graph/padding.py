"""Padding large half-precision products in the program, as for a vocabulary of 50,257 tokens.

The tensor cores need rows of whole 16 bytes. A builder pads its operands and copies its result out.
Here a gradient is computed in a padded frame that serves both its products, and a result is a
window.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection
from typing import Any

from rillflow._backends.cuda.commands import ALIGNMENT
from rillflow._backends.cuda.kernels.products import WORTH_PADDING
from rillflow._core.modes import modes
from rillflow._core.spec import Shape, Spec
from rillflow._core.tensor import Tensor
from rillflow._graph.ir import Node, Program, Value
from rillflow._graph.passes.rewriting import traced
from rillflow._graph.windows import window_p
from rillflow._ops.creation.factories import empty
from rillflow._ops.linalg.matmul import linear_p, linear_weight_grad_p, matmul_p

_SIZES: dict[Any, list[tuple[dict[int, int], int | None]]] = {
    linear_p: [({0: -1, 1: -1}, None), ({1: -2, 2: -1}, -1)],
    matmul_p: [({0: -1, 1: -2}, None)],
    linear_weight_grad_p: [({0: -1}, -2)],
}
"""For each size that may be padded: its dimension in some operands, and in the result."""


def _with_margin(shape: Shape, dim: int, extra: int, spec: Spec) -> Tensor:
    """Uninitialised, but for the zeros after `shape`."""
    sizes = list(shape)
    sizes[dim] += extra
    frame = empty(sizes, dtype=spec.dtype, device=spec.device)
    frame.narrow(dim, shape[dim], extra).zero_()
    return frame


def _filled(frame: Tensor, x: Tensor, dim: int) -> Tensor:
    tracer: Any = modes.tracer
    tracer.write(frame.narrow(dim, 0, x.shape[dim]), tracer.read(x))
    return frame


def _product(*operands: Any, primitive: Any, dim: int | None, size: int) -> Tensor:
    result = primitive(*operands)
    return result if dim is None else result.narrow(dim, 0, size)


def _is_worth_padding(node: Node) -> bool:
    specs = [x.spec for x in (*node.operands[:2], *node.results)]
    sizes = [n for x in specs for n in (x.shape[-1], x.numel // max(x.shape[-1], 1))]
    return specs[0].dtype._is_half and min(sizes) >= WORTH_PADDING


class _Padder:
    """A frame comes before the node that makes its contents, so that it can write them there."""

    def __init__(self, program: Program) -> None:
        self.before: dict[Node, list[Node]] = collections.defaultdict(list)
        self._producers, self._known = program.producers(), dict[tuple[Any, ...], Value]()

    def padded(self, x: Value, dim: int, extra: int, user: Node) -> Value:
        if (key := (x, dim, user.section.micro_batch)) not in self._known:
            self._known[key] = self._pad(x, dim, extra, user)
        return self._known[key]

    def _pad(self, x: Value, dim: int, extra: int, user: Node) -> Value:
        maker, shape = self._producers.get(x, user), x.spec.shape
        if maker.primitive is window_p and dim == -1:
            steps, base = maker.attrs["frame"].steps(), maker.operands[0]
            if steps == [("reshape", shape)] and base.spec.shape[-1:] == shape[-1:]:
                rows = self.padded(base, dim, extra, user)
                return traced(lambda x: x.view(*shape[:-1], -1), [rows], user, self.before[user])
        start = functools.partial(_with_margin, shape, dim, extra, x.spec)
        frame = traced(start, [], maker, self.before[maker])
        return traced(_filled, [frame, x, dim], user, self.before[user])


def pad_products(program: Program, weights: Collection[Value]) -> None:
    device, padder, results = program.device, _Padder(program), dict[Value, Value]()
    for node in program.nodes:
        is_own = node.primitive in _SIZES and node.results[0].spec.device is device
        for dims, result_dim in (
            _SIZES[node.primitive] if is_own and _is_worth_padding(node) else ()
        ):
            operands, (first, dim) = list(node.operands), next(iter(dims.items()))
            size = operands[first].spec.shape[dim]
            if extra := -size % (ALIGNMENT // operands[0].spec.dtype.itemsize):
                for i, dim in dims.items():
                    operands[i] = operands[i] and padder.padded(operands[i], dim, extra, node)
                product = functools.partial(
                    _product, primitive=node.primitive, dim=result_dim, size=size
                )
                results[node.results[0]] = traced(product, operands, node, padder.before[node])
                break
    nodes = (x for node in program.nodes for x in (*padder.before[node], node))
    program.nodes = [node for node in nodes if node.results[0] not in results]
    program.substitute(results)
