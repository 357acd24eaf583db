"""A recurrent layer as ONNX's `RNN`, `GRU` or `LSTM`, which also projects the input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow.export._capture.expressions import Expr
from rillflow.export._capture.ir import Node, Value
from rillflow.export._onnx.graph import Inexpressible, Term, constant, current, emit_several
from rillflow.export._onnx.lowerings.table import lowering
from rillflow.export._onnx.movement import concat, flip, reshape, sliced, squeeze, unsqueeze
from rillflow.export._onnx.refusals import FOR_OPERANDS

_CELLS: dict[str, tuple[str, Sequence[int], dict[str, Any]]] = {
    "RNN_TANH": ("RNN", [0], {}),
    "RNN_RELU": ("RNN", [0], {"activations": ["Relu"]}),
    "GRU": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "LSTM": ("LSTM", [0, 3, 1, 2], {}),
}
"""Each mode's operator, our gates in its order, and its attributes."""


class History(Term):
    """One part of the state over time. ONNX gives only the views that the layers take of it."""

    def __init__(self, last: Term, steps: Term | None, count: Any) -> None:
        super().__init__(last.dtype)
        self._last, self._steps, self._count = last, steps, count

    def steps(self, dim: int, span: Any) -> Term:
        if self._steps is None or (dim, *span) != (0, 1, self._count, 1):
            raise Inexpressible(FOR_OPERANDS["history"])
        return squeeze(self._steps, 1)

    def last(self, dim: int, index: Any) -> Term:
        if (dim, index) != (0, -1):
            raise Inexpressible(FOR_OPERANDS["history"])
        return squeeze(self._last, 0)


def _projection(x: Value) -> tuple[Term, Term, Term | None]:
    """The sequence, the weight and the bias that gave `x`."""
    graph, source, is_reversed = current(), x, False
    while (node := graph.producers.get(source)) and node.op in ("flip", "view", "unsqueeze"):
        if node.values[0].shape[-1] != x.shape[-1] or (node.op == "flip" and source is not x):
            break
        source, is_reversed = node.values[0], is_reversed or node.op == "flip"
    if node is None or node.op != "linear":
        term = graph.term_of(x)
        return term, constant(np.eye(x.shape[-1]), term.dtype), None
    rows, weight, bias = map(graph.term_of, node.operands)
    steps = reshape(rows, [*x.shape[:2], rows.shape[-1]])
    return flip(steps, 0) if is_reversed else steps, weight, bias


@lowering("recurrent")
def _recurrent(
    node: Node, x: Term, weight: Term, bias: Term | None, *state: Term, mode: str
) -> list[Term | None]:
    (op, order, attrs), size = _CELLS[mode], state[0].shape[1]
    if type(size) is Expr:
        raise Inexpressible(FOR_OPERANDS["varying window"])

    def in_order(*parts: Term | None) -> Term:
        given = [y or constant(np.zeros(len(order) * size), x.dtype) for y in parts]
        if all(y.array is not None for y in given):
            gates = [np.split(np.asarray(y.array), len(order))[i] for y in given for i in order]
            return constant(np.concatenate(gates)[None])
        pieces = [sliced(y, 0, i * size, (i + 1) * size) for y in given for i in order]
        return unsqueeze(concat(pieces, 0), 0)

    steps, input_weight, input_bias = _projection(node.operands[0])
    weights = in_order(input_weight), in_order(weight), in_order(input_bias, bias)
    inputs = steps, *weights, None, *(unsqueeze(y, 0) for y in state)
    hidden, *last = emit_several(
        op, inputs, [x.dtype] * (1 + len(state)), hidden_size=size, **attrs
    )
    return [None, *(History(y, None if i else hidden, x.shape[0]) for i, y in enumerate(last))]
