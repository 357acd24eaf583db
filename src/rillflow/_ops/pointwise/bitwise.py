"""Operators on the bits of integers and booleans, and on the factors of integers."""

import functools

from rillflow._core.checks import INTEGRAL
from rillflow._core.dtype import Kind
from rillflow._ops.pointwise.definition import binary, unary

_bitwise = functools.partial(binary, kinds=INTEGRAL, storage_dtypes=True)
_shift = functools.partial(binary, kinds={Kind.INTEGER}, storage_dtypes=True)
_of_integers = functools.partial(binary, kinds={Kind.INTEGER}, numbers=False)

bitwise_not = unary(
    "bitwise_not",
    """Each element with its bits flipped.

    >>> ~flow.tensor([0, 5]), ~flow.tensor([True, False])
    (tensor([-1, -6]), tensor([False,  True]))
    """,
    lambda m, x: ~x,
    kinds=INTEGRAL,
    storage_dtypes=True,
)
bitwise_and = _bitwise(
    "bitwise_and",
    """The bits that both elements have.

    >>> flow.tensor([0b1100, -1]) & 0b1010
    tensor([ 8, 10])
    """,
    lambda m, a, b: a & b,
)
bitwise_or = _bitwise("bitwise_or", "The bits that either element has.", lambda m, a, b: a | b)
bitwise_xor = _bitwise(
    "bitwise_xor", "The bits that exactly one element has.", lambda m, a, b: a ^ b
)
bitwise_left_shift = _shift(
    "bitwise_left_shift",
    """`input << other`. A negative count, or one of the dtype's width or more, gives 0.

    >>> flow.tensor([1, 1, 1]) << flow.tensor([3, 64, -1])
    tensor([8, 0, 0])
    """,
    lambda m, a, b: m.left_shift(a, b),
)
bitwise_right_shift = _shift(
    "bitwise_right_shift",
    """`input >> other`, keeping the sign. A negative or oversized count leaves only the sign.

    >>> flow.tensor([-8, -8, 8]) >> flow.tensor([1, 64, 64])
    tensor([-4, -1,  0])
    """,
    lambda m, a, b: m.right_shift(a, b),
)

gcd = _of_integers(
    "gcd", "The greatest common divisor, which is never negative.", lambda m, a, b: m.gcd(a, b)
)
lcm = _of_integers("lcm", "The least common multiple.", lambda m, a, b: m.lcm(a, b))
