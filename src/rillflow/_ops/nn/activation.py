"""Activation functions."""

from __future__ import annotations

import math
from typing import Any

from rillflow._core.annotations import Number, Tensor
from rillflow._core.autograd.vjp import piecewise_linear
from rillflow._core.batching import writable_with_draws
from rillflow._core.checks import (
    FLOATING,
    INEXACT,
    REAL_NUMERIC,
    canonical_dim,
    check_choice,
    check_fits,
    check_kind,
    check_min_rank,
    check_not_negative,
    check_rank,
    check_same_dtype,
)
from rillflow._core.dispatch.operator import (
    EVERYWHERE,
    FLOW,
    INPLACE,
    METHOD,
    NN,
    SPECIAL,
    install,
    operator,
)
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import float64
from rillflow._core.modes import modes
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._ops.pointwise.definition import as_real, pointwise, zero_gradient
from rillflow._ops.pointwise.elementary import smooth
from rillflow._ops.pointwise.fused import fused, fused_backward
from rillflow._ops.pointwise.selection import where_p
from rillflow._ops.random.generator import twisting


def _destination(input: Tensor, inplace: bool, out: Tensor | None) -> Tensor | None:
    """Where an activation writes, given its `inplace` flag and its in-place form's `out`."""
    return input if inplace else out


def _settings(input: Tensor, **numbers: Any) -> list[float]:
    """The numbers that go with a floating-point input. Left unchecked, they would promote it."""
    check_kind("input", input.dtype, FLOATING)
    return [as_real(name, number) for name, number in numbers.items()]


def _elements(input: Tensor, **numbers: Any) -> list[float]:
    """Numbers as values of the input's own dtype, which may be an integer one."""
    check_kind("input", input.dtype, REAL_NUMERIC)
    values = [as_real(name, number) for name, number in numbers.items()]
    for name, value in zip(numbers, values, strict=True):
        check_fits(name, value, input.dtype)
    return values if input.dtype.is_floating_point else [int(value) for value in values]


relu_backward_p: Primitive[Tensor] = pointwise(
    "relu_backward",
    lambda m, grad, y: m.where(y <= 0.0, 0.0, grad),
    (lambda g, y: relu_backward_p(g, y), zero_gradient),
    linear=[(0,)],
)
relu_p: Primitive[Tensor] = pointwise(
    "relu",
    lambda m, x: m.maximum(x, 0),
    (lambda g, out: relu_backward_p(g, out),),
    kinds=REAL_NUMERIC,
)


@operator(EVERYWHERE | NN)
def relu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`max(x, 0)`.

    >>> F.relu(flow.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    return relu_p(input, out=_destination(input, inplace, out))


square_relu_p = fused(
    "square_relu",
    lambda m, x: m.where(x <= 0.0, 0.0, x * x),
    lambda m, grad, x: m.where(x <= 0.0, 0.0, 2.0 * x * grad),
)


@operator(FLOW | NN)
def square_relu(input: Tensor) -> Tensor:
    """`relu(x) ** 2`."""
    return square_relu_p(input)


leaky_relu_p: Primitive[Tensor] = pointwise(
    "leaky_relu",
    lambda m, x, slope: m.where(x > 0.0, x, x * slope),
    (
        lambda g, x, slope: leaky_relu_backward_p(g, x, slope),
        lambda g, x: where_p(x >= 0, False, g * x),
    ),
    kinds=FLOATING,
)
leaky_relu_backward_p = fused_backward(
    "leaky_relu", lambda m, grad, x, slope: m.where(x > 0.0, grad, grad * slope)
)


@operator(NN | INPLACE)
@oneflow_form(renamed={"alpha": "negative_slope"})
def leaky_relu(
    input: Tensor, negative_slope: float = 0.01, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    (slope,) = _settings(input, negative_slope=negative_slope)
    return piecewise_linear(leaky_relu_p(input, slope, out=_destination(input, inplace, out)))


@operator(FLOW | METHOD | NN)
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with learned slopes: one in all, or one for each channel in dimension 1."""
    check_same_dtype(input=input, weight=weight)
    check_rank("weight", weight, 0, 1)
    if weight.numel() == 1:
        return piecewise_linear(leaky_relu_p(input, weight.reshape(())))
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.numel() != channels:
        raise RuntimeError(
            f"weight must have one slope, or one for each of the input's {channels} channels;"
            f" got {weight.numel()}"
        )
    return piecewise_linear(leaky_relu_p(input, weight.view(channels, *[1] * (input.ndim - 2))))


def _random_slopes(input: Tensor, lower: float, upper: float) -> Tensor:
    if modes.batches or not twisting(None, input.device):
        return writable_with_draws(input.new_empty(input.shape)).uniform_(lower, upper)
    leaks = input <= 0  # PyTorch draws for these alone.
    slopes = input.new_empty(int(leaks.sum()), dtype=float64).uniform_(lower, upper)
    return input.new_ones(input.shape).masked_scatter_(leaks, slopes.to(input.dtype))


@operator(FLOW | NN | INPLACE)
def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`leaky_relu` with a uniformly random slope for each element; out of training, the mean."""
    lower, upper = _settings(input, lower=lower, upper=upper)
    if not -math.inf < lower <= upper < math.inf:
        raise RuntimeError(f"lower and upper must be finite and in order, got {lower} and {upper}")
    slope = _random_slopes(input, lower, upper) if training else (lower + upper) / 2
    return piecewise_linear(leaky_relu_p(input, slope, out=_destination(input, inplace, out)))


threshold_p = fused(
    "threshold",
    lambda m, x, threshold, value: m.where(x <= threshold, value, x),
    lambda m, grad, x, threshold, value: m.where(x <= threshold, 0.0, grad),
    REAL_NUMERIC,
)


@operator(FLOW | NN | INPLACE)
def threshold(
    input: Tensor,
    threshold: Number,
    value: Number,
    inplace: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`x` where it exceeds `threshold`, and `value` elsewhere."""
    numbers = _elements(input, threshold=threshold, value=value)
    return piecewise_linear(threshold_p(input, *numbers, out=_destination(input, inplace, out)))


hardtanh_p = fused(
    "hardtanh",
    lambda m, x, low, high: m.minimum(m.maximum(x, low), high),
    lambda m, grad, x, low, high: m.where((x <= low) | (x >= high), 0.0, grad),
    REAL_NUMERIC,
)


@operator(NN | INPLACE)
def hardtanh(
    input: Tensor,
    min_val: float = -1.0,
    max_val: float = 1.0,
    inplace: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`clamp`, but with no gradient at the limits themselves."""
    if not input.dtype.is_floating_point and -1 < as_real("min_val", min_val) < 0:
        min_val = 0  # It is cut to an integer first, so it fits an unsigned dtype too.
    low, high = _elements(input, min_val=min_val, max_val=max_val)
    if min_val > max_val:
        raise ValueError(f"min_val must not exceed max_val, got {min_val} and {max_val}")
    if low < 0 and not input.dtype.is_signed:
        raise RuntimeError(f"min_val must not be negative for {input.dtype}, got {min_val}")
    return piecewise_linear(hardtanh_p(input, low, high, out=_destination(input, inplace, out)))


@operator(NN)
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`min(max(x, 0), 6)`."""
    check_kind("input", input.dtype, REAL_NUMERIC)
    return piecewise_linear(hardtanh_p(input, 0, 6, out=_destination(input, inplace, None)))


def _hardsigmoid(m: Any, x: Any) -> Any:
    return m.minimum(m.maximum(x + 3.0, 0.0), 6.0) / 6.0


hardsigmoid_p = fused(
    "hardsigmoid", _hardsigmoid, lambda m, grad, x: m.where(m.abs(x) < 3.0, grad / 6.0, 0.0)
)
hardswish_p = fused(
    "hardswish",
    lambda m, x: x * _hardsigmoid(m, x),
    lambda m, grad, x: m.where(x <= -3.0, 0.0, m.where(x < 3.0, grad * (x / 3.0 + 0.5), grad)),
)


@operator(NN)
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`, a sigmoid made of straight lines."""
    return piecewise_linear(hardsigmoid_p(input, out=_destination(input, inplace, None)))


@operator(NN)
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return hardswish_p(input, out=_destination(input, inplace, None))


def _outside(m: Any, value: Any, x: Any, radius: Any) -> Any:
    return m.where(m.abs(x) <= radius, 0.0, value)


hardshrink_p = fused("hardshrink", lambda m, x, radius: _outside(m, x, x, radius), _outside)
softshrink_p = fused(
    "softshrink", lambda m, x, radius: _outside(m, x - m.copysign(radius, x), x, radius), _outside
)


@operator(FLOW | METHOD | NN)
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """0 within `lambd` of zero, and `x` elsewhere."""
    return piecewise_linear(hardshrink_p(input, *_settings(input, lambd=lambd)))


@operator(NN)
@oneflow_form(renamed={"alpha": "lambd"})
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Each element moved `lambd` towards zero, and no further.

    >>> F.softshrink(flow.tensor([-2.0, 0.25, 1.0]))
    tensor([-1.5000,  0.0000,  0.5000])
    """
    (radius,) = _settings(input, lambd=lambd)
    check_not_negative("lambd", radius)
    check_fits("lambd", radius, input.dtype)
    return piecewise_linear(softshrink_p(input, radius))


@operator(NN)
def tanhshrink(input: Tensor) -> Tensor:
    """`x - tanh(x)`."""
    return input - input.tanh()


@operator(FLOW | METHOD | NN)
def softsign(input: Tensor) -> Tensor:
    """`x / (1 + |x|)`."""
    wide = input._upcast()
    result = wide / (wide.abs() + 1)
    return result if wide is input else result.to(input.dtype)


def _negative_part(m: Any, x: Any) -> Any:
    """Keeps the branch that is not taken finite, so that its derivatives are 0 and not NaN."""
    return m.where(x > 0.0, 0.0, x)


elu_p = fused(
    "elu",
    lambda m, x, alpha, scale: scale * m.where(x > 0.0, x, alpha * m.expm1(x)),
    lambda m, grad, x, alpha, scale: (
        scale * m.where(x > 0.0, grad, grad * alpha * m.exp(_negative_part(m, x)))
    ),
)
celu_p = fused(
    "celu",
    lambda m, x, alpha: m.where(x > 0.0, x, alpha * m.expm1(x / alpha)),
    lambda m, grad, x, alpha: grad * m.exp(_negative_part(m, x) / alpha),
)

# With these, a standard normal input gives a result of mean 0 and variance 1.
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@operator(NN | INPLACE)
def elu(
    input: Tensor, alpha: float = 1.0, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return elu_p(input, *_settings(input, alpha=alpha), 1, out=_destination(input, inplace, out))


@operator(EVERYWHERE | NN)
def selu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1."""
    check_kind("input", input.dtype, FLOATING)
    return elu_p(input, _SELU_ALPHA, _SELU_SCALE, out=_destination(input, inplace, out))


@operator(FLOW | NN | INPLACE)
def celu(
    input: Tensor, alpha: float = 1.0, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    (alpha,) = _settings(input, alpha=alpha)
    if alpha == 0:
        raise RuntimeError("alpha must not be 0, since the input is divided by it")
    return celu_p(input, alpha, out=_destination(input, inplace, out))


sigmoid_backward_p: Primitive[Tensor] = pointwise(
    "sigmoid_backward",
    lambda m, grad, y: grad * (1.0 - y) * y,
    (lambda g, y: sigmoid_backward_p(g, y), lambda g, grad, y: g * grad * (1 - 2 * y)),
    linear=[(0,)],
)
sigmoid = smooth(
    "sigmoid",
    "`1 / (1 + exp(-x))`.",
    lambda m, x: m.sigmoid(x),
    lambda g, out: sigmoid_backward_p(g, out),
    forms=EVERYWHERE | NN,
)
install(SPECIAL, "expit", sigmoid)


def log_of_sigmoid(m: Any, x: Any) -> Any:
    return m.minimum(x, 0.0) - m.log1p(m.exp(-m.abs(x)))


logsigmoid_p = fused("logsigmoid", log_of_sigmoid, lambda m, grad, x: grad * m.sigmoid(-x))
softplus_p = fused(
    "softplus",
    lambda m, x, beta, limit: m.where(x * beta > limit, x, -log_of_sigmoid(m, -x * beta) / beta),
    lambda m, grad, x, beta, limit: m.where(x * beta > limit, grad, grad * m.sigmoid(x * beta)),
)


@operator(NN)
def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without its underflow."""
    return logsigmoid_p(input)


@operator(FLOW | METHOD | NN)
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or just `x` where `beta * x` exceeds `threshold`."""
    return softplus_p(input, *_settings(input, beta=beta, threshold=threshold))


def _gated_slope(m: Any, x: Any, logit: Any, logit_slope: Any) -> Any:
    """The derivative of `x * sigmoid(logit)`."""
    gate = m.sigmoid(logit)
    return gate * (1.0 + x * (1.0 - gate) * logit_slope)


silu_p = fused(
    "silu",
    lambda m, x: x / (1.0 + m.exp(-x)),
    lambda m, grad, x: grad * _gated_slope(m, x, x, 1.0),
    INEXACT,
)


@operator(EVERYWHERE | NN)
def silu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`x * sigmoid(x)`."""
    return silu_p(input, out=_destination(input, inplace, out))


def _mish_gate(m: Any, x: Any) -> Any:
    """`tanh(softplus(x))`, from one exponential. Past 20 it is 1 in any precision."""
    power = m.exp(m.where(x > 20.0, 20.0, x))
    grown = power * (power + 2.0)
    return grown / (grown + 2.0)


def _mish_backward(m: Any, grad: Any, x: Any) -> Any:
    gate = _mish_gate(m, x)
    return grad * (gate + x * m.sigmoid(x) * (1.0 - gate * gate))


mish_p = fused("mish", lambda m, x: x * _mish_gate(m, x), _mish_backward)


@operator(FLOW | METHOD | NN)
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return mish_p(input, out=_destination(input, inplace, None))


def _normal_cdf(m: Any, x: Any) -> Any:
    return 0.5 + 0.5 * m.erf(x * math.sqrt(0.5))


def _normal_density(m: Any, x: Any) -> Any:
    return m.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5


# The tanh form of GELU is x sigmoid(ax + bx³), since (1 + tanh u) / 2 = sigmoid(2u).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _gelu_logit(x: Any) -> Any:
    return x * (_LINEAR + _CUBIC * x * x)


_GELUS = {
    "none": fused(
        "gelu",
        lambda m, x: x * _normal_cdf(m, x),
        lambda m, grad, x: grad * (_normal_cdf(m, x) + x * _normal_density(m, x)),
    ),
    "tanh": fused(
        "tanh_gelu",
        lambda m, x: x / (1.0 + m.exp(-_gelu_logit(x))),
        lambda m, grad, x: grad * _gated_slope(m, x, _gelu_logit(x), _LINEAR + 3 * _CUBIC * x * x),
    ),
}
quick_gelu_p = fused(
    "quick_gelu",
    lambda m, x: x / (1.0 + m.exp(-1.702 * x)),
    lambda m, grad, x: grad * _gated_slope(m, x, 1.702 * x, 1.702),
)


@operator(FLOW | METHOD | NN)
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function at `x`, exact or in its `"tanh"` form.

    >>> F.gelu(flow.tensor([-1.0, 0.0, 1.0]))
    tensor([-0.1587,  0.0000,  0.8413])
    """
    check_choice("approximate", approximate, _GELUS, RuntimeError)
    return _GELUS[approximate](input)


@operator(FLOW | NN)
def quick_gelu(input: Tensor) -> Tensor:
    """`x * sigmoid(1.702 * x)`, a rough `gelu`."""
    return quick_gelu_p(input)


@operator(NN)
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of a dimension, times the sigmoid of the second half."""
    check_min_rank("input", input, 1)
    check_kind("input", input.dtype, FLOATING)
    dim = canonical_dim(dim, input.ndim)
    half, odd = divmod(input.shape[dim], 2)
    if odd:
        raise RuntimeError(f"dimension {dim} must have an even size, got {input.shape[dim]}")
    values, gates = input._upcast().split([half, half], dim)
    return (values * gates.sigmoid()).to(input.dtype)
