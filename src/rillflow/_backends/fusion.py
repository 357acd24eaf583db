"""Pointwise fusion, for the back ends that generate kernels from formulas.

It joins pointwise nodes of one shape into a `fused_p` node, so that their intermediate values stay
in registers. A back end that runs the pass registers a kernel for `fused_p`.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rillflow._backends.formulas import has_vector_kernel
from rillflow._codegen.language import F32, rounded
from rillflow._core.dispatch.call import spec_of
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import bool_, float32
from rillflow._core.spec import Spec
from rillflow._graph.ir import Node, Program, Section, Value
from rillflow._ops.shape.conversion import copy_p

_MOST_OPERANDS = 24  # More streams than this exhaust the registers and the prefetchers.


class Instruction(NamedTuple):
    name: str
    formula: Callable[..., Any]
    attrs: tuple[tuple[str, Any], ...]
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Expression:
    """A sequence of formulas. Operands fill the first registers, and results the following ones.

    Each result is rounded, as in eager mode. Otherwise `a * a - a * a` would not be zero.
    """

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    def __call__(self, m: Any, *operands: Any) -> Any:
        registers = list(operands)
        for _, formula, attrs, arguments in self.instructions:
            results = formula(m, *(registers[i] for i in arguments), **dict(attrs))
            registers += map(rounded, results if isinstance(results, tuple) else [results])
        results = tuple(registers[i] for i in self.outputs)
        return results if len(results) > 1 else results[0]

    def __str__(self) -> str:
        parts = (
            x.formula if isinstance(x.formula, Expression) else x.name for x in self.instructions
        )
        return " > ".join(map(str, parts))


def no_signatures(*operands: Any, **attrs: Any) -> list[Any]:
    return []


@primitive(sbp=no_signatures, writes_in_place=True)
def fused_p(*operands: Spec, expression: Any, results: tuple[Spec, ...]) -> Any:
    """A chain of pointwise primitives, as one pass over memory."""
    return results if len(results) > 1 else results[0]


def _as_float(m: Any, x: Any) -> Any:
    return x.to(F32)


def formula_of(node: Node) -> Callable[..., Any] | None:
    """A node's function of single elements, if it can be compiled."""
    out = node.results[0].spec
    if node.primitive is fused_p:
        return node.attrs["expression"]
    if not out.numel or any(x.spec.dtype not in (float32, bool_) for x in node.values):
        return None
    if node.primitive is copy_p:
        return _as_float if out.dtype is float32 else None
    specs = [x.spec if type(x) is Value else spec_of(x) for x in node.operands]
    return node.primitive.formula if has_vector_kernel(node.primitive, specs, node.attrs) else None


def expression_of(
    nodes: Sequence[Node], operands: list[Any], results: Sequence[Value]
) -> Expression:
    """The expression of some nodes. The operands that they do not make join `operands`."""
    made = [result for node in nodes for result in node.results]
    registers = {id(x): i for i, x in enumerate(operands)}
    for x in (x for node in nodes for x in node.operands):
        if id(x) not in registers and not any(x is result for result in made):
            registers[id(x)] = len(operands)
            operands.append(x)
    registers.update({id(value): i for i, value in enumerate(made, len(operands))})

    def instruction(node: Node) -> Instruction:
        attrs = tuple(node.attrs.items()) if node.primitive.formula else ()
        arguments = tuple(registers[id(x)] for x in node.operands)
        return Instruction(node.primitive.name, formula_of(node) or _as_float, attrs, arguments)

    return Expression(
        tuple(map(instruction, nodes)), tuple(registers[id(value)] for value in results)
    )


def groups_of(
    program: Program,
    formula_of: Callable[[Node], Any],
    may_join: Callable[[Section, Section], bool] = operator.eq,
) -> dict[Node, list[Node]]:
    """The groups to fuse, keyed by their last nodes. One grows until another node uses it."""
    groups: dict[Node, list[Node]] = {}
    open_groups: dict[Value, list[Node]] = {}
    device = program.device
    position = {node: i for i, node in enumerate(program.nodes)}
    for node in program.nodes:
        used = {id(group): group for x in node.values if (group := open_groups.get(x))}.values()
        for group in used:
            for member in group:
                for result in member.results:
                    del open_groups[result]
        if node.results[0].spec.device is not device or formula_of(node) is None:
            continue
        members = [node]
        for group in used:
            last, shape = group[-1], node.results[0].spec.shape
            fits = last.results[0].spec.shape == shape and may_join(last.section, node.section)
            operands = {x for member in group + members for x in member.values}
            if fits and len(operands) <= _MOST_OPERANDS:
                members += groups.pop(last)
        groups[node] = members = sorted(members, key=position.__getitem__)
        open_groups.update({result: members for member in members for result in member.results})
    return groups


def replace(
    program: Program,
    groups: dict[Node, list[Node]],
    fused: Callable[[list[Node], list[Value]], Node],
) -> None:
    """Put `fused(nodes, the results in use)` in the place of each group of several nodes."""
    uses = program.use_counts()
    absorbed = {member for group in groups.values() for member in group[:-1]}
    program.nodes = [node for node in program.nodes if node not in absorbed]
    for i, node in enumerate(program.nodes):
        if len(group := groups.get(node, [])) > 1:
            inside = collections.Counter(x for member in group for x in member.values)
            results = [x for member in group for x in member.results if uses[x] > inside[x]]
            program.nodes[i] = fused(group, results)


def _fused(nodes: list[Node], results: list[Value]) -> Node:
    operands: list[Any] = []
    expression, specs = expression_of(nodes, operands, results), tuple(x.spec for x in results)
    return nodes[-1].derive(fused_p, operands, results, expression=expression, results=specs)


def fuse_pointwise(program: Program) -> None:
    """For float32 and booleans."""
    replace(program, groups_of(program, formula_of), _fused)
