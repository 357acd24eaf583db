"""From a program of primitives to a TOSA function."""

from __future__ import annotations

from typing import Any

from rillflow._core.callers import user_line
from rillflow._core.dtype import int32, int64
from rillflow._core.spec import Spec
from rillflow._core.symbolic import SymbolicScalar
from rillflow._graph import ir as graph
from rillflow._graph.interpreter import add_origin
from rillflow.export._tosa import text
from rillflow.export._tosa.arithmetic import cast, working_dtype
from rillflow.export._tosa.ir import Inexpressible, Value, constant, in_order, lowering_node
from rillflow.export._tosa.level import check_level
from rillflow.export._tosa.lowerings.pointwise import of_formula
from rillflow.export._tosa.lowerings.table import LOWERINGS, Lowering
from rillflow.export._tosa.movement import reshape
from rillflow.export._tosa.passes.biases import absorb_biases
from rillflow.export._tosa.passes.broadcasting import make_broadcastable
from rillflow.export._tosa.passes.checks import Check, extract_checks
from rillflow.export._tosa.passes.narrowing import narrow_int64
from rillflow.export._tosa.passes.ranks import limit_ranks
from rillflow.export._tosa.passes.rounding import keep_roundings
from rillflow.export._tosa.passes.transposes import cancel_transposes
from rillflow.export._tosa.refusals import FOR_OPERANDS, REFUSED, origin_of, refusal

_IMPROVEMENTS = keep_roundings, make_broadcastable, cancel_transposes, absorb_biases, limit_ranks


def _check_expressible(spec: Spec) -> None:
    if spec.dtype not in text.ELEMENT_TYPES:
        raise Inexpressible(FOR_OPERANDS["dtype"].format(spec.dtype._name))
    if not spec.numel:
        raise Inexpressible(FOR_OPERANDS["empty"])


def _lowering_of(node: graph.Node) -> Lowering:
    primitive = node.primitive
    if primitive.name in REFUSED:
        raise Inexpressible(REFUSED[primitive.name])
    for value in [*node.values, *node.results]:
        # A formula converts its constants, and `cat` drops what is empty.
        is_spared = primitive.formula or primitive.name == "cat"
        if value.array is None or not is_spared or value.spec.dtype.is_complex:
            _check_expressible(value.spec)
    if primitive in LOWERINGS:
        return LOWERINGS[primitive]
    if primitive.formula is None:
        raise Inexpressible(f"the primitive {primitive.name} has no lowering")
    specs = [x.spec if type(x) is graph.Value else x for x in node.operands]
    return of_formula(primitive, primitive.formula, specs)


def lowered(program: graph.Program, narrows: bool) -> tuple[list[Value], list[Value]]:
    """The function's arguments and results."""
    values = {x: Value("argument", x.spec.shape, x.spec.dtype) for x in program.inputs}

    def value_of(x: graph.Value) -> Value:
        if x not in values:
            values[x] = constant(x.array, x.spec.dtype)
        return values[x]

    def operand(x: Any, widens: bool) -> Any:
        if type(x) is not graph.Value:
            return x.value if type(x) is SymbolicScalar else x
        return cast(value_of(x), working_dtype(x.spec.dtype)) if widens else value_of(x)

    def lower_node(node: graph.Node) -> None:
        lower, widens = _lowering_of(node)
        operands = [operand(x, widens) for x in node.operands]
        results = lower(node.results[0].spec, *operands, **node.attrs)
        results = [results] if isinstance(results, Value) else results
        for x, result in zip(node.results, results, strict=True):
            values[x] = cast(reshape(result, x.spec.shape), x.spec.dtype)

    for node in program.nodes:
        try:
            with lowering_node(node):
                lower_node(node)
        except Inexpressible as reason:
            raise refusal(node.origin, reason) from None
        except IndexError as error:  # A constant position that is out of range.
            add_origin(error, node)
            raise
    for what, boundary in {"input": program.inputs, "result": program.outputs}.items():
        for i, x in enumerate(boundary):
            try:
                _check_expressible(x.spec)
                check_level(
                    Value(
                        "argument",
                        x.spec.shape,
                        int32 if narrows and x.spec.dtype is int64 else x.spec.dtype,
                    )
                )
            except Inexpressible as reason:
                raise refusal(graph.Origin(f"{what} {i}", user_line()), reason) from None
    return list(map(value_of, program.inputs)), list(map(value_of, program.outputs))


def converted(
    program: graph.Program, narrows: bool
) -> tuple[list[Value], list[Value], list[tuple[Check, Value]]]:
    """The function's arguments, its results, and the flags that tell which checks fail."""
    arguments, results = lowered(program, narrows)
    if narrows:
        narrowed = narrow_int64([*arguments, *results])
        arguments, results = narrowed[: len(arguments)], narrowed[len(arguments) :]
    results, flags = extract_checks(results)
    count, results = len(results), [*results, *(flag for _, flag in flags)]
    for improve in _IMPROVEMENTS:
        results = improve(results)
    for value in in_order(results[:count]):
        try:
            check_level(value)
        except Inexpressible as reason:
            raise refusal(origin_of(value), reason) from None
    return (
        arguments,
        results[:count],
        list(zip((check for check, _ in flags), results[count:], strict=True)),
    )
