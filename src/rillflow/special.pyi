# Written by `make stubs`.
# mypy: disable-error-code="override, misc"
import builtins

from rillflow._core.annotations import DType, Ints, Operand, Tensor

def airy_ai(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The Airy function Ai."""

def bessel_j0(input: Tensor) -> Tensor:
    """The Bessel function of the first kind, of order 0."""

def bessel_j1(input: Tensor) -> Tensor:
    """The Bessel function of the first kind, of order 1."""

def bessel_y0(input: Tensor) -> Tensor:
    """The Bessel function of the second kind, of order 0."""

def bessel_y1(input: Tensor) -> Tensor:
    """The Bessel function of the second kind, of order 1."""

def chebyshev_polynomial_t(x: Operand, n: Operand) -> Tensor:
    """Chebyshev's polynomial of the first kind, of degree `n`, at `x`.

    `n` is rounded towards zero. Where it is then negative, or no int64, the result is 0."""

def chebyshev_polynomial_u(x: Operand, n: Operand) -> Tensor:
    """Chebyshev's polynomial of the second kind, of degree `n`, at `x`.

    `n` is rounded towards zero. Where it is then negative, or no int64, the result is 0."""

def chebyshev_polynomial_v(x: Operand, n: Operand) -> Tensor:
    """Chebyshev's polynomial of the third kind, of degree `n`, at `x`.

    `n` is rounded towards zero. Where it is then negative, or no int64, the result is 0."""

def chebyshev_polynomial_w(x: Operand, n: Operand) -> Tensor:
    """Chebyshev's polynomial of the fourth kind, of degree `n`, at `x`.

    `n` is rounded towards zero. Where it is then negative, or no int64, the result is 0."""

def digamma(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The derivative of `lgamma`."""

def entr(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`-x * log(x)`, a term of an entropy. It is 0 at zero, and minus infinity below."""

def erf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The error function."""

def erfc(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 - erf(x)`, accurate for large x."""

def erfcx(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`exp(x ** 2) * erfc(x)`, without overflow."""

def erfinv(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse of the error function."""

def exp2(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """2 to the power of each element."""

def expit(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / (1 + exp(-x))`."""

def expm1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`exp(x) - 1`, accurate near zero."""

def gammainc(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The chance that a gamma variable, whose shape is `input`, lies below `other`."""

def gammaincc(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 - igamma(input, other)`, accurate where it is small."""

def gammaln(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of the gamma function's magnitude."""

def hermite_polynomial_h(x: Operand, n: Operand) -> Tensor:
    """The physicists' Hermite polynomial, of degree `n`, at `x`.

    `n` is rounded towards zero. Where it is then negative, or no int64, the result is 0."""

def hermite_polynomial_he(x: Operand, n: Operand) -> Tensor:
    """The probabilists' Hermite polynomial, of degree `n`, at `x`.

    `n` is rounded towards zero. Where it is then negative, or no int64, the result is 0."""

def i0(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 0."""

def i0e(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 0, times `exp(-|x|)`."""

def i1(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 1."""

def i1e(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 1, times `exp(-|x|)`."""

def laguerre_polynomial_l(x: Operand, n: Operand) -> Tensor:
    """Laguerre's polynomial, of degree `n`, at `x`.

    `n` is rounded towards zero. Where it is then negative, or no int64, the result is 0."""

def legendre_polynomial_p(x: Operand, n: Operand) -> Tensor:
    """Legendre's polynomial, of degree `n`, at `x`.

    `n` is rounded towards zero. Where it is then negative, or no int64, the result is 0."""

def log1p(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`log(1 + x)`, accurate near zero."""

def log_ndtr(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of `ndtr`, without its underflow."""

def log_softmax(
    input: Tensor, dim: builtins.int | None = None, dtype: DType | None = None
) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""

def logit(input: Tensor, eps: builtins.float | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is first kept that far from 0 and 1."""

def logsumexp(input: Tensor, dim: Ints, keepdim: builtins.bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow.

    >>> flow.tensor([1000.0, 1000.0]).logsumexp(0)
    tensor(1000.6932)"""

def modified_bessel_i0(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 0."""

def modified_bessel_i1(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 1."""

def modified_bessel_k0(input: Tensor) -> Tensor:
    """The modified Bessel function of the second kind, of order 0."""

def modified_bessel_k1(input: Tensor) -> Tensor:
    """The modified Bessel function of the second kind, of order 1."""

def multigammaln(input: Tensor, p: builtins.int) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension `p`."""

def ndtr(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The distribution function of the standard normal distribution."""

def ndtri(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse of `ndtr`."""

def polygamma(n: builtins.int, input: Tensor) -> Tensor:
    """The `n`th derivative of `digamma`."""

def psi(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The derivative of `lgamma`."""

def round(input: Tensor, *, decimals: builtins.int = 0) -> Tensor:
    """Each element rounded to `decimals` places. Halves go to the even neighbour.

    >>> flow.tensor([0.5, 1.5, 2.5]).round()
    tensor([0., 2., 2.])"""

def scaled_modified_bessel_k0(input: Tensor) -> Tensor:
    """The modified Bessel function of the second kind, of order 0, times `exp(x)`."""

def scaled_modified_bessel_k1(input: Tensor) -> Tensor:
    """The modified Bessel function of the second kind, of order 1, times `exp(x)`."""

def shifted_chebyshev_polynomial_t(x: Operand, n: Operand) -> Tensor:
    """Chebyshev's polynomial of the first kind, moved to [0, 1], of degree `n`, at `x`.

    `n` is rounded towards zero. Where it is then negative, or no int64, the result is 0."""

def shifted_chebyshev_polynomial_u(x: Operand, n: Operand) -> Tensor:
    """Chebyshev's polynomial of the second kind, moved to [0, 1], of degree `n`, at `x`.

    `n` is rounded towards zero. Where it is then negative, or no int64, the result is 0."""

def shifted_chebyshev_polynomial_v(x: Operand, n: Operand) -> Tensor:
    """Chebyshev's polynomial of the third kind, moved to [0, 1], of degree `n`, at `x`.

    `n` is rounded towards zero. Where it is then negative, or no int64, the result is 0."""

def shifted_chebyshev_polynomial_w(x: Operand, n: Operand) -> Tensor:
    """Chebyshev's polynomial of the fourth kind, moved to [0, 1], of degree `n`, at `x`.

    `n` is rounded towards zero. Where it is then negative, or no int64, the result is 0."""

def sinc(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`sin(pi * x) / (pi * x)`, and 1 at zero."""

def softmax(input: Tensor, dim: builtins.int | None = None, dtype: DType | None = None) -> Tensor:
    """Exponentials, scaled to sum to one along a dimension.

    >>> flow.zeros(4).softmax(0)
    tensor([0.2500, 0.2500, 0.2500, 0.2500])"""

def spherical_bessel_j0(input: Tensor) -> Tensor:
    """`sin(x) / x`, with its limits at zero and at infinity."""

def xlog1py(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input * log1p(other)`, taken to be 0 where `input` is 0."""

def xlogy(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input * log(other)`, taken to be 0 where `input` is 0.

    >>> flow.xlogy(flow.tensor([0.0, 2.0]), flow.tensor([0.0, 1.0]))
    tensor([0., 0.])"""

def zeta(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """Hurwitz's zeta function: the sum of `(k + other) ** -input` over all k from 0."""
