from math import inf, nan

from tests.table import T, call, given, op, refused

SPECIAL = given([-inf, 1.5, inf, nan], "float64", grad=False)

op("nan_to_num", call(T(3, 4)), call(SPECIAL), call(SPECIAL, 1.0, 2.0, -3.0))
op(
    "copysign",
    call(T(3, 4), T(4)),
    call(T(3), -0.0),
    call(given([0.0, 1.0], grad=False), -1),
    refused("input must be a tensor", 2, T(3)),
)
op("nextafter", call(T(3, 4), T(4)), refused("floating-point", *[T(3, dtype="int64")] * 2))
op(
    "ldexp",
    call(T(3, 4), T(4)),
    call(T(3, 4), T(4, low=0, high=4, dtype="int32")),
    call(given([2.0**-100], "float32", grad=False), given([200])),
)
op(
    "frexp",
    call(T(3, 4, low=-50, high=50)),
    call(SPECIAL),
    refused("floating", T(3, dtype="int64")),
)
