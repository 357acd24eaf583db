"""From a captured program to a graph of ONNX's operators."""

from __future__ import annotations

import collections
import math
from typing import Any

from rillflow._core.callers import user_line
from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow._core.dtype import float64, int64
from rillflow._core.modes import default_modes, switched
from rillflow._core.tensor import Tensor
from rillflow._graph.ir import Origin
from rillflow._ops.creation.data import elements
from rillflow.export._capture import interpreter
from rillflow.export._capture.expressions import Expr, is_float
from rillflow.export._capture.ir import Node, Program, Value, needed_for, varies
from rillflow.export._onnx import sizes
from rillflow.export._onnx.graph import (
    ELEMENT_TYPES,
    Graph,
    Inexpressible,
    Term,
    building,
    cast,
    constant,
    working_dtype,
)
from rillflow.export._onnx.lowerings.pointwise import of_formula
from rillflow.export._onnx.lowerings.table import LOWERINGS, Lowering
from rillflow.export._onnx.movement import expand, filled
from rillflow.export._onnx.refusals import FOR_OPERANDS, REFUSED, refusal

_ALWAYS_WORTH_KEEPING = 2**12  # In elements.


def _fold_constants(program: Program) -> dict[Value, Tensor]:
    """Compute what depends on the weights alone, unless ONNX can and it is far larger."""
    known, nodes = {x: weight.tensor for x, weight in program.weights.items()}, []
    for node in program.nodes:
        is_known = all(x in known for x in node.values)
        if is_known and not varies((*node.operands, *node.attrs.values())):
            most = max(2 * sum(math.prod(x.shape) for x in node.values), _ALWAYS_WORTH_KEEPING)
            if node.op in REFUSED or math.prod(node.results[0].shape) <= most:
                with default_modes(), switched(grad=False):
                    given = {x: known[x] for x in node.values}
                    results = interpreter.evaluate([node], given, {}, node.results)
                known.update(zip(node.results, results, strict=True))
                continue
        nodes.append(node)
    program.nodes = nodes
    return known


def _absorb_biases(program: Program, known: dict[Value, Tensor]) -> None:
    """A constant for each channel that is added to a convolution becomes its bias."""
    producers = {x: node for node in program.nodes for x in node.results}
    uses = collections.Counter([*program.kept, *(x for y in program.nodes for x in y.values)])
    for node in program.nodes:
        if node.op != "add" or len(node.values) != 2:
            continue
        (sums, bias), source = node.values, producers.get(node.values[0])
        if source is None or source.op not in ("conv", "conv_input_grad") or uses[sums] > 1:
            continue
        if bias in known and bias.shape == (sums.shape[1], *[1] * (len(sums.shape) - 2)):
            known[vector := Value(bias.shape[:1], bias.dtype)] = known[bias].detach().flatten()
            node.op, node.attrs = f"biased_{source.op}", source.attrs
            node.operands, node.origin = [*source.operands, vector], source.origin
    program.nodes = needed_for(program.nodes, program.kept)


def _check_dtype(x: Value) -> None:
    if x.dtype not in ELEMENT_TYPES:
        raise Inexpressible(FOR_OPERANDS["dtype"].format(x.dtype._name))


def _lowering_of(node: Node) -> Lowering:
    if node.op in REFUSED:
        raise Inexpressible(REFUSED[node.op])
    for x in (*node.values, *node.results):
        _check_dtype(x)
    if node.op in LOWERINGS:
        return LOWERINGS[node.op]
    if PRIMITIVES[node.op].formula is None:
        raise Inexpressible(f"the primitive {node.op} has no lowering")
    return Lowering(of_formula, widens=False)


def _lower(graph: Graph, node: Node) -> None:
    function, widens = _lowering_of(node)
    if all(0 in x.shape for x in node.results):  # Few operators take empty tensors.
        results = [filled(x.shape, 0, working_dtype(x.dtype)) for x in node.results]
    else:
        operands = list(map(graph.term_of, node.operands))
        if widens:
            operands = [cast(x, working_dtype(x.dtype)) if type(x) is Term else x for x in operands]
        results = function(node, *operands, **node.attrs)
    for x, term in zip(
        node.results, [results] if isinstance(results, Term) else results, strict=False
    ):
        if term is not None:
            # A formula may leave out an operand, and with it some of the broadcasting.
            term = expand(term, x.shape) if term.array is not None else term
            graph.terms[x] = term = cast(term, x.dtype)
            term.shape = x.shape


def _result(graph: Graph, x: Any) -> Term:
    if type(x) is Value:
        return graph.term_of(x)
    if type(x) is bool:
        return constant(x)
    return sizes.scalar(x, float64 if is_float(x) else int64)


def outputs_of(program: Program) -> list[Any]:
    """The leaves of the result that ONNX can return."""
    return [x for x in program.results if type(x) in (Value, Expr, bool, int, float)]


def converted(program: Program, opset: int, folds: bool) -> tuple[Graph, list[Term], list[Term]]:
    """The graph, its inputs and its outputs. Writes to the inputs stay inside."""
    producers = {x: node for node in program.nodes for x in node.results}
    for x, last in program.updates.items():
        if x in program.weights:
            origin = producers[last].origin if last in producers else None
            raise refusal(origin or Origin("an assignment", user_line()), FOR_OPERANDS["state"])
    program.updates = {}
    program.nodes = needed_for(program.nodes, program.kept)
    known = {x: weight.tensor for x, weight in program.weights.items()}
    if folds:
        _absorb_biases(program, known := _fold_constants(program))
    graph = Graph(opset, program)

    def term_of(x: Any) -> Any:
        if type(x) is Value and x not in graph.terms:
            _check_dtype(x)
            with default_modes():
                array = elements(known[x])
            name = program.weights[x].name if x in program.weights else None
            term = graph.terms[x] = Term(x.dtype, array) if name else constant(array)
            term.name = name or term.name
        return graph.terms[x] if type(x) is Value else x

    graph.term_of = term_of
    with building(graph):
        try:
            for x in program.inputs:
                _check_dtype(x)
                graph.terms[x] = Term(x.dtype)
                graph.terms[x].shape = x.shape
            for node in program.nodes:
                graph.origin = node.origin
                _lower(graph, node)
            graph.origin = Origin("a result", user_line())
            first, *others = (_result(graph, x) for x in outputs_of(program))
            outputs = [sizes.guarded(first), *others]
        except Inexpressible as reason:
            raise refusal(graph.origin, reason) from None
    return graph, [graph.terms[x] for x in program.inputs], outputs
