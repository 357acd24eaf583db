"""Lets a pass write new nodes as ordinary tensor code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from rillflow._core.tensor import Tensor
from rillflow._graph.ir import Node, Program, Value

Trace: TypeAlias = Callable[[Callable[..., Tensor], Sequence[Any]], Program]
"""Takes a function and its arguments (values or numbers), and gives a program with one output."""

_trace: Trace


def register_trace(trace: Trace) -> None:
    """The tracer lies above this layer. It registers at import, before any program exists."""
    global _trace
    _trace = trace


def traced(
    function: Callable[..., Tensor], operands: list[Any], source: Node, nodes: list[Node]
) -> Value:
    """The value of `function(*operands)`. Its nodes join `nodes`, with the origin of `source`."""
    program = _trace(function, operands)
    nodes += [source.derive(x.primitive, x.operands, x.results, **x.attrs) for x in program.nodes]
    return program.outputs[0]
