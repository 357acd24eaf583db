"""The quantiles behind gamma, Poisson and binomial draws."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import rillflow as flow
from rillflow._ops.random.variates import (
    binomial_quantile_p,
    log_gamma_quantile_p,
    poisson_quantile_p,
)

LEVELS = np.array([2.0**-54, 1e-9, 0.013, 0.31, 0.52, 0.93, 1 - 1e-9, 1 - 2.0**-53])


def assert_quantiles(counts, distribution):
    counts = counts.numpy()
    assert (distribution.cdf(counts) >= LEVELS - 1e-15).all()
    assert (distribution.cdf(counts - 1) <= LEVELS + 1e-15).all()


@pytest.mark.parametrize("rate", [0.0, 1e-20, 1e-3, 0.7, 5.0, 40.0, 1e3, 1e6])
def test_poisson_quantiles(rate):
    assert_quantiles(poisson_quantile_p(rate, flow.tensor(LEVELS)), stats.poisson(rate))


@pytest.mark.parametrize("n", [0.0, 1.0, 9.0, 60.0, 1e6])
@pytest.mark.parametrize("p", [0.0, 1e-7, 0.03, 0.5, 0.97, 1.0])
def test_binomial_quantiles(n, p):
    assert_quantiles(binomial_quantile_p(n, p, flow.tensor(LEVELS)), stats.binom(n, p))


@pytest.mark.parametrize("a", [0.05, 0.8, 3.0, 200.0])
def test_gamma_quantiles_and_their_derivatives(a):
    shapes = flow.full((4,), a, dtype=flow.float64, requires_grad=True)
    logs = log_gamma_quantile_p(shapes, flow.tensor(LEVELS[2:6]), order=0)
    (slopes,) = flow.autograd.grad(logs.sum(), shapes, create_graph=True)
    np.testing.assert_allclose(special.gammainc(a, logs.exp().tolist()), LEVELS[2:6], 1e-10)

    def slope(a, level):
        """By the implicit function theorem, from the distribution function's integral."""
        y = np.log(special.gammaincinv(a, level))

        def integrand(s):
            return (special.digamma(a) - y - s) * np.exp(a * s - np.exp(y) * np.expm1(s))

        return integrate.quad(integrand, -np.inf, 0, epsabs=0, epsrel=1e-12)[0]

    np.testing.assert_allclose(slopes.tolist(), [slope(a, u) for u in LEVELS[2:6]], 1e-8)
    bends = [(slope(a * 1.0001, u) - slope(a * 0.9999, u)) / (a * 2e-4) for u in LEVELS[2:6]]
    np.testing.assert_allclose(flow.autograd.grad(slopes.sum(), shapes)[0].numpy(), bends, 1e-5)


def test_tiny_concentrations_neither_underflow_nor_lose_their_gradients():
    concentration = flow.tensor([1e-4, 3e-4], requires_grad=True)
    rows = flow.distributions.Dirichlet(concentration).rsample((2000,))
    assert ((rows > 0) & (rows < 1)).all()
    assert rows[:, 0].mean().item() == pytest.approx(0.25, abs=0.04)
    assert flow.autograd.grad(rows[:, 0].sum(), concentration)[0].isfinite().all()
    assert (flow.distributions.Gamma(concentration, 1.0).sample((100,)) > 0).all()


@pytest.mark.parametrize(
    "draw", [flow.poisson, flow._standard_gamma, lambda x, g: flow.binomial(x, x / 60, g)]
)
def test_a_draw_depends_only_on_the_generator_and_the_position(draw):
    many, few = (draw(flow.full((n,), 30.0), flow.Generator().manual_seed(3)) for n in (50000, 7))
    assert flow.equal(many[:7], few) and many.std() > 1
