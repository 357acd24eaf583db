"""Keep a compiler from skipping the rounding between two of the model's operators.

IREE contracts a product and a sum wherever it can, and then `a * b - c * d` is not zero for equal
products. It also drops a cast to bfloat16 that is followed by a cast back.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from rillflow._core.dtype import bfloat16, float32
from rillflow._graph.ir import Node
from rillflow.export._tosa.arithmetic import (
    REARRANGEMENTS,
    Term,
    halves,
    is_power_of_two,
    rounded,
    select,
)
from rillflow.export._tosa.ir import Value, rewritten


def _as_bfloat16(x: Term) -> Term:
    """Rounded as a cast would, but still in float32."""
    scale = select(abs(x) > 2.0**64, 2.0**-32, 1.0)
    return select(abs(x) < math.inf, halves(x * scale, bits=8)[0] * (1 / scale), x)


def keep_roundings(results: Sequence[Value]) -> list[Value]:
    """Within one of the model's operators, a single rounding does no harm."""
    makers: dict[Value, set[Node | None]] = {}  # Of the inexact products that a value may be.

    def separated(value: Value, operands: tuple[Value, ...]) -> Value:
        if value.op in ("add", "sub", "reduce_sum"):
            operands = tuple(
                rounded(Term(x)).value if makers.get(x, set()) - {value.node} else x
                for x in operands
            )
        elif value.op == "cast" and value.dtype is bfloat16:
            operands = (_as_bfloat16(rounded(Term(operands[0]))).value,)
        new = value.but(operands=operands)
        if value.dtype is float32 and value.op in ("mul", "select", *REARRANGEMENTS):
            is_inexact = value.op == "mul" and not any(map(is_power_of_two, operands))
            inherited = {node for x in operands for node in makers.get(x, ())}
            makers[new] = {value.node} if is_inexact else inherited
        return new

    return rewritten(results, separated)
