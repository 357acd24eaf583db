"""The special functions for which PyTorch has no derivatives, or too few digits."""

import numpy as np
import pytest
import scipy.special

import rillflow as flow

POINTS = [0.3, 1.0, 2.5, 5.5, 12.0]

# SciPy's derivatives of any degree, the zeroth too.
BESSEL = {
    "bessel_j": scipy.special.jvp,
    "bessel_y": scipy.special.yvp,
    "modified_bessel_i": scipy.special.ivp,
    "modified_bessel_k": scipy.special.kvp,
}


def value_and_derivatives(function, points, count):
    x = flow.tensor(points, dtype=flow.float64, requires_grad=True)
    found = [function(x)]
    for _ in range(count):
        found += flow.autograd.grad(found[-1].sum(), x, create_graph=True)
    return [y.detach().numpy() for y in found]


@pytest.mark.parametrize("name", BESSEL)
@pytest.mark.parametrize("order", [0, 1])
def test_bessel_functions_to_the_third_derivative(name, order):
    ours = value_and_derivatives(getattr(flow.special, f"{name}{order}"), POINTS, 3)
    np.testing.assert_allclose(ours, [BESSEL[name](order, POINTS, n) for n in range(4)], 1e-11)


@pytest.mark.parametrize("order", [0, 1])
def test_scaled_bessel_functions(order):
    scaled = getattr(flow.special, f"scaled_modified_bessel_k{order}")
    ours = value_and_derivatives(lambda x: scaled(x) * (-x).exp(), POINTS, 2)
    np.testing.assert_allclose(ours, [scipy.special.kvp(order, POINTS, n) for n in range(3)], 1e-11)


def test_airy_function_solves_its_equation():
    points = np.array([-5.0, -1.0, 0.0, 3.0])
    value, slope, curvature = value_and_derivatives(flow.special.airy_ai, points, 2)
    np.testing.assert_allclose([value, slope], scipy.special.airy(points)[:2], 1e-12)
    np.testing.assert_allclose(curvature, points * value, 1e-12)


def test_spherical_bessel_function_is_smooth_at_zero():
    value, slope, curvature = value_and_derivatives(flow.special.spherical_bessel_j0, [0.0, 2.0], 2)
    np.testing.assert_allclose(value, [1, np.sin(2) / 2])
    np.testing.assert_allclose(slope, [0, -scipy.special.spherical_jn(1, 2.0)])
    assert curvature[0] == pytest.approx(-1 / 3)


@pytest.mark.parametrize("function", [flow.igamma, flow.igammac, flow.special.zeta])
def test_a_missing_derivative_is_an_error_and_not_zero(function):
    first = flow.tensor(2.0, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no derivative for input"):
        function(first, flow.tensor(1.0)).backward()


POLYNOMIALS = {
    "chebyshev_polynomial_t": scipy.special.chebyt,
    "chebyshev_polynomial_u": scipy.special.chebyu,
    "chebyshev_polynomial_v": lambda n: np.poly1d(
        scipy.special.chebyu(n) - scipy.special.chebyu(n - 1)
    ),
    "chebyshev_polynomial_w": lambda n: np.poly1d(
        scipy.special.chebyu(n) + scipy.special.chebyu(n - 1)
    ),
    "shifted_chebyshev_polynomial_t": scipy.special.sh_chebyt,
    "shifted_chebyshev_polynomial_u": scipy.special.sh_chebyu,
    "hermite_polynomial_h": scipy.special.hermite,
    "hermite_polynomial_he": scipy.special.hermitenorm,
    "laguerre_polynomial_l": scipy.special.laguerre,
    "legendre_polynomial_p": scipy.special.legendre,
}


@pytest.mark.parametrize("name", POLYNOMIALS)
@pytest.mark.parametrize("degree", [1, 5])
def test_polynomials_to_the_third_derivative(name, degree):
    function, exact = getattr(flow.special, name), POLYNOMIALS[name](degree)
    ours = value_and_derivatives(lambda x: function(x, degree), POINTS, 3)
    np.testing.assert_allclose(ours, [exact.deriv(n)(POINTS) for n in range(4)], 1e-10, 1e-10)


@pytest.mark.slow
def test_a_huge_degree_overflows_or_is_refused():
    assert flow.special.legendre_polynomial_p(flow.tensor(2.0), 10**15).isnan()
    with pytest.raises(RuntimeError, match="n must be at most 65536"):
        flow.special.legendre_polynomial_p(flow.tensor(0.5), 10**15)


def test_values_for_which_pytorch_gives_nan():
    zero, infinity = flow.tensor([0j]), flow.tensor(float("inf"))
    assert (zero**zero).tolist() == flow.float_power(zero, zero).tolist() == [1]
    assert flow.polygamma(4, infinity) == flow.special.zeta(infinity, infinity) == 0
