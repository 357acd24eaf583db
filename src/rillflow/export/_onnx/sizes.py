"""Sizes and the conditions on them, as nodes that compute them from the inputs' shapes."""

from __future__ import annotations

import functools
import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rillflow._core.dtype import DType, float64, int64
from rillflow.export._capture.expressions import ROUNDINGS, Expr, build, is_float
from rillflow.export._capture.interpreter import sources
from rillflow.export._capture.proofs import Prover
from rillflow.export._onnx import functions as m
from rillflow.export._onnx.graph import Term, cast, constant, current, emit, has_opset, integers

_FUNCTIONS: dict[str, Callable[..., Term]] = {
    "add": operator.add, "mul": operator.mul, "floordiv": m.floor_divide, "mod": m.remainder,
    "truediv": operator.truediv, "pow": m.power, "min": m.minimum, "max": m.maximum,
    "floor": m.floor, "ceil": m.ceil, "trunc": m.trunc, "round": m.rint,
    "eq": operator.eq, "ne": operator.ne, "ge": operator.ge, "gt": operator.gt,
    "and": operator.and_, "or": operator.or_,
}  # fmt: skip


def shape_of(x: Term) -> Term:
    return emit("Shape", x, dtype=int64)


def size(term: Any) -> Term:
    """A vector of one int64, float64 or bool."""
    if type(term) is not Expr:
        return constant([term], float64 if type(term) is float else int64)
    program = (graph := current()).program
    if term.op == "size":
        position, dim, factor, offset = sources(program)[term.args[0]]
        given = emit("Gather", shape_of(graph.terms[program.inputs[position]]), integers([dim]))
        given = given - offset if offset else given
        return given / factor if factor > 1 else given
    args = list(map(size, term.args))
    if term.is_float or any(map(is_float, term.args)):
        args = [cast(x, float64) for x in args]
    elif term.op == "floordiv":
        is_plain = type(term.args[1]) is int and term.args[1] > 0
        if is_plain and Prover(program.ranges).truth(build("ge", term.args[0], 0)):
            return args[0] / args[1]
    if term.op in ROUNDINGS:
        return cast(_FUNCTIONS[term.op](*args), int64)
    return functools.reduce(_FUNCTIONS[term.op], args)


def vector(terms: Sequence[Any]) -> Term:
    if Expr not in map(type, terms):
        return integers(list(terms))
    return size(terms[0]) if len(terms) == 1 else emit("Concat", *map(size, terms), axis=0)


def scalar(term: Any, dtype: DType = int64) -> Term:
    if type(term) is not Expr:
        return constant(term, dtype)
    return cast(emit("Gather", size(term), integers(0)), dtype)


def product(terms: Sequence[Any]) -> Any:
    return build("mul", 1, *terms)


def _failures() -> Iterator[tuple[str, Term]]:
    """Each requirement, and a vector that is true somewhere if it is broken."""
    program = (graph := current()).program
    for name, (low, high) in program.ranges.items():
        if low > 1:
            yield f"{name} >= {low}", size(Expr("size", name)) < low
        if high < math.inf:
            yield f"{name} <= {high}", size(Expr("size", name)) > high
    for holds, line, is_about_emptiness in program.conditions:
        if not is_about_emptiness:
            yield f"{holds}, as decided at {os.path.basename(line)}", ~size(holds)
    given = {source[:2] for source in sources(program).values() if source[2] == 1}
    following = [
        x
        for position, x in enumerate(program.inputs)
        if any(type(n) is Expr and (position, dim) not in given for dim, n in enumerate(x.shape))
    ]
    if following:
        shapes = emit("Concat", *(shape_of(graph.terms[x]) for x in following), axis=0)
        wanted = vector([n for x in following for n in x.shape])
        yield "sizes of one name to be equal", shapes != wanted


def guarded(result: Term) -> Term:
    """The result, in a graph that fails at sizes where it would be wrong.

    ONNX has no assertion. So a broken requirement is a position out of range, in a node that is
    named after it, and the result's shape depends on that node.
    """
    checks = []
    for requirement, fails in _failures():
        check = emit("Gather", integers([0]), cast(fails, int64))
        assert check.node is not None
        check.node.name = f"the model needs {requirement}"
        checks.append(check)
    if not checks:
        return result
    zero = emit("ReduceMax", emit("Concat", *checks, axis=0) if checks[1:] else checks[0])
    attrs: dict[str, Any] = {"allowzero": 1} if has_opset(14) else {}
    return emit("Reshape", result, shape_of(result) + zero, **attrs)
