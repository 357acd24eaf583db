from tests.table import T, call, op, refused


def integers(*shape, low=-100, high=100, dtype="int64"):
    return T(*shape, low=low, high=high, dtype=dtype)


op("bitwise_not", call(integers(3, 4)), call(T(3, dtype="bool")), refused("or integer", T(3)))
op(
    "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift",
    call(integers(3, 4), integers(4, low=-3, high=70)),
    call(integers(3, dtype="uint8"), 3),
    call(5, integers(3, low=0, high=8, dtype="int16")),
    refused("integer, got rillflow.float32", T(3), 1),
    refused("an operand must be a tensor", 2, 3),
)
op(
    "gcd lcm",
    call(integers(3, 4), integers(4, low=-2, high=9)),
    call(integers(9, dtype="int8"), integers(9, dtype="int8")),
    refused("must be integer", T(3), T(3)),
)
