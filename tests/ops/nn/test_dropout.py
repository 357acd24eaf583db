"""Dropout: what is dropped, how often and together with what, and the gradients."""

import numpy as np
import pytest
from scipy import stats

import rillflow as flow
from rillflow.nn import functional as F
from tests.twins import agree, both

NAMES = ["dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"]
each_function = pytest.mark.parametrize("name", NAMES)


def dropped(fw, name, x, p=0.5, **options):
    return getattr(fw.nn.functional, name)(x, p, **{"training": True} | options)


@each_function
@pytest.mark.parametrize("p", [0.1, 0.75])
def test_values_and_their_frequency(name, p):
    ours, theirs = both(lambda fw: dropped(fw, name, fw.full((2000, 5, 1), 2.0), p))
    np.testing.assert_allclose(ours.unique().numpy(), theirs.unique().numpy(), 1e-5)
    count = int((ours[:, 0] == ours.min()).sum())
    assert stats.binomtest(count, 2000, p).pvalue > 1e-4


@each_function
@pytest.mark.parametrize("ndim", range(7))
def test_which_dimensions_share_a_draw(name, ndim):
    def varying(fw):
        draws = fw.stack([dropped(fw, name, fw.ones([2] * ndim)) for _ in range(30)])
        return [bool(draws.diff(dim=dim + 1).any()) for dim in range(ndim)]

    agree(varying)


@each_function
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("p", "training"), [(0, True), (1, True), (0.5, False)])
def test_the_cases_without_chance(name, dtype, p, training):
    def run(fw):
        x = fw.tensor([[[1.0, -2.0]]], dtype=getattr(fw, dtype), requires_grad=True)
        y = dropped(fw, name, x, p, training=training)
        return y, fw.autograd.grad(y.sum(), x)

    assert agree(run)


@each_function
@pytest.mark.parametrize("inplace", [False, True])
def test_derivatives_use_the_forward_mask(name, inplace):
    def run(x):
        flow.manual_seed(1)
        return dropped(flow, name, x, inplace=inplace)

    x = flow.randn(6, 5, 4, dtype=flow.float64, requires_grad=True)
    slope = run(flow.ones_like(x)) - run(flow.zeros_like(x))
    y = run(given := x * 1)
    (first,) = flow.autograd.grad(y.square().sum(), x, create_graph=True)
    (second,) = flow.autograd.grad(first.sum(), x)
    assert flow.allclose(first, 2 * y * slope) and flow.allclose(second, 2 * slope**2)
    assert flow.equal(given, y if inplace else x)


def test_alpha_dropout_keeps_mean_and_variance():
    y = F.alpha_dropout(flow.randn(10**5), 0.3, training=True)
    assert abs(y.mean()) < 0.02 and abs(y.var() - 1) < 0.02


def test_a_dropped_nan_stays_visible():
    assert F.dropout(flow.full((50,), flow.nan)).isnan().all()


@pytest.mark.parametrize(
    "name",
    ["Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout"],
)
def test_layers_draw_afresh_and_only_in_training(name):
    layer, theirs = both(lambda fw: getattr(fw.nn, name)(0.4))
    x = flow.ones(40, 3, 2)
    assert repr(layer) == repr(theirs)
    assert not flow.equal(layer(x), layer(x))
    state = flow.get_rng_state()
    assert layer.eval()(x) is x
    assert flow.equal(flow.get_rng_state(), state)
