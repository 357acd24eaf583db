"""The vector math against double precision, across the whole range of float32."""

import numpy as np
import pytest
import scipy.special

from rillflow._backends.cpu.elementwise import evaluate
from rillflow._backends.formula_math import MATH
from rillflow._codegen import vector_math
from rillflow._codegen.language import F32

LIMITS = np.finfo(np.float32)
EDGES = [0, 0.5, 1, 1.5, 2.5, 88.72, 88.73, 103.9, 104, 127.99, 128, 149, 150.5, np.inf, np.nan]
EDGES += [LIMITS.smallest_subnormal, LIMITS.smallest_normal, LIMITS.max]
SPECIAL = np.array([*EDGES, *np.negative(EDGES)], np.float32)

ROUNDED = {
    "erf": scipy.special.erf,
    **{
        name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log1p", "log2", "tanh")
    },
}
IN_DOUBLES = ["sin", "cos", "tan", "sinh", "cosh", "log10"]
IN_DOUBLES += ["arcsin", "arccos", "arctan", "arcsinh", "arctanh"]
EXACT = {
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0),
    **{name: getattr(np, name) for name in ("abs", "ceil", "floor", "rint", "sqrt", "trunc")},
}
TESTS = ("isfinite", "isinf", "isnan", "signbit")
OF_TWO = {
    "trunc_divide": lambda a, b: np.trunc(a / b),
    **{name: getattr(np, name) for name in ("copysign", "maximum", "minimum")},
}


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(scope="module")
def numbers(full):
    """Bit patterns at an even, prime spacing, so that every exponent of both signs is there."""
    patterns = np.arange(0, 2**32, 251 if full else 4099, dtype=np.uint32)
    return np.concatenate([patterns.view(np.float32), SPECIAL])


def run(name, *operands, dtype=np.float32):
    def formula(m, *values):
        return getattr(MATH[F32], name)(*values)

    return evaluate(formula, operands, operands[0].shape, dtypes=(np.dtype(dtype),))[0]


def assert_within_four_units(ours, exact):
    rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(ours[~finite], rounded[~finite])
    unit = np.spacing(np.minimum(np.abs(rounded[finite]), np.nextafter(LIMITS.max, 0)))
    assert np.max(np.abs(ours[finite] - exact[finite]) / unit) <= 4


def assert_zeros_have_their_signs(ours, expected):
    zero = expected == 0
    np.testing.assert_array_equal(np.signbit(ours[zero]), np.signbit(expected[zero]))


@pytest.mark.parametrize("name", ROUNDED)
def test_rounded_functions(name, numbers):
    ours, exact = run(name, numbers), ROUNDED[name](numbers.astype(np.float64))
    assert_within_four_units(ours, exact)
    assert_zeros_have_their_signs(ours, exact)


@pytest.mark.parametrize("name", IN_DOUBLES)
def test_functions_that_work_in_doubles(name, numbers):
    ours, exact = run(name, numbers), getattr(np, name)(numbers.astype(np.float64))
    assert_within_four_units(ours, exact)
    assert_zeros_have_their_signs(ours, exact)


@pytest.fixture(scope="module")
def pairs(numbers):
    """All pairs of special values and small integers, and random pairs, wild and modest."""
    rng = np.random.default_rng(0)
    special = np.reshape(np.meshgrid(*[[*SPECIAL, -0.0, 2, -2, 3, -3, 0.1]] * 2), (2, -1))
    parts = special, rng.choice(numbers, (2, 200_000)), rng.normal(0, 5, (2, 200_000))
    return np.concatenate(parts, 1, dtype=np.float32)


@pytest.mark.parametrize("name", ["arctan2", "hypot", "power"])
def test_rounded_functions_of_two(name, pairs):
    ours, exact = run(name, *pairs), getattr(np, name)(*pairs.astype(np.float64))
    assert_within_four_units(ours, exact)
    assert_zeros_have_their_signs(ours, exact)


def test_floor_division(pairs):
    ours, expected = run("floor_divide", *pairs), np.floor_divide(*pairs)
    np.testing.assert_array_equal(ours, expected)
    assert_zeros_have_their_signs(ours, expected)


def test_logaddexp(pairs):
    exact = np.logaddexp(*pairs.astype(np.float64))
    np.testing.assert_allclose(run("logaddexp", *pairs), exact, rtol=3e-7, atol=2e-7)


def test_round_values_are_exact():
    small = np.arange(11, dtype=np.float32)
    np.testing.assert_array_equal(
        run("power", np.full_like(small, -3), small), (-3) ** np.arange(11)
    )
    np.testing.assert_array_equal(run("log10", (10 ** np.arange(11)).astype(np.float32)), small)
    assert run("cos", small)[0] == run("cosh", small)[0] == 1


def test_sigmoid_until_it_turns_subnormal(numbers):
    ours, exact = run("sigmoid", numbers), scipy.special.expit(numbers.astype(np.float64))
    tiny = exact < LIMITS.smallest_normal
    assert_within_four_units(ours[~tiny], exact[~tiny])
    assert np.all((ours[tiny] >= 0) & (ours[tiny] <= LIMITS.smallest_normal))


@pytest.mark.parametrize("name", EXACT)
def test_exact_functions(name, numbers):
    ours, expected = run(name, numbers), EXACT[name](numbers)
    np.testing.assert_array_equal(ours, expected)
    assert_zeros_have_their_signs(ours, expected)


@pytest.mark.parametrize("name", TESTS)
def test_predicates(name, numbers):
    np.testing.assert_array_equal(run(name, numbers, dtype=bool), getattr(np, name)(numbers))


@pytest.mark.parametrize("name", OF_TWO)
def test_functions_of_two(name):
    a, b = (x.ravel() for x in np.meshgrid(SPECIAL, SPECIAL))
    np.testing.assert_array_equal(run(name, a, b), OF_TWO[name](a, b))


def test_powers_of_two_are_exact():
    exponents = np.arange(-149, 128, dtype=np.float32)
    powers = np.ldexp(np.float32(1), exponents.astype(int))
    np.testing.assert_array_equal(run("exp2", exponents), powers)
    np.testing.assert_array_equal(run("log2", powers), exponents)


@pytest.mark.parametrize("name", ["erf", "sigmoid", "tanh"])
def test_bounded_functions_reach_one_and_never_pass_it(name, numbers):
    assert np.nanmax(np.abs(run(name, numbers))) == 1


def test_cos_turns(numbers):
    x = numbers[np.isfinite(numbers)]
    exact = np.cos(2 * np.pi * np.fmod(x.astype(np.float64), 1))
    assert np.max(np.abs(run("cos_turns", x) - exact)) <= 3e-7


def test_every_function_is_tested():
    tested = {*ROUNDED, *EXACT, *TESTS, *OF_TWO, "sigmoid", "cos_turns", "where"}
    assert tested == set(vector_math.__all__)
