"""Running a program node by node, as eager mode would. It works on any device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rillflow._core.dispatch.errors import named
from rillflow._core.modes import switched
from rillflow._core.storage import is_dense
from rillflow._core.symbolic import SymbolicScalar
from rillflow._core.tensor import Tensor, adopt
from rillflow._graph.ir import Node, Program, Value
from rillflow._graph.windows import Frame, update_p, window_p

_FRAME_METHODS: dict[Any, Callable[..., Any]] = {window_p: Frame.read, update_p: Frame.updated}


def _copy(value: Value, array: np.ndarray) -> np.ndarray:
    return value.spec.device._backend.clone(array)


def _tensor(value: Value, array: np.ndarray) -> Tensor:
    dense = is_dense(array.shape, array.strides, array.itemsize)
    return adopt(array if dense else _copy(value, array), value.spec.preserved())


def add_origin(error: Exception, node: Node) -> None:
    """Add the user's operator and line to an error that a node raised at run time."""
    named(error, node.origin.operator).add_note(f"The call was traced at {node.origin.line}.")


def evaluate(
    nodes: Sequence[Node],
    known: Mapping[Value, np.ndarray],
    wanted: Sequence[Value],
    numbers: Sequence[Any] | None = None,
) -> list[np.ndarray]:
    """Compute the `wanted` values. The arrays may alias `known` ones or constants."""
    arrays = dict(known)
    last_use = {value: node for node in nodes for value in node.values} | dict.fromkeys(wanted)

    def array_of(value: Value) -> np.ndarray:
        return arrays[value] if value.array is None else value.array

    def operand(x: Any) -> Any:
        if type(x) is SymbolicScalar:
            return x.value if numbers is None else numbers[x.index]
        return _tensor(x, array_of(x)) if type(x) is Value else x

    def compute(node: Node) -> list[np.ndarray]:
        if method := _FRAME_METHODS.get(node.primitive):
            return [method(node.attrs["frame"], *map(array_of, node.operands))]
        try:
            results = node.primitive(*map(operand, node.operands), **node.attrs)
        except (RuntimeError, IndexError, ValueError) as error:
            add_origin(error, node)
            raise
        return [x._array() for x in ([results] if isinstance(results, Tensor) else results)]

    with switched(tracer=None, queue=None, grad=False, autocast=None):
        for node in nodes:
            arrays.update(zip(node.results, compute(node), strict=True))
            for value in node.values:
                if last_use[value] is node:
                    arrays.pop(value, None)
    return list(map(array_of, wanted))


def run(program: Program, inputs: Sequence[np.ndarray], numbers: Sequence[Any]) -> list[np.ndarray]:
    """Write the updates into the inputs, and return the outputs in fresh memory."""
    known, kept = dict(zip(program.inputs, inputs, strict=True)), program.kept
    arrays, unclaimed = evaluate(program.nodes, known, kept, numbers), set(program.producers())
    for i, value in enumerate(kept):
        if value not in unclaimed:
            arrays[i] = _copy(value, arrays[i])
        unclaimed.discard(value)
    count = len(program.outputs)
    for state, array in zip(program.updates, arrays[count:], strict=True):
        state.spec.device._backend.copy(known[state], array)
    return arrays[:count]
