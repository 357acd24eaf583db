"""An ONNX graph in the making. It needs no `onnx` library.

A `Term` is a tensor in it, and Python's operators on terms add nodes. Equal nodes and equal
constants are made once. `building` says which graph they go to.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rillflow._backends.array.registry import as_element
from rillflow._core import dtype as dtypes
from rillflow._core.callers import user_line
from rillflow._core.dtype import DType, Kind, bool_, float32, from_numpy_dtype, int32, int64
from rillflow._core.modes import quietly
from rillflow._graph.ir import Origin
from rillflow.export._capture import ir

ELEMENT_TYPES = {
    dtypes.float32: 1, dtypes.uint8: 2, dtypes.int8: 3, dtypes.uint16: 4, dtypes.int16: 5,
    dtypes.int32: 6, dtypes.int64: 7, dtypes.bool_: 9, dtypes.float16: 10, dtypes.float64: 11,
    dtypes.uint32: 12, dtypes.uint64: 13, dtypes.bfloat16: 16,
}  # fmt: skip
"""ONNX's numbers for the dtypes."""

_SMALL = 256  # Elements.


class Inexpressible(Exception):
    """ONNX cannot express a node. The message is the reason."""


class Term:
    """A tensor. A constant has an `array`, and one that stands for a captured value a `shape`."""

    __array_ufunc__ = None
    __hash__ = object.__hash__

    def __init__(self, dtype: DType, array: np.ndarray | None = None) -> None:
        self.dtype, self.array = dtype, array
        self.shape: Any = None if array is None else array.shape
        self.node: Node | None = None
        self.name: str | None = None

    @property
    def is_float(self) -> bool:
        return self.dtype._kind is Kind.FLOAT

    def made_by(self, op: str) -> Node | None:
        return self.node if self.node is not None and self.node.op == op else None

    def __neg__(self) -> Term:
        return emit("Neg", self)

    def __invert__(self) -> Term:
        return emit("Not", self) if self.dtype is bool_ else -1 - self

    def __eq__(self, other: Any) -> Term:  # type: ignore[override]
        return emit("Equal", *alike(self, other), dtype=bool_)

    def __ne__(self, other: Any) -> Term:  # type: ignore[override]
        return (
            emit("IsNaN", self, dtype=bool_)
            if other is self and self.is_float
            else ~(self == other)
        )

    def __lt__(self, other: Any) -> Term:
        return _ordered("Less", self, other)

    def __gt__(self, other: Any) -> Term:
        return _ordered("Greater", self, other)

    def __le__(self, other: Any) -> Term:
        return _ordered("LessOrEqual", self, other)

    def __ge__(self, other: Any) -> Term:
        return _ordered("GreaterOrEqual", self, other)

    def __add__(self, other: Any) -> Term:
        return _arithmetic("Add", self, other)

    def __radd__(self, other: Any) -> Term:
        return _arithmetic("Add", self, other)

    def __sub__(self, other: Any) -> Term:
        return _arithmetic("Sub", self, other)

    def __rsub__(self, other: Any) -> Term:
        return _arithmetic("Sub", other, self)

    def __mul__(self, other: Any) -> Term:
        return _arithmetic("Mul", self, other)

    def __rmul__(self, other: Any) -> Term:
        return _arithmetic("Mul", self, other)

    def __truediv__(self, other: Any) -> Term:
        return _arithmetic("Div", self, other)

    def __rtruediv__(self, other: Any) -> Term:
        return _arithmetic("Div", other, self)

    def __and__(self, other: Any) -> Term:
        return _bitwise("And", self, other)

    def __or__(self, other: Any) -> Term:
        return _bitwise("Or", self, other)

    def __xor__(self, other: Any) -> Term:
        return _bitwise("Xor", self, other)


@dataclass(eq=False)
class Node:
    op: str
    inputs: Sequence[Term | None]
    attrs: dict[str, Any]
    outputs: list[Term]
    origin: Origin
    name: str | None = None


class Graph:
    def __init__(self, opset: int, program: ir.Program) -> None:
        self.opset, self.program = opset, program
        self.origin = Origin("an input", user_line())
        self.terms: dict[ir.Value, Any] = {}
        self.producers = {x: node for node in program.nodes for x in node.results}
        self.nodes: dict[Any, Node] = {}
        self.constants: dict[Any, Term] = {}
        self.term_of: Callable[[Any], Any] = self.terms.__getitem__


_current = contextvars.ContextVar[Graph]("graph")
current = _current.get


@contextlib.contextmanager
def building(graph: Graph) -> Iterator[None]:
    token = _current.set(graph)
    try:
        yield
    finally:
        _current.reset(token)


def has_opset(version: int) -> bool:
    return current().opset >= version


def need_opset(version: int) -> None:
    if not has_opset(version):
        raise Inexpressible(f"it needs opset {version} or later")


def emit_several(
    op: str, inputs: Sequence[Term | None], results: Sequence[DType], **attrs: Any
) -> list[Term]:
    graph = current()
    key: Any = op, *map(id, inputs), len(results), repr(attrs)
    key = object() if op.startswith("Random") else key
    if key not in graph.nodes:
        node = graph.nodes[key] = Node(op, inputs, attrs, list(map(Term, results)), graph.origin)
        for x in node.outputs:
            x.node = node
    return graph.nodes[key].outputs


def emit(
    op: str, first: Term, *others: Term | None, dtype: DType | None = None, **attrs: Any
) -> Term:
    """A node with one result, which by default has its first input's dtype."""
    return emit_several(op, (first, *others), [dtype or first.dtype], **attrs)[0]


def constant(data: Any, dtype: DType | None = None) -> Term:
    if dtype is not None and isinstance(data, int | float):
        data = quietly(as_element, data, dtype)
    array = np.asarray(data) if dtype is None else quietly(np.asarray, data, dtype._numpy)
    term = Term(from_numpy_dtype(array.dtype), array)
    contents = array.tobytes() if array.size <= _SMALL else (array.ctypes.data, array.strides)
    return current().constants.setdefault((array.dtype, array.shape, contents), term)


def integers(values: Any) -> Term:
    return constant(np.array(values, np.int64))


def cast(x: Term, dtype: DType) -> Term:
    if x.dtype is dtype:
        return x
    if dtype not in ELEMENT_TYPES:
        raise Inexpressible(f"ONNX cannot compute with {dtype._name}")
    if x.array is not None:
        return constant(quietly(x.array.astype, dtype._numpy))
    result = emit("Cast", x, dtype=dtype, to=ELEMENT_TYPES[dtype])
    result.shape = x.shape
    return result


def working_dtype(dtype: DType) -> DType:
    """Runtimes have few kernels for bfloat16, narrow integers and unsigned ones."""
    if dtype._kind is Kind.INTEGER:
        return int32 if dtype.itemsize < 4 or dtype is int32 else int64
    return float32 if dtype is dtypes.bfloat16 else dtype


def numeric(x: Term) -> Term:
    return cast(x, int32) if x.dtype is bool_ else x


def alike(*operands: Any) -> list[Term]:
    """Terms and numbers in one dtype: that of the terms, or float32 if a float meets no other."""
    known = [x.dtype for x in operands if isinstance(x, Term)]
    dtype = max(known, key=lambda x: (x._kind, x.itemsize), default=bool_)
    for kind, least in (Kind.INTEGER, int32), (Kind.FLOAT, float32):
        number = (int, float)[kind is Kind.FLOAT]
        if dtype._kind < kind and any(
            type(x) is number and (not known or x not in (0, 1)) for x in operands
        ):
            dtype = least
    return [cast(x, dtype) if isinstance(x, Term) else constant(x, dtype) for x in operands]


def _arithmetic(op: str, a: Any, b: Any) -> Term:
    a, b = alike(a, b)
    if a.dtype is bool_:
        return emit({"Add": "Or", "Mul": "And", "Sub": "Xor"}[op], a, b)
    return emit(op, a, b)


def _ordered(op: str, a: Any, b: Any) -> Term:
    a, b = map(numeric, alike(a, b))
    if op.endswith("OrEqual") and not has_opset(12):
        return _ordered(op.removesuffix("OrEqual"), a, b) | (a == b)
    return emit(op, a, b, dtype=bool_)


def _bitwise(op: str, a: Any, b: Any) -> Term:
    a, b = alike(a, b)
    return emit(op if a.dtype is bool_ else f"Bitwise{op}", a, b)


def where(mask: Term, a: Any, b: Any) -> Term:
    a, b = alike(a, b)
    if a.dtype is bool_:
        return (mask & a) | (~mask & b)
    return emit("Where", mask, a, b, dtype=a.dtype)
