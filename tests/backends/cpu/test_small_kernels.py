"""The kernels that small float32 calls use from their first call on, between guard pages."""

import itertools

import numpy as np

import rillflow as flow
from rillflow.nn import functional as F
from tests.backends.guarded import awkward, check_kernels, normal, seeds


def check(function, *arrays, **options):
    check_kernels(function, *arrays, tune_small=False, **options)


@seeds(4)
def test_reductions_over_any_dimensions(rng):
    subsets = [dims for n in range(1, 6) for dims in itertools.combinations(range(5), n)]
    chosen = [(1, 3), (0, 2, 4), *(subsets[i] for i in rng.choice(len(subsets), 4))]

    def reductions(x):
        views = x, x[..., ::2], x[:, :1].expand(x.shape)
        functions = flow.sum, flow.mean, flow.amax, flow.amin, flow.linalg.vector_norm
        return [
            f(view, dim=dims)
            for f, view, dims in zip(itertools.cycle(functions), itertools.cycle(views), chosen * 3)
        ]

    x = normal(rng, *awkward(rng, 4, most=3), awkward(rng))
    check(reductions, x, order=tuple(rng.permutation(5).tolist()))


@seeds(2)
def test_products_of_elements_and_extremes_of_float64(rng):
    def reductions(x):
        return [(x.prod(dim), x.double().amax(dim), x.double().amin(dim)) for dim in (0, 1)]

    check(reductions, 1 + normal(rng, *awkward(rng, 2)) / 9, grads=False)


def test_a_small_sum_is_rounded_once(rng):
    x = normal(rng, 80, 100) + np.float32(1000)
    for dim in 0, 1, None:
        expected = x.sum(dim, np.float64).astype(np.float32)
        np.testing.assert_array_equal(flow.tensor(x).sum(dim).numpy(), expected)


@seeds(6)
def test_products_in_any_layout(rng):
    def products(x, weight, bias):
        pair = weight.expand(2, -1, -1)
        return (
            F.linear(x, weight, bias), F.linear(x[0, :3], weight, bias[:1].expand_as(bias)),
            F.linear(x.transpose(0, 1), weight[:1], bias[:1]), x[..., ::2] @ weight.T[::2],
            x.bmm(pair.mT), x.bmm(pair[:, :1].mT),
            x[None].expand(2, -1, -1, -1)[:, :, :2] @ pair.mT,
        )  # fmt: skip

    rows, depth, columns = awkward(rng, most=9), *awkward(rng, 2, most=33)
    arrays = normal(rng, 2, rows, depth), normal(rng, columns, depth), normal(rng, columns)
    check(products, *arrays, order=[None, (1, 0), (2, 0, 1)][rng.integers(3)])


@seeds(2)
def test_group_norm(rng):
    arrays = normal(rng, 2, 6, *awkward(rng, 2, most=17)), normal(rng, 6), normal(rng, 6)
    check(lambda x, w, b: (F.group_norm(x, 2, w, b), F.group_norm(x, 1)), *arrays)
