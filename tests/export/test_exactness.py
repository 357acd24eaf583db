"""Results that `floor`, `==` or a cast would show up if they were one bit out."""

import math

import numpy as np
import pytest
import torch

import rillflow as flow
from tests.export.tools import assert_identical, by_iree, by_reference

pytestmark = pytest.mark.parametrize("run", [by_iree, by_reference])
LARGEST, LEAST = float(np.finfo("f").max), float(np.finfo("f").tiny)
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1, -1, 7, 0.1, LARGEST, -3e38, LEAST, 1e-30]


def floats(*parts):
    return np.concatenate([np.ravel(x) for x in parts]).astype(np.float32)


def of_any_size(rng, count, reach=120):
    return rng.choice([-1, 1], count) * 2 ** rng.uniform(-reach, reach, count)


def pairs(rng):
    """Special values, exact multiples, and numbers of like and of unlike sizes."""
    first, second = np.meshgrid(SPECIAL, SPECIAL)
    factor, divisor = np.meshgrid(np.arange(-40, 40), np.arange(1, 100))
    others = [[of_any_size(rng, 4000, reach) for reach in (3, 20, 120)] for _ in "ab"]
    return floats(first, factor * divisor, *others[0]), floats(second, divisor, *others[1])


def assert_as_in_pytorch(run, function, *arrays):
    ours = run(function, *map(flow.tensor, arrays))
    assert_identical(ours, function(*map(torch.tensor, arrays)))


def test_quotients_and_roots_are_correctly_rounded(run, rng):
    a, b = pairs(rng)
    a, b = floats(a, np.arange(4096) ** 2), floats(b, np.arange(4096))
    divisors = floats(rng.uniform(-9, 9, len(a)))

    def function(a, b):
        return (
            a / b,
            a / 7,
            a / 3e38,
            a / flow.tensor(divisors),
            a.reciprocal(),
            a.sqrt(),
            a.rsqrt(),
        )

    with np.errstate(all="ignore"):
        expected = a / b, a / 7, a / 3e38, a / divisors, 1 / a, np.sqrt(a), 1 / np.sqrt(a)
    assert_identical(run(function, flow.tensor(a), flow.tensor(b)), expected)


def test_remainders_are_exact_for_any_finite_quotient(run, rng):
    a, b = pairs(rng)
    with np.errstate(all="ignore"):
        is_kept = np.isfinite(a / b) | np.isinf(a) | (b == 0) | np.isnan(a + b)
        is_kept &= ~((abs(np.fmod(a, b)) < LEAST) & (np.fmod(a, b) != 0))
        a, b = a[is_kept], b[is_kept]
        left = np.fmod(a, b)
        expected = left, np.where(left == 0, left, a % b), a // b, np.trunc(a / b)

    def function(a, b):
        return a.fmod(b), a % b, a // b, a.div(b, rounding_mode="trunc")

    ours = run(function, flow.tensor(a), flow.tensor(b))
    assert_identical(ours[:2], expected[:2])
    theirs = function(torch.tensor(a), torch.tensor(b))
    is_plain = (abs(expected[2]) < 2**22) | ~np.isfinite(expected[2])
    assert_identical([ours[2][is_plain], ours[3]], [theirs[2][is_plain], theirs[3]])
    np.testing.assert_allclose(ours[2], theirs[2], rtol=2e-7)


def test_powers_and_logarithms_that_are_floats(run):
    whole = [(n, k) for n in range(-60, 60) for k in range(25) if abs(n) ** k <= 2**24]
    roots = [(n**k, j / k) for n in range(1, 60) for k in (2, 4) for j in (1, 3)]
    twos = [(2, k) for k in range(-126, 128)] + [(0.25, k / 2) for k in range(-100, 100)]
    a, b = map(floats, zip(*whole, *roots, *twos, (27, 1 / 3), (10, -2), (10, 10), strict=True))
    k, n = floats(range(-126, 128)), floats(range(11))
    legs = floats([3, 5, 8, 20, 119, 3 * 2.0**120]), floats([4, 12, 15, 21, 120, 2.0**122])

    def function(a, b, k, two, ten, x, y):
        return a**b, x**5, 2**k, k.exp2(), two.log2(), ten.log10(), x.hypot(y), k.logaddexp2(k)

    ours = run(function, *map(flow.tensor, (a, b, k, 2**k, 10**n, *legs)))
    x, y = (leg.astype(float) for leg in legs)
    with np.errstate(over="ignore"):
        expected = a.astype(float) ** b, x**5, 2**k, 2**k, k, n, np.hypot(x, y), k + 1
        expected = list(map(floats, expected))
    ours[1][4] = float(expected[1][4])  # The fifth power of 119 is no float.
    assert_identical(ours, expected)


def test_other_values_of_those_functions_keep_their_precision(run, rng):
    first, second = np.meshgrid(SPECIAL, SPECIAL)
    a = floats(first, abs(of_any_size(rng, 2000)), rng.uniform(0, 3, 2000))
    b = floats(second, rng.uniform(-1, 1, 2000), rng.uniform(-60, 60, 2000))
    x = floats([0.0, -0.0, math.inf, -math.inf, math.nan], np.linspace(-9, 9, 500))

    def function(a, b, x, angle):
        near = a**b, a.log2(), a.log10(), b.exp2(), a.hypot(b), x.erfc()
        return (
            near,
            flow.special.ndtr(x) if isinstance(x, flow.Tensor) else None,
            angle.sin(),
            angle.cos(),
        )

    inputs = a, b, x, floats(rng.uniform(-1e6, 1e6, 500))
    near, normal, *waves = run(function, *map(flow.tensor, inputs))
    wide = [torch.tensor(y).double() for y in inputs]
    expected, _, *true_waves = function(*wide)
    for ours, theirs in zip(near, expected, strict=True):
        np.testing.assert_allclose(ours, theirs.float(), rtol=6e-7, atol=LEAST)
    np.testing.assert_allclose(normal, (-wide[2] / math.sqrt(2)).erfc() / 2, rtol=1e-5)
    np.testing.assert_allclose(waves, true_waves, rtol=0, atol=2e-6)


def test_averages_of_equal_numbers(run):
    def function(x):
        F = (flow if isinstance(x, flow.Tensor) else torch).nn.functional
        pooled = F.avg_pool2d(x, 7), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
        return x.mean((2, 3)), x.std(3), pooled, F.adaptive_avg_pool2d(x, (2, 3))

    assert_as_in_pytorch(run, function, floats(range(100)).repeat(14 * 21).reshape(1, -1, 14, 21))


def test_each_operator_rounds_by_itself(run, rng):
    def function(a, b, c, d, e, f, g):
        chosen, halves = (f * a).where(f > 0, f * f), [g.half()] + [g.bfloat16()] * (run is by_iree)
        narrow = (e / 3).half().float() - a, [(x * x + x).float() for x in halves]
        return a * a - b * b, -(c * 0.1) + b, d.square() * 2 + a, chosen - g * g, narrow

    assert_as_in_pytorch(run, function, *[floats(rng.normal(size=64))] * 7)


def test_the_ends_of_the_range(run):
    x = floats([0.0, -0.0, 89.2, -89.2, 3e38, LARGEST, -math.inf, math.nan])
    assert_as_in_pytorch(run, lambda x: [(x.bfloat16() if run is by_iree else x.half()).float()], x)
    for ours, theirs in zip(
        run(lambda x: (x.cosh(), x.sinh()), flow.tensor(x)), (torch.cosh, torch.sinh), strict=True
    ):
        np.testing.assert_allclose(ours, theirs(torch.tensor(x).double()).float(), rtol=1e-6)


def test_windows_of_minus_infinity(run):
    def function(x, index):
        F = (flow if isinstance(x, flow.Tensor) else torch).nn.functional
        return F.max_pool1d(x, 2), x.scatter_reduce(1, index, x, "amax")

    x = floats([-math.inf, -math.inf, -LARGEST, -math.inf, 1, math.nan])[None]
    assert_as_in_pytorch(run, function, x, np.array([[1, 0, 2, 2, 4, 5]]))


def test_integer_powers_use_the_whole_exponent(run):
    a, b = np.int32([2, 1, -1, -1, 0, 0, 2, 3, -2]), np.int32([64, 64, 65, -3, 64, 0, -1, 19, 31])
    if run is by_iree:  # The reference model forbids overflow, and has no int64.
        a, b = np.append(a, 3), np.append(b, 2**40 + 70)
    else:
        a, b = a[1:], b[1:]
    assert_as_in_pytorch(run, lambda a, b: a**b, a, b)
