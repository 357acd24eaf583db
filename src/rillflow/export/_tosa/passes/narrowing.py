"""Hold int64 in int32, for the devices and tools that keep strictly to TOSA 1.0."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rillflow._core.callers import user_line
from rillflow._core.dtype import int32, int64
from rillflow._graph import ir as graph
from rillflow._graph.interpreter import evaluate
from rillflow._graph.passes.dead_code import needed_for
from rillflow.export._tosa.arithmetic import COMPARISONS, Term, checked, elementwise
from rillflow.export._tosa.functions import left_shift, right_shift
from rillflow.export._tosa.ir import Value, constant, in_order, lowering_node
from rillflow.export._tosa.refusals import FOR_OPERANDS, origin_of, refusal

_LIMITS = np.iinfo(np.int32)
_SHIFTS = {"logical_left_shift": left_shift, "arithmetic_right_shift": right_shift}
_MAY_OVERFLOW = ("abs", "add", "logical_left_shift", "mul", "reduce_sum", "sub")


def _constant(x: Value, user: Value) -> Value:
    """A constant beyond int32 saturates if that changes no result, and is refused otherwise."""
    if x.array is None or x.dtype is not int64:
        return x
    is_lost = (x.array > _LIMITS.max) & (user.op != "minimum")
    is_lost |= (x.array < _LIMITS.min) & (user.op != "maximum")
    if is_lost.any() and user.op not in COMPARISONS:
        raise refusal(origin_of(user), FOR_OPERANDS["wide"].format(x.array[is_lost].flat[0]))
    return constant(x.array.clip(_LIMITS.min, _LIMITS.max), int32)


def _comparison(wide: Value, narrow: Value) -> Value:
    """All of int32 compares with a constant beyond it as zero does."""
    for x in wide.operands:
        if x.array is not None and (is_beyond := x.array.astype(np.int32) != x.array).any():
            answer = elementwise(wide.op, *(Term(y) if y is x else 0 for y in wide.operands))
            mask = Term(constant(is_beyond))
            return ((mask & answer) | (~mask & Term(narrow))).value
    return narrow


def _narrowed(x: Value, operands: tuple[Value, ...]) -> Value:
    dtype = int32 if x.dtype is int64 else x.dtype
    if x.op == "cast" and operands[0].dtype is dtype:
        return operands[0]
    settings = tuple(_constant(s, x) if isinstance(s, Value) else s for s in x.settings)
    result = x.but(dtype=dtype, operands=operands, settings=settings)
    if x.op in COMPARISONS and x.operands[0].dtype is int64:
        return _comparison(x, result)
    if dtype is x.dtype:
        return result
    if x.op in _SHIFTS:  # Fewer counts are in range now.
        result = _SHIFTS[x.op](*map(Term, operands)).value
    if x.op in _MAY_OVERFLOW:  # Only IREE runs the checks, and it has int64.
        true = Term(x.but(operands=tuple(Value("cast", y.shape, int64, (y,)) for y in operands)))
        fits = (true >= int(_LIMITS.min)) & (true <= int(_LIMITS.max))
        result = checked(
            Term(result), fits, "with narrow_int64, each value must fit int32", ValueError
        ).value
    return result


def check_examples(program: graph.Program, examples: Sequence[np.ndarray]) -> None:
    """Refuse a program that overflows for its own examples."""
    origins = {x: graph.Origin(f"input {i}", user_line()) for i, x in enumerate(program.inputs)}
    for node in program.nodes:
        if any(x in origins for x in node.values):
            origins.update(dict.fromkeys(node.results, node.origin))
    wanted = [x for x in origins if x.spec.dtype is int64]
    known = dict(zip(program.inputs, examples, strict=True))
    try:
        arrays = evaluate(needed_for(program.nodes, wanted), known, wanted)
    except (RuntimeError, IndexError, ValueError):  # Examples need only have the right shapes.
        return
    for x, array in zip(wanted, arrays, strict=True):
        if (lost := array[array.astype(np.int32) != array]).size:
            raise refusal(origins[x], FOR_OPERANDS["wide"].format(lost[0]))


def narrow_int64(values: Sequence[Value]) -> list[Value]:
    new: dict[Value, Value] = {}
    for x in in_order(values):
        with lowering_node(x.node):
            if x.array is None:
                new[x] = _narrowed(x, tuple(new.get(y) or _constant(y, x) for y in x.operands))
    return [new.get(x) or _constant(x, x) for x in values]
