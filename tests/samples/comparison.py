from math import inf, nan

from tests.table import T, call, given, op, refused

SPECIAL = given([-inf, -1.0, -0.0, 0.0, 0.1, inf, nan])
FINITE = given([-1.0, 0.0, 0.1, 1.0])

op(
    "eq ne lt le gt ge",
    call(T(3, 4), T(4)),
    call(FINITE, FINITE),
    call(FINITE, 0.1),
    call(FINITE, given(0.1, "float64")),
    refused("do not broadcast", T(3), T(4)),
    refused("input must be a tensor, not 2", 2, T(3)),
)
op(
    "isnan isinf isfinite isposinf isneginf signbit isreal logical_not",
    call(T(3, 4)),
    call(SPECIAL),
)
op("logical_and logical_or logical_xor", call(T(3, 1), FINITE), call(FINITE, T(4, dtype="bool")))
op(
    "isclose",
    call(T(3, 4), T(4), rtol=0.5, atol=0.2),
    call(SPECIAL, SPECIAL),
    call(SPECIAL, SPECIAL, equal_nan=True),
    refused("one dtype", T(3), T(3, dtype="int64")),
    refused("rtol must not be negative", T(3), T(3), -1.0),
)
op("allclose", call(T(3), T(3)), call(T(3), T(3), 0.0, 9.0), reads_values=True)
op("equal", call(T(3), T(3)), call(FINITE, FINITE), call(T(1), T()), reads_values=True)
