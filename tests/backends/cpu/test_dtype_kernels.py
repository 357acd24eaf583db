"""The kernels that take every real dtype, against the array kernels, between guard pages."""

import inspect

import numpy as np
import pytest

import rillflow as flow
from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow._ops.pointwise.definition import MASK
from rillflow.nn import functional as F
from tests.backends.guarded import awkward, check_kernels, normal, seeds
from tests.settings import configured

HALVES = [flow.float16, flow.bfloat16]
FLOATS = [*HALVES, flow.float32, flow.float64]
DTYPES = [*FLOATS, flow.bool, flow.uint8, flow.int8, flow.int16, flow.int32, flow.int64]
EDGES = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 3.0, -3.0, 65520.0, 3.4e38], "f4")


def some(dtypes):
    return pytest.mark.parametrize("dtype", dtypes, ids=str)


def values(rng, dtype, *shape):
    """Small whole numbers, with ties, whose sums every dtype holds alike."""
    return rng.integers(-9 * dtype.is_signed, 10, shape).astype(dtype._numpy)


def shape_and_order(rng, stretch):
    shape = list(awkward(rng, 3, most=9))
    shape[rng.integers(3)] *= stretch
    return shape, tuple(rng.permutation(3).tolist())


def check_exactly(function, *arrays, order=None):
    check_kernels(function, *arrays, order=order, grads=False, tolerance=0)


def on_both_kernels(function, *arrays):
    results = []
    for jit in False, True:
        with configured(jit=jit, tune_small=True):
            results.append(function(*map(flow.tensor, arrays)))
    return results


@seeds(1)
@some(DTYPES)
def test_casts(rng, dtype):
    x = (normal(rng, awkward(rng), 19) * 300).astype(np.int64 if dtype not in FLOATS else "f4")
    check_exactly(lambda x: [x.to(other) for other in DTYPES], x.astype(dtype._numpy))


@some(HALVES)
def test_rounding_to_half_precision_and_back(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype._numpy).astype(np.float32)
    with np.errstate(all="ignore"):
        ties = (every[1:].astype(np.float64) / 2 + every[:-1] / 2.0).astype(np.float32)
        x = np.concatenate([every, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), EDGES])
    expected, ours = on_both_kernels(lambda x: x.to(dtype).float().numpy(), x)
    np.testing.assert_array_equal(ours, expected)


@seeds(1)
@some([*HALVES, flow.float64, flow.int32, flow.int64])
def test_pointwise(rng, dtype):
    shape, order = shape_and_order(rng, 7)

    def formulas(a, b, mask):
        choices = flow.where(mask, a, b), a.clamp(-2, 3), a.relu(), a.sign(), a.abs()
        return *choices, a * b + 3, a.clone().sub_(b, alpha=2), a > b, a == 3

    arrays = values(rng, dtype, *shape), values(rng, dtype, shape[-1]), rng.random(shape) < 0.5
    check_exactly(formulas, *arrays, order=order)


def test_numbers_keep_the_precision_of_their_tensor():
    with configured(jit=True, tune_small=True):
        assert (flow.ones(3, dtype=flow.float64) * 0.1).tolist() == [0.1] * 3
        assert (flow.ones(3, dtype=flow.int64) + 2**62).tolist() == [2**62 + 1] * 3
        assert (flow.full((3,), 0.1, dtype=flow.float16) == 0.1).all()
        assert flow.full((3,), 2**53 + 1).tolist() == [2**53 + 1] * 3


@seeds(1)
@pytest.mark.parametrize("function", [flow.fmod, flow.remainder])
def test_remainders_are_exact(rng, function):
    a, b = (normal(rng, 4099) * 10 ** rng.uniform(-n, n, 4099).astype("f4") for n in (3, 2))
    a, b = (np.append(x, grid) for x, grid in zip((a, b), np.meshgrid(EDGES, EDGES), strict=True))
    expected, ours = on_both_kernels(lambda a, b: function(a, b).numpy(), a, b)
    np.testing.assert_array_equal(ours, expected)
    np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(expected[ours == 0]))


@seeds(1)
def test_a_large_operand_that_lies_across_the_other(rng):
    check_kernels(lambda a, b: a * b.T, normal(rng, 263, 257), normal(rng, 257, 263))


@seeds(2)
@some([flow.bfloat16, flow.uint8, flow.float32, flow.int64])
def test_movement(rng, dtype):
    shape, order = shape_and_order(rng, 9)

    def moves(x):
        flips = x.flip(0), x.flip(1, 2), x.flip(0, 1, 2)
        joins = flow.cat([x, x[:, :1]], 1), flow.stack([x, x.flip(2)], 3), x.new_full(shape, 7)
        return *flips, *joins, x.repeat(1, 17, 3).mT.contiguous(), x.repeat_interleave(2, 2)

    check_exactly(moves, values(rng, dtype, *shape), order=order)


@seeds(2)
@some([flow.int64, *FLOATS, flow.bool, flow.uint8])
def test_reductions_and_scans(rng, dtype):
    (shape, order), dim = shape_and_order(rng, 131), int(rng.integers(3))

    def along(x):
        units = x.to(flow.int8).sign().to(dtype)
        products = units.prod(dim), units.cumprod(dim)
        return *products, x.sum(dim), x.sum(), x.amin(dim), x.max(), x.cumsum(dim), *x.max(dim)

    check_exactly(along, values(rng, dtype, *shape), order=order)


@seeds(2)
def test_long_sums_of_narrow_rows(rng):
    x = normal(rng, 2, 4096 + 8 * awkward(rng), 1 + awkward(rng, most=9))
    check_kernels(lambda x: (x.sum(1), x.amax((0, 1))), x)


@seeds(2)
def test_the_first_nan_or_the_first_of_a_tie_leads(rng):
    x = rng.choice(EDGES, (5, 3 * awkward(rng), 2))
    check_exactly(lambda x: (x.argmax(0), x.argmin(0), x.argmax(1)), x)


@seeds(1)
@some(HALVES)
def test_half_precision_on_the_float32_kernels(rng, dtype):
    def layers(x, weight):
        x, weight = x.to(dtype), weight.to(dtype)
        results = x.softmax(1), x @ weight, F.layer_norm(x, (19,)), F.max_pool1d(x, 2)
        return [y.float() for y in results]

    check_kernels(layers, normal(rng, 7, 19), normal(rng, 19, 5), tolerance=2e-2)


@seeds(4)
def test_wide_random_numbers(rng):
    count = awkward(rng) * int(rng.choice([1, 1021]))
    check_exactly(lambda: (flow.rand(count, dtype=flow.float64), flow.randint(2**40, (count,))))


@seeds(6)
def test_matrix_times_vector(rng):
    rows, depth = awkward(rng), 15 + awkward(rng) * int(rng.choice([1, 131]))

    def products(matrix, across, vector):
        biased = F.linear(vector[None, None], across.T, matrix[:, 0])
        return matrix @ vector, vector @ across, across.T @ vector, vector @ vector, biased

    arrays = normal(rng, rows, depth), normal(rng, depth, rows), normal(rng, depth)
    check_kernels(products, *(x / 4 for x in arrays))


@seeds(1)
def test_vector_times_wide_matrix(rng):
    check_kernels(flow.matmul, normal(rng, 67), normal(rng, 67, 4099), grads=False)


@seeds(4)
@some([flow.float32, flow.float64])
def test_softmax_along_any_dimension(rng, dtype):
    (shape, order), dim = shape_and_order(rng, 67), int(rng.integers(3))
    x = 5 * normal(rng, *shape)
    x[rng.random(shape) < 0.01] = -np.inf

    def both(x):
        return x.to(dtype).softmax(dim).float(), x.to(dtype).log_softmax(dim - 1).float()

    check_kernels(both, x, order=order)


@seeds(2)
def test_norms_and_variances(rng):
    shape, order = shape_and_order(rng, 131)
    x = normal(rng, *(n + 1 for n in shape))
    check_kernels(lambda x: (x.norm(), x.norm(dim=(0, 2)), x.var(1)), x, order=order)


@seeds(1)
@pytest.mark.parametrize("function", [flow.exp, flow.log, flow.sigmoid])
def test_functions_of_doubles_are_within_four_units(rng, function):
    anything = rng.integers(2**64, size=50_000, dtype=np.uint64).view(np.float64)
    ranges = rng.uniform(-750, 750, 50_000), rng.uniform(0.5, 2, 50_000)
    x = np.concatenate([anything, *ranges, EDGES, [1.0, 5e-324, 709.78, 709.79, -745.1, -745.2]])
    expected, ours = on_both_kernels(lambda x: function(x).numpy(), x)
    np.testing.assert_allclose(ours, expected, rtol=4 * 2.0**-53, atol=1e-323)


@seeds(2)
def test_gamma_and_poisson_draws_are_the_quantiles_that_scipy_finds(rng):
    parameters = np.append(10 ** rng.uniform(-4, 4, 3001), [0.0, 1e-300, 1e12])

    def draws(x):
        return flow.poisson(x), flow._standard_gamma(x[:-3]).log()

    check_kernels(draws, parameters, grads=False, tolerance=1e-9)


def plain_formulas():
    """The pointwise primitives that take no attributes."""
    formulas = [one for one in PRIMITIVES.values() if one.formula is not None]
    return [one for one in formulas if not inspect.getfullargspec(one.formula).kwonlyargs]


@some([*HALVES, flow.float64, flow.int32, flow.int64])
def test_every_formula_means_the_same_in_every_dtype(dtype, full):
    rng, compared = np.random.default_rng(0), 0
    for primitive in plain_formulas()[:: 1 if full else 5]:
        arrays = [
            rng.random(37) < 0.5 if name == MASK else values(rng, dtype, 37)
            for name in primitive.operand_names
        ]
        try:
            with configured(jit=False):
                primitive(*map(flow.tensor, arrays))
        except (RuntimeError, TypeError, ValueError, IndexError):  # Not for these values.
            continue
        expected, ours = on_both_kernels(primitive, *arrays)
        tolerance = 1e-2 if dtype in HALVES else 1e-12 if dtype is flow.float64 else 1e-5
        flow.testing.assert_close(
            ours, expected, rtol=tolerance, atol=tolerance, equal_nan=True, msg=primitive.name
        )
        compared += 1
    assert compared > 10


@seeds(8)
def test_bfloat16_products(rng):
    batch = awkward(rng, 2, most=3)[: rng.integers(3)]
    m, k, n = (size * int(rng.choice([1, 2, 8])) for size in awkward(rng, 3))
    a, b, c = (values(rng, flow.bfloat16, *batch, *x) for x in ((m, 2 * k), (2 * k, n), (n, 2 * k)))
    check_exactly(
        lambda a, b, c: (a @ b, a @ c.mT, b.mT @ a.mT, a[..., 1:] @ b[..., 1:, :]), a, b, c
    )
    weight, bias = (values(rng, flow.bfloat16, *shape) for shape in ((n, 2 * k), (n,)))
    check_exactly(F.linear, a, weight, bias)


@seeds(3)
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_borders_in_one_pass_equal_joined_ones(rng, mode):
    x = normal(rng, 2, 3, *awkward(rng, 2))
    widths = [int(rng.integers(size)) for size in x.shape[:1:-1] for _ in range(2)]
    joined = F.pad(flow.tensor(x, requires_grad=True), widths, mode)
    for result in on_both_kernels(lambda x: F.pad(x, widths, mode), x):
        assert flow.equal(result, joined)
    check_exactly(lambda x: F.pad(x, widths, mode), x, order=tuple(rng.permutation(4).tolist()))


@seeds(1)
def test_a_graph_replays_the_kernels_that_only_large_tensors_get(rng):
    def program(x):
        joined = (
            flow.cat([x.flip(1), flow.full_like(x, 3)]),
            F.pad(x[None], (1, 2, 2, 1), "reflect"),
        )
        products = x @ x[0], x.bfloat16() @ x.bfloat16()
        return *joined, *products, (x.long() + 2).cumsum(0), x.double() * 0.1 + x.T

    x, compiled = flow.tensor(values(rng, flow.float32, 384, 384)), flow.nn.Graph.trace(program)
    with configured(jit=False):
        expected = program(x)
    for _ in range(2):
        flow.testing.assert_close(compiled(x), expected)
