from math import nan

from tests.table import T, call, given, op, refused

ROWS = given([[2.0, 1.0], [2.0, 1.0], [0.0, 3.0], [2.0, 0.0], [2.0, 1.0]], grad=False)
BOTH = {"return_inverse": True, "return_counts": True}

op(
    "unique unique_consecutive",
    call(ROWS, **BOTH),
    call(T(6)),
    call(ROWS, dim=0, **BOTH),
    call(T(2, 3, 2), dim=-2, return_counts=True),
    call(given([1.0, 1.0, nan, nan], "float32", grad=False), return_inverse=True),
    refused("only dimension 1 may be empty", T(0, 3), dim=1),
    reads_values=True,
)
