"""Python calls that run before each run of a program, and give it inputs. Readers of data use it.

Their results may be any objects, such as pictures of different sizes. Only arrays of a shape that
is known beforehand enter the program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rillflow._graph import interpreter
from rillflow._graph.ir import Node, Value


@dataclass(eq=False, slots=True)
class Pending:
    """The result of a call that each run will make."""

    feed: Feed
    function: Callable[..., Any]
    operands: Sequence[Any]


class Computed(NamedTuple):
    """A call's operand that the program computes. Its nodes are interpreted before the call."""

    nodes: Sequence[Node]
    value: Value


def holds_pending(x: object) -> bool:
    return any(type(part) is Pending for part in getattr(x, "__dict__", {}).values())


class Feed:
    def __init__(self) -> None:
        self.sources: list[Value] = []
        """The program's other inputs, which come before those that are fed."""
        self.inputs: dict[Pending, Value] = {}
        self._calls: list[Pending] = []

    def call(self, function: Callable[..., Any], operands: Sequence[Any]) -> Pending:
        self._calls.append(pending := Pending(self, function, operands))
        return pending

    def run(self, arrays: Sequence[np.ndarray], numbers: Sequence[Any]) -> list[np.ndarray]:
        """Make the calls in their order, given the arrays of `sources`."""
        if not self._calls:
            return []
        known = dict(zip(self.sources, arrays, strict=True))
        results: dict[Pending, Any] = {}

        def operand(x: Any) -> Any:
            if type(x) is Computed:
                return interpreter.evaluate(x.nodes, known, [x.value], numbers)[0].copy()
            return results[x] if type(x) is Pending else x

        for call in self._calls:
            results[call] = call.function(*map(operand, call.operands))
            if call in self.inputs:
                known[self.inputs[call]] = results[call]
        return [results[call] for call in self.inputs]
