"""Special functions: of the gamma family, of probability, and Bessel's. Kernels come from SciPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

from rillflow._core.annotations import Tensor
from rillflow._core.checks import (
    FLOATING,
    INEXACT,
    REAL,
    REAL_NUMERIC,
    as_int,
    check_kind,
    check_not_negative,
    check_positive,
)
from rillflow._core.dispatch.operator import (
    EVERYWHERE,
    FLOW,
    INPLACE,
    METHOD,
    SPECIAL,
    install,
    operator,
)
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.promotion import inexact
from rillflow._ops.creation.factories import arange
from rillflow._ops.pointwise import elementary
from rillflow._ops.pointwise.definition import INT_TO_FLOAT, as_real, binary, pointwise, unary
from rillflow._ops.pointwise.selection import where_p

_REAL_FUNCTION: dict[str, Any] = {"promotion": INT_TO_FLOAT, "kinds": REAL}
_function = functools.partial(unary, forms=SPECIAL, promotion=INT_TO_FLOAT, kinds=REAL)
_function_of_two = functools.partial(binary, forms=SPECIAL, promotion=INT_TO_FLOAT, kinds=REAL)


def _no_derivative(name: str, operand: str) -> Callable[[Tensor], NoReturn]:
    def rule(g: Tensor) -> NoReturn:
        raise NotImplementedError(f"{name}: there is no derivative for {operand}; detach it")

    return rule


lgamma = _function(
    "lgamma",
    "The logarithm of the gamma function's magnitude.",
    lambda m, x: m.gammaln(m.where(m.isinf(x), math.inf, x)),
    lambda g, x: g * digamma(x),
    forms=EVERYWHERE,
)
digamma = _function(
    "digamma",
    "The derivative of `lgamma`.",
    lambda m, x: m.digamma(x),
    lambda g, x: g * polygamma_p(x, order=1),
    forms=EVERYWHERE,
)
polygamma_p: Primitive[Tensor] = pointwise(
    "polygamma",
    lambda m, x, *, order: m.polygamma(order, x),
    (lambda g, x, order: g * polygamma_p(x, order=order + 1),),
    **_REAL_FUNCTION,
)


@operator(METHOD | INPLACE, name="polygamma")
def _polygamma_method(input: Tensor, n: int) -> Tensor:
    """The `n`th derivative of `digamma`."""
    check_not_negative("n", order := as_int("n", n))
    check_kind("input", input.dtype, REAL)
    return polygamma_p(input, order=order) if order else digamma(input)


@operator(FLOW | SPECIAL)
def polygamma(n: int, input: Tensor) -> Tensor:
    """The `n`th derivative of `digamma`."""
    return _polygamma_method(input, n)


@operator(EVERYWHERE)
def mvlgamma(input: Tensor, p: int) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension `p`."""
    check_kind("input", input.dtype, REAL_NUMERIC)
    check_positive("p", p := as_int("p", p))
    dtype = inexact(input.dtype)
    x = input.to(dtype)._upcast()
    terms = lgamma(x.unsqueeze(-1) - arange(p, dtype=x.dtype, device=x.device) / 2)
    return (terms.sum(-1) + p * (p - 1) / 4 * math.log(math.pi)).to(dtype)


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    return ((a - 1) * x.log() - x - lgamma(a)).exp()


_incomplete_gamma = functools.partial(binary, kinds=FLOATING, numbers=False)
igamma = _incomplete_gamma(
    "igamma",
    "The chance that a gamma variable, whose shape is `input`, lies below `other`.",
    lambda m, a, x: m.gammainc(a, x),
    (_no_derivative("igamma", "input"), lambda g, a, x: g * _gamma_density(a, x)),
)
igammac = _incomplete_gamma(
    "igammac",
    "`1 - igamma(input, other)`, accurate where it is small.",
    lambda m, a, x: m.gammaincc(a, x),
    (_no_derivative("igammac", "input"), lambda g, a, x: -g * _gamma_density(a, x)),
)
zeta = _function_of_two(
    "zeta",
    "Hurwitz's zeta function: the sum of `(k + other) ** -input` over all k from 0.",
    lambda m, s, q: m.zeta(s, q),
    (_no_derivative("zeta", "input"), lambda g, s, q: -g * s * zeta(s + 1, q)),
)

xlogy = _function_of_two(
    "xlogy",
    """`input * log(other)`, taken to be 0 where `input` is 0.

    >>> flow.xlogy(flow.tensor([0.0, 2.0]), flow.tensor([0.0, 1.0]))
    tensor([0., 0.])
    """,
    lambda m, x, y: m.where((x == 0.0) & (y == y), 0.0, x * m.log(y)),
    (
        lambda g, x, y: where_p((x == 0) & (y <= 0), False, xlogy(g, y)),
        lambda g, x, y: g * x / y,
    ),
    forms=EVERYWHERE,
)
xlog1py = _function_of_two(
    "xlog1py",
    "`input * log1p(other)`, taken to be 0 where `input` is 0.",
    lambda m, x, y: m.where((x == 0.0) & (y == y), 0.0, x * m.log1p(y)),
    (
        lambda g, x, y: where_p((x == 0) & (y <= -1), False, xlog1py(g, y)),
        lambda g, x, y: g * x / (y + 1),
    ),
)
entr = _function(
    "entr",
    "`-x * log(x)`, a term of an entropy. It is 0 at zero, and minus infinity below.",
    lambda m, x: m.where(x < 0.0, -math.inf, m.where(x == 0.0, 0.0, -x * m.log(x))),
    lambda g, x: -g * (1 + x.log()),
)


def _log_sum_rules(log_base: float) -> tuple[Callable[..., Tensor], ...]:
    return (
        lambda g, a, b: g * ((a - b) * log_base).sigmoid(),
        lambda g, a, b: g * ((b - a) * log_base).sigmoid(),
    )


_log_sum = functools.partial(binary, forms=FLOW | METHOD, numbers=False)
logaddexp = _log_sum(
    "logaddexp",
    "`log(exp(input) + exp(other))`, without overflow.",
    lambda m, a, b: m.logaddexp(a, b),
    _log_sum_rules(1.0),
    kinds=INEXACT,
)
logaddexp2 = _log_sum(
    "logaddexp2",
    "`log2(2 ** input + 2 ** other)`, without overflow.",
    lambda m, a, b: m.logaddexp2(a, b),
    _log_sum_rules(math.log(2)),
    kinds=FLOATING,
)

logit_p: Primitive[Tensor] = pointwise(
    "logit",
    lambda m, x: m.log(x / (1.0 - x)),
    (lambda g, x: where_p((x >= 0) & (x <= 1), g / (x * (1 - x)), math.nan),),
    **_REAL_FUNCTION,
)


@operator(EVERYWHERE)
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is first kept that far from 0 and 1."""
    dtype = inexact(input.dtype)
    if eps is None or (eps := as_real("eps", eps)) < 0:
        return logit_p(input)
    x = input.to(dtype)._upcast()
    return logit_p(where_p(x < eps, eps, x.clamp_max(1 - eps))).to(dtype)


_ROOT_OF_TWO_PI = math.sqrt(2 * math.pi)

erfcx = _function(
    "erfcx",
    "`exp(x ** 2) * erfc(x)`, without overflow.",
    lambda m, x: m.erfcx(x),
    lambda g, x, out: 2 * g * (x * out - 1 / math.sqrt(math.pi)),
)
ndtr = _function(
    "ndtr",
    "The distribution function of the standard normal distribution.",
    lambda m, x: m.ndtr(x),
    lambda g, x: g * (-0.5 * x * x).exp() / _ROOT_OF_TWO_PI,
)
log_ndtr = _function(
    "log_ndtr",
    "The logarithm of `ndtr`, without its underflow.",
    lambda m, x: m.log_ndtr(x),
    lambda g, x, out: g * (-0.5 * x * x - out).exp() / _ROOT_OF_TWO_PI,
)
ndtri = _function(
    "ndtri",
    "The inverse of `ndtr`.",
    lambda m, x: m.ndtri(x),
    lambda g, out: g * (0.5 * out * out).exp() * _ROOT_OF_TWO_PI,
)

# For each kind of Bessel function, the weights of the orders below and above in its derivative.
_NEIGHBOURS = {"j": (0.5, -0.5), "y": (0.5, -0.5), "i": (0.5, 0.5), "k": (-0.5, -0.5)}


def _bessel(m: Any, x: Any, *, kind: str, order: int, scaled: bool) -> Any:
    """SciPy names them j0, i1e and so on, and jv or ive for any order."""
    suffix = "e" if scaled else ""
    if order in (0, 1):
        return getattr(m, f"{kind}{order}{suffix}")(x)
    return getattr(m, f"{kind}v{suffix}")(order, x)


def _bessel_grad(g: Tensor, x: Tensor, out: Tensor, kind: str, order: int, scaled: bool) -> Tensor:
    of_order = functools.partial(bessel_p, x, kind=kind, scaled=scaled)
    below, above = _NEIGHBOURS[kind]
    if order == 0:
        slope = 2 * above * of_order(order=1)
    else:
        slope = below * of_order(order=order - 1) + above * of_order(order=order + 1)
    if scaled:  # By exp(-|x|) or exp(x).
        slope = slope - x.sign() * out if kind == "i" else slope + out
    return g * slope


bessel_p: Primitive[Tensor] = pointwise("bessel", _bessel, (_bessel_grad,), **_REAL_FUNCTION)

_KIND_WORDS = {
    "j": "Bessel function of the first kind",
    "y": "Bessel function of the second kind",
    "i": "modified Bessel function of the first kind",
    "k": "modified Bessel function of the second kind",
}


def _publish_bessel(name: str, kind: str, order: int, scale: str = "") -> None:
    def function(input: Tensor) -> Tensor:
        check_kind("input", input.dtype, REAL)
        return bessel_p(input, kind=kind, order=order, scaled=bool(scale))

    function.__doc__ = f"The {_KIND_WORDS[kind]}, of order {order}{scale and f', times {scale}'}."
    published = operator(SPECIAL, name=name)(function)
    if name == "i0":
        operator(EVERYWHERE, name=name)(function)
    if name in ("i0", "i1"):
        install(SPECIAL, f"modified_bessel_{name}", published)


for _order in 0, 1:
    _publish_bessel(f"bessel_j{_order}", "j", _order)
    _publish_bessel(f"bessel_y{_order}", "y", _order)
    _publish_bessel(f"i{_order}", "i", _order)
    _publish_bessel(f"i{_order}e", "i", _order, "`exp(-|x|)`")
    _publish_bessel(f"modified_bessel_k{_order}", "k", _order)
    _publish_bessel(f"scaled_modified_bessel_k{_order}", "k", _order, "`exp(x)`")


@operator(SPECIAL)
def spherical_bessel_j0(input: Tensor) -> Tensor:
    """`sin(x) / x`, with its limits at zero and at infinity."""
    check_kind("input", input.dtype, REAL)
    dtype = inexact(input.dtype)
    x = input.to(dtype)._upcast()
    return where_p(x.isinf(), False, elementary.sinc(x / math.pi)).to(dtype)


airy_slope_p: Primitive[Tensor] = pointwise(
    "airy_slope", lambda m, x: m.airy(x)[1], (lambda g, x: g * x * airy_ai(x),), **_REAL_FUNCTION
)
airy_ai = _function(
    "airy_ai", "The Airy function Ai.", lambda m, x: m.airy(x)[0], lambda g, x: g * airy_slope_p(x)
)

# These have in-place forms elsewhere, which `special` does not offer.
for _name in "erf", "erfc", "erfinv", "exp2", "expm1", "log1p", "round", "sinc":
    install(SPECIAL, _name, getattr(elementary, _name))
_SYNONYMS: dict[str, Callable[..., Tensor]] = {
    "digamma": digamma, "psi": digamma, "gammaln": lgamma, "multigammaln": mvlgamma,
    "gammainc": igamma, "gammaincc": igammac, "logit": logit, "xlogy": xlogy,
}  # fmt: skip
for _name, _operator in _SYNONYMS.items():
    install(SPECIAL, _name, _operator)
