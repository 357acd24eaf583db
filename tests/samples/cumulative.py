from math import inf

import rillflow as flow
from tests.table import T, call, given, op, refused

ZEROS = given([[2.0, 0.0, 3.0, 1.5], [0.0, 2.0, 0.0, 3.0], [0.0, 0.0, 0.0, 2.0]])

op(
    "cumsum cumprod prod",
    call(T(3, 5), 1),
    call(T(2, 3, 2), dim=-3),
    call(T(4, dtype="float32"), 0, dtype=flow.float64),
    call(ZEROS, 1),
    refused("dim must be from -1 to 0, got 1", T(3), 1),
)
op("cumsum", call(T(4), 0, dtype=flow.int32))
op("prod", call(T(2, 3)), call(ZEROS), call(T(2, 3), 0, True))
op("cummax cummin", call(T(3, 5), 1), call(given([1.0, 1.0, 3.0, 0.0, 3.0, 0.0]), -1))
op(
    "logcumsumexp",
    call(T(3, 5), 1),
    call(T(7, 2, low=-100, high=100), 0),
    call(given([-inf, -inf, -900.0, 2.0, inf, inf, 1.0], "float64", grad=False), 0),
    refused("floating-point", T(3, dtype="int64"), 0),
    differs={"forward mode": "PyTorch's underflows far below the largest element"},
)
op("logcumsumexp", call(T(3, 8, low=-0.3, high=0.3, make=lambda x: 9 * x), 1))  # Angles wrap.
