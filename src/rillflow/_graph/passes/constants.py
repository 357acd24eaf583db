"""Constant folding: compute now what is the same in every run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from rillflow._core.symbolic import SymbolicScalar
from rillflow._graph import interpreter
from rillflow._graph.ir import Node, Program, Value
from rillflow._graph.windows import window_p
from rillflow._ops.creation.factories import full_p

_ALWAYS_WORTH_KEEPING, _LARGEST_FILL = 2**20, 2**14  # In elements.


def is_worth_precomputing(node: Node, is_known: Callable[[Value], bool]) -> bool:
    """Whether a node can run ahead of time, with results that are not far larger than before."""
    if node.primitive.communicates or any(type(x) is SymbolicScalar for x in node.operands):
        return False
    given = sum(value.spec.numel for value in node.values)
    most = _LARGEST_FILL if node.primitive is full_p else max(2 * given, _ALWAYS_WORTH_KEEPING)
    small = all(result.spec.numel <= most for result in node.results)
    grows = node.primitive is window_p and node.results[0].spec.numel > given
    return small and not grows and all(map(is_known, node.values))


def fold_constants(program: Program) -> None:
    for node in program.nodes:
        if is_worth_precomputing(node, lambda value: value.array is not None):
            with contextlib.suppress(RuntimeError, IndexError, ValueError):  # The run raises it.
                arrays = interpreter.evaluate([node], {}, node.results)
                for result, array in zip(node.results, arrays, strict=True):
                    result.array = array
    program.nodes = [node for node in program.nodes if node.results[0].array is None]
