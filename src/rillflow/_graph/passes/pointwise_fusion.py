"""Join pointwise nodes of one shape, so that what lies between them stays in registers."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._backends.formulas import has_vector_kernel
from rillflow._codegen.language import F32
from rillflow._core.dispatch.call import spec_of
from rillflow._core.dtype import bool_, float32
from rillflow._graph.fused import Instruction, Recipe, fused_p
from rillflow._graph.ir import Node, Program, Value
from rillflow._ops.shape.conversion import copy_p

_MOST_OPERANDS = 24  # More streams than this exhaust the registers and the prefetchers.


def _as_float(m: Any, x: Any) -> Any:
    return x.to(F32)


def formula_of(node: Node) -> Callable[..., Any] | None:
    """A node's function of single elements, if it can be compiled."""
    out = node.results[0].spec
    if node.primitive is fused_p:
        return node.attrs["recipe"]
    if not out.numel or any(x.spec.dtype not in (float32, bool_) for x in node.values):
        return None
    if node.primitive is copy_p:
        return _as_float if out.dtype is float32 else None
    specs = [x.spec if type(x) is Value else spec_of(x) for x in node.operands]
    return node.primitive.formula if has_vector_kernel(node.primitive, specs, node.attrs) else None


def joined(nodes: Sequence[Node], operands: list[Any], results: Sequence[Value]) -> Recipe:
    """The recipe of some nodes. What they take from outside is added to `operands`."""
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

    return Recipe(tuple(map(instruction, nodes)), tuple(registers[id(value)] for value in results))


def _groups(program: Program) -> dict[Node, list[Node]]:
    """By their last nodes, where they run. So a group can grow until something else uses it."""
    groups: dict[Node, list[Node]] = {}
    open_groups: dict[Value, list[Node]] = {}
    position = {node: i for i, node in enumerate(program.nodes)}
    for node in program.nodes:
        used = {id(group): group for x in node.values if (group := open_groups.get(x))}.values()
        for group in used:
            for member in group:
                for result in member.results:
                    del open_groups[result]
        if formula_of(node) is None:
            continue
        members = [node]
        for group in used:
            last, shape = group[-1], node.results[0].spec.shape
            fits = (last.section, last.results[0].spec.shape) == (node.section, shape)
            operands = {x for member in group + members for x in member.values}
            if fits and len(operands) <= _MOST_OPERANDS:
                members += groups.pop(last)
        groups[node] = members = sorted(members, key=position.__getitem__)
        open_groups.update({result: members for member in members for result in member.results})
    return groups


def fuse_pointwise(program: Program) -> None:
    groups, uses = _groups(program), program.use_counts()
    absorbed = {member for group in groups.values() for member in group[:-1]}
    program.nodes = [node for node in program.nodes if node not in absorbed]
    for i, node in enumerate(program.nodes):
        if len(group := groups.get(node, ())) > 1:
            inside = collections.Counter(x for member in group for x in member.values)
            results = [x for member in group for x in member.results if uses[x] > inside[x]]
            operands: list[Any] = []
            recipe, specs = joined(group, operands, results), tuple(x.spec for x in results)
            program.nodes[i] = node.beside(fused_p, operands, results, recipe=recipe, results=specs)
