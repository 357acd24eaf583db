from math import inf

from tests.table import T, call, given, op, refused

ANY, POSITIVE, UNIT = T(3, 4, low=-6, high=6), T(3, 4, low=0.2, high=6), T(3, 4, low=0.1, high=0.9)
CONSTANT = T(4, low=1.5, high=4, grad=False)
POLES = given([0.0, -0.0, -1.0, -2.0], grad=False)
NO_DERIVATIVES = {
    "derivatives": "PyTorch has none; tests/ops/pointwise/test_special.py checks ours"
}
SINGLE_PRECISION = {"float64": "PyTorch's has only about seven correct digits for large arguments"}
AT_INFINITY = {"non-finite": "PyTorch's zeta is NaN at infinity, where the limit is 0"}

op("lgamma digamma", call(POSITIVE), call(given([-0.5, -2.25])), call(POLES))
op(
    "polygamma",
    call(1, POSITIVE),
    call(1, given([-0.25, -2.25], grad=False)),
    call(0, POSITIVE),
    call(3, POSITIVE),
    refused("n must not be negative", -1, T(3)),
    differs=AT_INFINITY,
)
op("Tensor.polygamma", call(POSITIVE, 2), differs=AT_INFINITY)
op("mvlgamma", call(T(3, 4, low=2, high=6), 3), refused("p must be positive", T(3), 0))
op("igamma igammac special.zeta", call(CONSTANT, POSITIVE))
op(
    "special.zeta",
    call(2, POSITIVE),
    call(CONSTANT, 1),
    refused("an operand must be a tensor", 2, 3),
    differs=AT_INFINITY,
)
op(
    "xlogy special.xlog1py",
    call(T(4), POSITIVE),
    call(2, POSITIVE),
    call(T(3), 2.5),
    call(given([0.0, 0.0, 1.0], grad=False), given([0.0, -1.0, 0.0], grad=False)),
    refused("an operand must be a tensor", 2, 3),
)
op("special.entr", call(POSITIVE), call(POLES))
op(
    "logaddexp logaddexp2",
    call(T(3, 4), T(4)),
    call(T(4, low=500, high=505), T(4, low=500, high=505)),
    call(
        given([-inf, -inf, inf], "float32", grad=False),
        given([-inf, 0, inf], "float32", grad=False),
    ),
)
op("logit", call(UNIT), call(T(8, low=-0.5, high=1.5), 0.2))
op("special.ndtri", call(UNIT))
op("special.erfcx special.ndtr special.log_ndtr", call(T(3, 4)), call(given([-3.0, 30.0])))
op("i0 special.i0e special.i1 special.i1e", call(ANY))
op(
    "special.bessel_j0 special.bessel_j1 special.airy_ai",
    call(ANY),
    differs=NO_DERIVATIVES | SINGLE_PRECISION,
)
op("special.bessel_y0 special.bessel_y1", call(POSITIVE), differs=NO_DERIVATIVES | SINGLE_PRECISION)
op("special.spherical_bessel_j0", call(ANY), differs=NO_DERIVATIVES)
op(
    "special.modified_bessel_k0 special.modified_bessel_k1"
    " special.scaled_modified_bessel_k0 special.scaled_modified_bessel_k1",
    call(POSITIVE),
    differs=NO_DERIVATIVES,
)
CHEBYSHEV = " ".join(
    f"special.{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"
)
POLYNOMIALS = (
    f"{CHEBYSHEV} special.hermite_polynomial_h special.hermite_polynomial_he"
    " special.laguerre_polynomial_l special.legendre_polynomial_p"
)
op(
    POLYNOMIALS,
    call(T(3, 4), T(4, low=0, high=6, grad=False)),
    call(0.5, given([-1.0, -0.5, 0.0, 1.0, 2.7], grad=False)),
    call(given([-1.0, 0.0, 1.0]), given([[3], [4]])),
    refused("an operand must be a tensor", 2, 3),
    differs=NO_DERIVATIVES,
)
UNSET_AT_NAN = {"non-finite": "At NaN, PyTorch repeats the result of the element before"}
op(POLYNOMIALS, call(UNIT, 9), differs=NO_DERIVATIVES | UNSET_AT_NAN)
