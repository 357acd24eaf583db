"""Bitwise operators and shifts, in every form and for every integer dtype."""

import itertools
import operator

import numpy as np
import pytest
import torch

import rillflow as flow
from tests.table.running import assert_close

INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
WIDE_UNSIGNED = ("uint16", "uint32", "uint64")
LOGICAL = {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
SHIFTS = {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
NAMES = LOGICAL | SHIFTS
NUMBERS = (True, 0, 1, 7, 8, 33, 64, 257, -1, -255, 2**40)


def awkward(framework, dtype):
    """The dtype's limits, and counts on both sides of zero and of its width."""
    if dtype == "bool":
        return framework.tensor([False, True])
    limits = np.iinfo(dtype)
    values = [limits.min, limits.max, -limits.bits, -1, 0, 1, 5, 85]
    values += range(limits.bits - 2, limits.bits + 2)
    return framework.tensor(np.array([x for x in values if x >= limits.min], dtype))


def outcome(program, framework):
    try:
        return program(framework)
    except RuntimeError:
        return "refused"


def assert_alike(program):
    assert_close(outcome(program, flow), outcome(program, torch))


def pairs_of_dtypes():
    return itertools.product(("bool", *INTEGERS), repeat=2)


@pytest.mark.parametrize("symbol", NAMES)
def test_tensors_broadcast_and_promote(symbol):
    for first, second in pairs_of_dtypes():

        def program(framework, first=first, second=second):
            a, b = awkward(framework, first)[:, None], awkward(framework, second)
            function = getattr(framework, NAMES[symbol])
            return (
                function(a, b),
                getattr(a, NAMES[symbol])(b),
                getattr(operator, f"__{symbol}__")(a, b),
                function(a, b[-1]),
                function(a[-1, 0], b),
                function(a[:0], b),
                function(a, b, out=framework.empty(0, dtype=framework.int64)),
            )

        assert_alike(program)


@pytest.mark.parametrize("symbol", NAMES)
def test_numbers_on_either_side(symbol):
    for dtype, number in itertools.product(("bool", *INTEGERS), NUMBERS):

        def program(framework, dtype=dtype, number=number):
            x = awkward(framework, dtype)
            forms = getattr(framework, NAMES[symbol]), getattr(operator, f"__{symbol}__")
            return [(form(x, number), form(number, x)) for form in forms]

        assert_alike(program)


@pytest.mark.parametrize("symbol", NAMES)
@pytest.mark.parametrize("augmented", [False, True])
def test_in_place_forms_write_through_views(symbol, augmented):
    for (first, second), by_number in itertools.product(pairs_of_dtypes(), [False, True]):

        def program(framework, first=first, second=second, by_number=by_number):
            other = awkward(framework, second)
            base = awkward(framework, first)[:, None].repeat(1, 2 * len(other))
            target = base[:, ::2]
            write = getattr(target, f"__i{symbol}__" if augmented else f"{NAMES[symbol]}_")
            assert write(other[-1].item() if by_number else other) is target
            return base

        assert_alike(program)


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS])
def test_not(dtype):
    def program(framework):
        x = awkward(framework, dtype)
        return ~x, framework.bitwise_not(x[0]), x.bitwise_not(), x.clone().bitwise_not_()

    assert_close(program(flow), program(torch))


@pytest.mark.parametrize("dtype", INTEGERS + WIDE_UNSIGNED)
def test_shifts_against_pythons_integers(dtype):
    x, limits = awkward(flow, dtype), np.iinfo(dtype)

    def wrapped(value):
        return (value - limits.min) % 2**limits.bits + limits.min

    counts = [n if 0 <= n < limits.bits else limits.bits for n in x.tolist()]
    assert (x[:, None] << x).tolist() == [[wrapped(a << n) for n in counts] for a in x.tolist()]
    assert (x[:, None] >> x).tolist() == [[a >> n for n in counts] for a in x.tolist()]


@pytest.mark.parametrize("dtype", WIDE_UNSIGNED)
def test_wide_unsigned_dtypes(dtype):
    def program(framework):
        x = awkward(framework, dtype)
        return x[:, None] & x, x | 6, x ^ x[3]

    assert_close(program(flow), program(torch))
    assert (~awkward(flow, dtype))[0].item() == np.iinfo(dtype).max


@pytest.mark.parametrize("symbol", NAMES)
@pytest.mark.parametrize("inexact", [flow.ones(2), flow.tensor(1.0), flow.tensor([1j]), 1.0])
def test_floats_are_refused(symbol, inexact):
    x, function = flow.tensor([1, 2]), getattr(operator, f"__{symbol}__")
    for operands in (x, inexact), (inexact, x):
        with pytest.raises(RuntimeError, match=f"^{NAMES[symbol]}: .*integer, got"):
            function(*operands)
    with pytest.raises(RuntimeError, match="integer, got"):
        getattr(operator, f"__i{symbol}__")(x, inexact)
    assert x.tolist() == [1, 2]


def test_inverting_floats_is_refused():
    with pytest.raises(TypeError, match="booleans or integers"):
        _ = ~flow.ones(2)


@pytest.mark.parametrize("symbol", NAMES)
def test_bad_shapes_and_numbers_are_refused(symbol):
    x, write = flow.tensor([1, 2]), getattr(operator, f"__i{symbol}__")
    with pytest.raises(RuntimeError, match="do not broadcast"):
        write(x, flow.tensor([1, 2, 3]))
    with pytest.raises(RuntimeError, match="cannot be written in place"):
        write(x, flow.tensor([[1], [2]]))
    with pytest.raises((RuntimeError, OverflowError), match="64-bit"):
        write(x, 2**64)
    with pytest.raises(TypeError):
        write(x, "1")
    assert x.tolist() == [1, 2]
