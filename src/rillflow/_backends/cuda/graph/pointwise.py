"""Fusing chains of pointwise nodes and casts, in all real dtypes.

Each step converts its operands and rounds its results as its own kernel would, so a chain has eager
mode's bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rillflow._backends.cuda.buffers import Buffer, Number
from rillflow._backends.cuda.commands import CommandList
from rillflow._backends.cuda.kernels.elementwise import (
    TypedFormula,
    number_as,
    pointwise,
    typed_formula,
)
from rillflow._backends.cuda.registry import builder
from rillflow._backends.elements import REAL_DTYPES, as_stored
from rillflow._backends.fusion import Expression, Instruction, fuse, fused_p
from rillflow._core.dispatch.call import spec_of
from rillflow._core.dtype import DType
from rillflow._core.spec import Shape, Spec
from rillflow._graph.ir import Node, Phase, Program, Section, Value
from rillflow._ops.shape.conversion import copy_p

_MOST_DIMENSIONS = 6
"""With more, the strides of a long chain might not fit in a kernel's parameters."""


class Stored(NamedTuple):
    """A formula whose results are as they would come back from memory. With none, it is a cast."""

    formula: TypedFormula | None
    dtypes: tuple[DType, ...]

    def __call__(self, m: Any, *operands: Any, **attrs: Any) -> Any:
        made = operands if self.formula is None else self.formula(m, *operands, **attrs)
        return tuple(map(as_stored, made if isinstance(made, tuple) else (made,), self.dtypes))


def formula_of(node: Node) -> Stored | None:
    dtypes = tuple(x.spec.dtype for x in node.results)
    out, tensors = node.results[0].spec, [x.spec for x in (*node.values, *node.results)]
    if not out.numel or any(
        x.dtype not in REAL_DTYPES or x.device is not out.device for x in tensors
    ):
        return None
    if out.ndim > _MOST_DIMENSIONS:
        return None
    if node.primitive is copy_p:
        return Stored(None, dtypes)
    if node.primitive.formula is None:
        return None
    specs: Any = [x.spec if type(x) is Value else spec_of(x) for x in node.operands]
    typed = typed_formula(node.primitive, specs, out.dtype, tuple(node.attrs.items()))
    return typed and Stored(typed, dtypes)


def expression_of(
    nodes: Sequence[Node], operands: list[Any], results: Sequence[Value]
) -> Expression:
    """The operands that the nodes do not make join `operands`, a number once for each use."""
    made = [result for node in nodes for result in node.results]
    places: list[list[Any]] = []
    for node in nodes:
        places.append(arguments := [])
        for x in node.operands:
            is_value = type(x) is Value
            if not is_value or not any(x is other for other in (*made, *operands)):
                operands.append(x)
            arguments.append(x if is_value else len(operands) - 1)
    registers = {x: i for i, x in enumerate([*operands, *made]) if type(x) is Value}

    def instruction(node: Node, arguments: list[Any]) -> Instruction:
        attrs = tuple(node.attrs.items()) if node.primitive.formula else ()
        formula: Any = formula_of(node)
        given = tuple(registers.get(x, x) for x in arguments)
        return Instruction(node.primitive.name, formula, attrs, given)

    return Expression(tuple(map(instruction, nodes, places)), tuple(registers[x] for x in results))


def with_numbers_converted(expression: Expression, operands: Sequence[Any]) -> list[Any]:
    """Each number in the dtype of the step that takes it."""
    given = list(operands)
    for step in expression.instructions:
        for i in step.arguments:
            if i < len(given) and type(given[i]) is Number:
                given[i] = number_as(given[i], step.formula.formula.numbers)  # type: ignore[attr-defined]
    return given


def _fused(nodes: list[Node], results: list[Value]) -> Node:
    """A copy that chose an order is likely to be viewed in it, so the chain keeps that order."""
    operands: list[Any] = []
    expression, specs = expression_of(nodes, operands, results), tuple(x.spec for x in results)
    orders = (x.attrs["order"] for x in reversed(nodes) if x.primitive is copy_p)
    order = next(filter(None, orders), None)
    return nodes[-1].derive(
        fused_p, operands, results, expression=expression, results=specs, order=order
    )


def _may_join(earlier: Section, later: Section) -> bool:
    """A gradient's last steps may join its update, which `update_early` moves up to them."""
    return earlier == later or (earlier, later.phase) == (
        later._replace(phase=Phase.BACKWARD),
        Phase.UPDATE,
    )


def fuse_pointwise(program: Program) -> None:
    fuse(program, formula_of, _fused, _may_join)


@builder(fused_p)
def _build(
    commands: CommandList,
    out: Any,
    *operands: Any,
    expression: Expression,
    results: tuple[Spec, ...],
    order: Shape | None,
    into: Sequence[Buffer] = (),
) -> Any:
    if not into and order is not None:
        into = [commands.empty(x.shape, x.dtype, order) for x in results]
    given = with_numbers_converted(expression, operands)
    return pointwise(commands, out, given, into, expression, float32_numbers=False)
