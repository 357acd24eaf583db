"""A captured program: primitives applied to values, each of which is assigned once.

A value has no memory and no strides. A view is a node like any other, and a write gives a new
value. Wherever a size or a number may vary, it is an `Expr` of the named sizes.

Apart from its weights and the two `TreeSpec`s, a program is plain data. An operand or an attribute
is None, a bool, a number, a string, a `DType`, a `Device`, an `Expr`, a `Draw`, or a tuple of
those, which may be a `Sliding`, an `Axis` or a `Box`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rillflow._core.dtype import DType
from rillflow._core.pytree import TreeSpec
from rillflow._core.tensor import Tensor
from rillflow._graph.ir import Origin
from rillflow.export._capture.expressions import Expr


@dataclass(eq=False, slots=True)
class Value:
    shape: tuple[Any, ...]
    """Integers and `Expr`s."""
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype._name}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Draw:
    """The seed (`word` 0) or the counter (1) of a run's `number`th draw of random numbers."""

    number: int
    word: int


@dataclass(eq=False, slots=True)
class Node:
    op: str
    """A primitive's name, or "update".

    "view" is `reshape`, and "as_strided" takes a vector. "update" takes a value and new elements
    for a view of it. Its attributes are those of the view, and that one's name as `view`.
    A tracer that follows gradients also gives "detach".
    """
    operands: list[Any]
    """Values, numbers, `Expr`s, `Draw`s and Nones."""
    attrs: dict[str, Any]
    results: list[Value]
    origin: Origin

    @property
    def values(self) -> list[Value]:
        return [x for x in self.operands if type(x) is Value]


class Range(NamedTuple):
    """The least and the greatest value of a size. `high` may be infinite."""

    low: int
    high: float


class Condition(NamedTuple):
    """A decision that the code took on sizes. The program is right only where it `holds`."""

    holds: Expr
    line: str
    is_about_emptiness: bool = False
    """Whether it only says that an operator was not given an empty tensor."""


class Weight(NamedTuple):
    """A tensor that the function used, but was not given. It shares the original's memory."""

    tensor: Tensor
    name: str | None
    """Its path in the module, if it is a parameter, a buffer or an attribute."""


@dataclass(eq=False)
class Program:
    arguments: list[Any] = field(default_factory=list)
    """The leaves of `(args, kwargs)`: a value for each tensor, and the others as they were."""
    argument_tree: TreeSpec = field(default_factory=TreeSpec)
    input_names: list[str] = field(default_factory=list)
    """For each of `inputs`, a name from the function's parameters."""
    results: list[Any] = field(default_factory=list)
    """The leaves of what the function returns: values, `Expr`s and constants."""
    result_tree: TreeSpec = field(default_factory=TreeSpec)
    weights: dict[Value, Weight] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    updates: dict[Value, Value] = field(default_factory=dict)
    """The last value of each input or weight that is written."""
    ranges: dict[str, Range] = field(default_factory=dict)
    """Each named size is `a*name + b` in some dimension of an input."""
    conditions: list[Condition] = field(default_factory=list)
    fixed: dict[str, str] = field(default_factory=dict)
    """Why the code fixed each `Dim.AUTO` that it did, by `<input>_<dimension>`."""

    @property
    def inputs(self) -> list[Value]:
        return [x for x in self.arguments if type(x) is Value]

    @property
    def kept(self) -> list[Value]:
        """The values that outlive a run."""
        return [x for x in self.results if type(x) is Value] + list(self.updates.values())

    def __str__(self) -> str:
        names = {x: f"%{name}" for x, name in zip(self.inputs, self.input_names, strict=True)}
        lines = [f"input {name}: {x}" for x, name in names.items()]
        names |= {x: f"@{one.name or i}" for i, (x, one) in enumerate(self.weights.items())}
        lines += [f"require {x.holds}" for x in self.conditions]

        def text(x: Any) -> str:
            return names.setdefault(x, f"%{len(names)}") if type(x) is Value else repr(x)

        for node in self.nodes:
            attrs = [f"{key}={x}" for key, x in node.attrs.items() if x is not None]
            arguments = ", ".join([*map(text, node.operands), *attrs])
            declared = ", ".join(f"{text(x)}: {x}" for x in node.results)
            lines.append(f"{declared} = {node.op}({arguments})")
        lines += [f"{text(old)} <- {text(new)}" for old, new in self.updates.items()]
        return "\n".join([*lines, f"return {', '.join(map(text, self.results))}"])


def mapped(function: Callable[[Any], Any], item: Any) -> Any:
    """An operand or an attribute, with a function applied to all that is no tuple."""
    if not isinstance(item, tuple):
        return function(item)
    parts = [mapped(function, x) for x in item]
    return type(item)(*parts) if hasattr(item, "_fields") else tuple(parts)


def varies(item: Any) -> bool:
    """Whether an operand or an attribute differs between runs."""
    return any(map(varies, item)) if isinstance(item, tuple) else type(item) in (Expr, Draw)


def needed_for(nodes: Sequence[Node], wanted: Iterable[Value]) -> list[Node]:
    live, kept = set(wanted), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.results):
            live.update(node.values)
            kept.append(node)
    return kept[::-1]
