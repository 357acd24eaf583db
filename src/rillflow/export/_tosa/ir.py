"""TOSA as an expression graph. A value is the operator that makes it, so dead code never shows.

Operands of an elementwise operator may differ in rank here. `passes/broadcasting.py` mends that.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rillflow._core.dtype import DType, from_numpy_dtype
from rillflow._core.spec import Shape
from rillflow._graph.ir import Node

ELEMENTWISE = frozenset({
    "abs", "add", "arithmetic_right_shift", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_xor", "cast", "ceil", "cos", "equal", "erf", "exp", "floor", "greater",
    "greater_equal", "intdiv", "log", "logical_and", "logical_left_shift", "logical_not",
    "logical_or", "logical_xor", "maximum", "minimum", "mul", "reciprocal", "rsqrt",
    "select", "sigmoid", "sin", "sub", "tanh",
})  # fmt: skip


_node: contextvars.ContextVar[Node | None] = contextvars.ContextVar("node", default=None)
current_node = _node.get


@contextlib.contextmanager
def lowering_node(node: Node | None) -> Iterator[None]:
    """The values that the block makes stand for this node of the model."""
    token = _node.set(node)
    try:
        yield
    finally:
        _node.reset(token)


class Inexpressible(Exception):
    """TOSA cannot do this. The message is the reason."""


class Sizes(NamedTuple):
    """An operand of type `!tosa.shape`."""

    sizes: Shape


@dataclass(frozen=True, eq=False)
class Value:
    op: str
    """A TOSA operator's name, "argument", or until `passes/checks.py` has run "checked"."""
    shape: Shape
    dtype: DType
    operands: tuple[Value, ...] = field(default=(), repr=False)
    settings: tuple[Value | Sizes, ...] = field(default=(), repr=False)
    """The constant operands that follow the data: shapes, zero points and shifts."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    array: np.ndarray | None = field(default=None, repr=False)
    """The elements of a "const"."""
    node: Node | None = field(default_factory=current_node, repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def but(self, **changes: Any) -> Value:
        return replace(self, **changes)


def constant(elements: Any, dtype: DType | None = None) -> Value:
    array = np.asarray(elements, None if dtype is None else dtype._numpy)
    return Value("const", array.shape, from_numpy_dtype(array.dtype), array=array)


def filled(shape: Shape, element: Any, dtype: DType) -> Value:
    return constant(np.broadcast_to(np.asarray(element, dtype._numpy), shape))


def sole_element(x: Value) -> np.ndarray | None:
    """The element of a constant that has the same bits everywhere."""
    if x.array is None:
        return None
    distinct = x.array[(*(slice(None if step else 1) for step in x.array.strides), ...)]
    bits = distinct.view(f"u{distinct.itemsize}")
    return np.asarray(distinct.flat[0]) if (bits == bits.flat[0]).all() else None


def in_order(results: Iterable[Value]) -> list[Value]:
    """All that some values depend on, each after its operands."""
    done: dict[Value, None] = {}
    stack = [(x, False) for x in reversed(list(results))]
    while stack:
        value, is_ready = stack.pop()
        if is_ready:
            done[value] = None
        elif value not in done:
            stack += [(value, True), *((x, False) for x in reversed(value.operands))]
    return list(done)


def use_counts(results: Sequence[Value]) -> collections.Counter[Value]:
    return collections.Counter([*results, *(x for y in in_order(results) for x in y.operands)])


def rewritten(
    results: Sequence[Value], rule: Callable[[Value, tuple[Value, ...]], Value]
) -> list[Value]:
    """Replace each operator by `rule(it, its operands as they have been replaced)`."""
    new: dict[Value, Value] = {}
    for value in in_order(results):
        operands = tuple(new[x] for x in value.operands)
        new[value] = rule(value, operands) if operands else value
    return [new[x] for x in results]
