"""A program: primitives applied to values, each of which is assigned once.

A value has no memory and no layout. Views become `window` nodes and writes become new values;
`updates` says which values are written back to the caller's tensors at the end.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from rillflow._core.device import CPU, META, Device
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.spec import Spec


@dataclass(eq=False, slots=True)
class Value:
    spec: Spec
    array: np.ndarray | None = None
    """A constant's elements."""


class Phase(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    UPDATE = 2


class Section(NamedTuple):
    """One phase of one micro-batch. No pass joins two, which would keep tensors alive longer."""

    micro_batch: int = 0
    phase: Phase = Phase.FORWARD


class Origin(NamedTuple):
    """The operator that the user called, and where."""

    operator: str
    line: str


@dataclass(eq=False, slots=True)
class Node:
    primitive: Primitive[Any]
    operands: list[Any]
    """Values, numbers (which may be `SymbolicScalar`) and Nones."""
    attrs: dict[str, Any]
    results: list[Value]
    origin: Origin
    section: Section

    @property
    def values(self) -> list[Value]:
        return [operand for operand in self.operands if type(operand) is Value]

    def derive(
        self,
        primitive: Primitive[Any],
        operands: Iterable[Any],
        results: Iterable[Value],
        /,
        **attrs: Any,
    ) -> Node:
        """A new node with this one's origin and section."""
        return Node(primitive, list(operands), attrs, list(results), self.origin, self.section)


@dataclass(eq=False)
class Program:
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    updates: dict[Value, Value] = field(default_factory=dict)
    """The last value of each input that is written."""

    @property
    def kept(self) -> list[Value]:
        """The values that outlive a run."""
        return [*self.outputs, *self.updates.values()]

    @property
    def device(self) -> Device:
        """The device whose back end runs it. Main memory goes along with any other device."""
        values = [*self.inputs, *self.kept, *(x for node in self.nodes for x in node.results)]
        return next((x.spec.device for x in values if x.spec.device not in (CPU, META)), CPU)

    def producers(self) -> dict[Value, Node]:
        return {result: node for node in self.nodes for result in node.results}

    def use_counts(self) -> collections.Counter[Value]:
        return collections.Counter([*(x for node in self.nodes for x in node.values), *self.kept])

    def substitute(self, replacements: Mapping[Value, Value]) -> None:
        for node in self.nodes:
            node.operands = replaced(node.operands, replacements)
        self.outputs = replaced(self.outputs, replacements)
        self.updates = {old: replacements.get(new, new) for old, new in self.updates.items()}

    def __str__(self) -> str:
        numbers: dict[Value, int] = {}

        def name(operand: Any) -> str:
            if type(operand) is not Value:
                return repr(operand)
            if operand.array is not None:
                return f"constant({type_of(operand.spec)})"
            return f"%{numbers.setdefault(operand, len(numbers))}"

        def declared(values: Iterable[Value]) -> str:
            return ", ".join(f"{name(value)}: {type_of(value.spec)}" for value in values)

        lines = [f"input {declared([value])}" for value in self.inputs]
        for node in self.nodes:
            arguments = ", ".join([*map(name, node.operands), *_described(node.attrs)])
            lines.append(f"{declared(node.results)} = {node.primitive.name}({arguments})")
        lines += [f"{name(old)} <- {name(new)}" for old, new in self.updates.items()]
        return "\n".join([*lines, f"return {', '.join(map(name, self.outputs))}"])


def replaced(operands: Iterable[Any], replacements: Mapping[Value, Value]) -> list[Any]:
    return [replacements.get(x, x) if type(x) is Value else x for x in operands]


def type_of(spec: Spec) -> str:
    return f"{spec.dtype._name}[{', '.join(map(str, spec.shape))}]"


def _described(attrs: Mapping[str, Any]) -> list[str]:
    """The attributes as text, except those that the results' types show."""
    hidden, unnamed = ("shape", "dtype", "device", "result", "results"), ("frame", "expression")
    shown = {key: value for key, value in attrs.items() if key not in hidden and value is not None}
    return [str(value) if key in unnamed else f"{key}={value}" for key, value in shown.items()]
