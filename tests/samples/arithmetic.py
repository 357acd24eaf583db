from tests.table import T, call, given, op, refused

op(
    "add sub",
    call(T(3, 4), T(4)),
    call(T(3, 1), T(1, 4), alpha=2),
    call(T(3), 2),
    call(T(3), T(dtype="float64")),
    refused("do not broadcast", T(3), T(4)),
)
op("add", call(T(3), 2, T(3)), refused("wider kind", T(3, dtype="int64"), 1, alpha=0.5))
op("sub", call(T(3), 2, T(3)), refused("booleans", T(3), True))
NUMBER_FIRST = refused("input must be a tensor, not 2", 2, T(3))
TWO_NUMBERS = refused("an operand must be a tensor, got 2 and 3", 2, 3)
op("rsub", call(T(3, 4), T(4)), call(T(3), 2, alpha=3), NUMBER_FIRST)
op(
    "mul",
    call(T(3, 4), T(4)),
    call(T(3), 2.5),
    call(T(3), T(dtype="float64")),
    call(T(3, dtype="float64"), 1j),
)
op("neg positive", call(T(3, 4)), refused("boolean|integer", T(3, dtype="bool")))
op("square", call(T(3, 4)))

DIVIDEND, DIVISOR = T(3, 4, low=-9, high=9), T(4, low=1, high=4)
SIGNED = given([[7.0], [-7.0], [0.0]]), given([2.0, -2.0, 3.0])
BY_ZERO = refused("divided by zero", T(3, dtype="int64"), 0)
op("reciprocal", call(DIVISOR))
op("true_divide", call(DIVIDEND, DIVISOR), call(DIVIDEND, 0), call(3, DIVISOR))
op(
    "div",
    call(DIVIDEND, DIVISOR),
    call(DIVIDEND, 2.5),
    call(DIVIDEND, DIVISOR, rounding_mode="floor"),
    call(*SIGNED, rounding_mode="trunc"),
    refused("rounding_mode must be None, 'floor' or 'trunc'", T(3), 2, rounding_mode="up"),
)
DIVISIONS = call(DIVIDEND, DIVISOR), call(*SIGNED), call(DIVIDEND, 3), BY_ZERO
op("floor_divide", *DIVISIONS, differs={"derivatives": "PyTorch has none, where ours is zero"})
op("fmod", *DIVISIONS, NUMBER_FIRST)
op("remainder", *DIVISIONS, call(7, DIVISOR), TWO_NUMBERS)

BASE = T(3, 4, low=0.5, high=3)
op(
    "pow float_power",
    call(BASE, T(4)),
    *(call(BASE, exponent) for exponent in (0, 1, 2, 3, 0.5, -0.5, -1, -2.0, 1.7)),
    call(2, T(4)),
    call(given([0.0, 0.0, -2.0], "float64", grad=False), given([0, 2, 3])),
)
op("pow", call(T(3), 4), refused("no negative powers", T(3, dtype="int64"), -1), TWO_NUMBERS)
op(
    "addcmul addcdiv",
    call(T(3, 4), T(3, 1), DIVISOR),
    call(T(4), T(4), DIVISOR, value=2.5),
    call(T(4), 2, T(4), DIVISOR),
    refused("tensor2 must be a tensor", T(3), T(3), 2),
)
op(
    "lerp",
    call(T(3, 4), T(4), 0.3),
    call(T(3), T(3), T(2, 3)),
    refused("one dtype", T(3), T(3, dtype="float64"), 0.5),
)
op("result_type", call(T(3), T(3, dtype="int32")), call(T(3), T(dtype="float64")), call(T(3), 1.5))
