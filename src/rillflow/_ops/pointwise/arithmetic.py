"""Sums, products, quotients and powers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._core import dialect
from rillflow._core.annotations import Number, Operand, Tensor
from rillflow._core.checks import (
    INEXACT,
    NUMERIC,
    REAL_NUMERIC,
    as_number,
    check_choice,
    check_fits,
    check_kind,
    check_same_dtype,
)
from rillflow._core.dispatch.operator import EVERYWHERE, FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import PRIMITIVES, Primitive
from rillflow._core.dtype import DType, Kind, bool_, computing_dtype, float64, promote_types
from rillflow._core.promotion import common_dtype, number_spec
from rillflow._ops.pointwise.definition import (
    INT_TO_FLOAT,
    binary,
    check_some_tensor,
    check_tensors,
    pointwise,
    unary,
    zero_gradient,
)
from rillflow._ops.pointwise.selection import where_p


@operator(FLOW)
def result_type(tensor: Operand, other: Operand) -> DType:
    """The dtype that arithmetic on two operands gives.

    >>> flow.result_type(flow.ones(2, dtype=flow.float16), 0.5)
    rillflow.float16
    """
    return common_dtype(
        x._spec if isinstance(x, Tensor) else number_spec(type(as_number("an operand", x)))
        for x in (tensor, other)
    )


def _is_bool(x: Operand) -> bool:
    return x.dtype is bool_ if isinstance(x, Tensor) else type(x) is bool


add_p: Primitive[Tensor] = pointwise(
    "add", lambda m, a, b: a + b, (lambda g: g, lambda g: g), linear=[(0, 1)]
)
sub_p: Primitive[Tensor] = pointwise(
    "sub", lambda m, a, b: a - b, (lambda g: g, lambda g: -g), kinds=NUMERIC, linear=[(0, 1)]
)
add_scaled_p: Primitive[Tensor] = pointwise(
    "add_scaled",
    lambda m, a, b, alpha: a + alpha * b,
    (lambda g: g, lambda g, alpha: g * alpha, None),
    linear=[(0, 1)],
)


def _alpha(value: Any, input: Operand, other: Operand) -> Any:
    """A scaling number, which must not change the result's dtype."""
    number, dtype = as_number("alpha", value), result_type(input, other)
    if dtype is bool_ and type(number) is int:
        return bool(number)
    if type(number) is bool and dtype is not bool_:
        raise RuntimeError(f"alpha may be {number} only if the operands are booleans")
    if number_spec(type(number)).dtype._kind > dtype._kind:
        raise RuntimeError(f"alpha {number} is of a wider kind than the operands' {dtype}")
    check_fits("alpha", number, computing_dtype(dtype))
    return number


def _factor_first(name: str, factor: Any, *tensors: Any) -> tuple[Any, ...]:
    """Older programs write `x.add_(alpha, other)` and `x.addcmul_(value, tensor1, tensor2)`."""
    if not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError(f"{name} must be given by keyword")
    return (as_number(name, factor), *tensors)


@operator(EVERYWHERE)
def add(
    input: Operand,
    other: Operand,
    _last: Tensor | None = None,
    *,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input + alpha * other`.

    >>> flow.add(flow.tensor([1.0, 2.0]), 10, alpha=2)
    tensor([21., 22.])
    """
    if _last is not None:
        alpha, other = _factor_first("alpha", other, _last)
    if type(alpha) is int and alpha == 1:
        return add_p(input, other, out=out)
    return add_scaled_p(input, other, _alpha(alpha, input, other), out=out)


@operator(EVERYWHERE, aliases=["subtract"])
def sub(
    input: Operand,
    other: Operand,
    _last: Tensor | None = None,
    *,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input - alpha * other`."""
    if _last is not None:
        alpha, other = _factor_first("alpha", other, _last)
    has_bool = _is_bool(input) or _is_bool(other)
    if has_bool and (not dialect.current().converts_operands or result_type(input, other) is bool_):
        raise RuntimeError("booleans cannot be subtracted; use ^ or ~, or convert them first")
    if type(alpha) is int and alpha == 1:
        return sub_p(input, other, out=out)
    return add_scaled_p(input, other, -_alpha(alpha, input, other), out=out)


@operator(FLOW)
def rsub(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`other - alpha * input`."""
    check_tensors(input=input)
    return sub(other, input, alpha=alpha)


mul = binary(
    "mul",
    "The product of each pair of elements.",
    lambda m, a, b: a * b,
    (lambda g, b: g * b, lambda g, a: g * a),
    aliases=["multiply"],
    numbers="both",
    linear=[(0,), (1,)],
    storage_dtypes=True,
)
mul_p: Primitive[Tensor] = PRIMITIVES["mul"]
neg = unary(
    "neg",
    "Each element with its sign changed.",
    lambda m, x: -x,
    lambda g: -g,
    aliases=["negative"],
    kinds=NUMERIC,
    linear=[(0,)],
)
reciprocal = unary(
    "reciprocal",
    "One over each element.",
    lambda m, x: 1.0 / x,
    lambda g, out: -g * (out * out),
    promotion=INT_TO_FLOAT,
)


@operator(FLOW | METHOD)
def positive(input: Tensor) -> Tensor:
    """The tensor itself."""
    if input.dtype is bool_:
        raise RuntimeError("input must be a tensor of numbers, not booleans")
    return input


div_p: Primitive[Tensor] = pointwise(
    "div",
    lambda m, a, b: a / b,
    (lambda g, b: g / b, lambda g, a, b: -g * (a / b / b)),
    promotion=INT_TO_FLOAT,
    linear=[(0,)],
)
_ROUNDED: dict[str, Any] = {"grad": (zero_gradient, zero_gradient), "kinds": REAL_NUMERIC}
floor_divide_p: Primitive[Tensor] = pointwise(
    "floor_divide", lambda m, a, b: m.floor_divide(a, b), **_ROUNDED
)
trunc_divide_p: Primitive[Tensor] = pointwise(
    "trunc_divide", lambda m, a, b: m.trunc_divide(a, b), **_ROUNDED
)
_DIVISIONS = {None: div_p, "floor": floor_divide_p, "trunc": trunc_divide_p}


@operator(EVERYWHERE, aliases=["divide"])
def div(
    input: Operand, other: Operand, *, rounding_mode: str | None = None, out: Tensor | None = None
) -> Tensor:
    """`input / other`, exact or rounded down (`"floor"`) or towards zero (`"trunc"`).

    Exact division of integers gives floats. Rounded division keeps the dtype, refuses an integer
    divisor of zero, and has a gradient of zero.

    >>> flow.div(flow.tensor([7, -7]), 2, rounding_mode="trunc")
    tensor([ 3, -3])
    """
    if rounding_mode is not None:
        check_choice("rounding_mode", rounding_mode, _DIVISIONS, RuntimeError)
    return _DIVISIONS[rounding_mode](input, other, out=out)


@operator(EVERYWHERE)
def true_divide(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input / other`, in floating point even for integers."""
    return div_p(input, other, out=out)


@operator(EVERYWHERE)
def floor_divide(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input / other`, rounded down."""
    return floor_divide_p(input, other, out=out)


remainder = binary(
    "remainder",
    "What is left after dividing and rounding down. It has the sign of `other`.",
    lambda m, a, b: m.remainder(a, b),
    (lambda g: g, lambda g, a, b: -g * floor_divide_p(a, b)),
    kinds=REAL_NUMERIC,
)
fmod = binary(
    "fmod",
    "What is left after dividing and rounding towards zero. It has the sign of `input`.",
    lambda m, a, b: m.fmod(a, b),
    (lambda g: g, lambda g, a, b: -g * trunc_divide_p(a, b)),
    numbers="other",
    kinds=REAL_NUMERIC,
)


def _power_base_grad(g: Tensor, a: Tensor, b: Any) -> Tensor:
    if isinstance(b, Tensor):
        return where_p(b == 0, False, g * (b * a ** (b - 1)))
    if b == 0:
        return zero_gradient(g)
    return g * (b * (a if b == 2 else a ** (b - 1)))


def _power_exponent_grad(g: Tensor, a: Any, b: Tensor, out: Tensor) -> Tensor:
    base = a if isinstance(a, Tensor) else out.new_full((), a)
    return g * where_p((base == 0) & (b.real >= 0), False, out * base.log())


pow_p: Primitive[Tensor] = pointwise(
    "pow", lambda m, a, b: m.power(a, b), (_power_base_grad, _power_exponent_grad), kinds=NUMERIC
)

_SIMPLE_POWERS: dict[float, Callable[[Any, Any], Any]] = {
    1: lambda m, x: x,
    2: lambda m, x: x * x,
    3: lambda m, x: x * x * x,
    0.5: lambda m, x: m.sqrt(x),
    -0.5: lambda m, x: 1.0 / m.sqrt(x),
    -1: lambda m, x: 1.0 / x,
    -2: lambda m, x: 1.0 / (x * x),
}
simple_power_p: Primitive[Tensor] = pointwise(
    "simple_power",
    lambda m, x, *, exponent: _SIMPLE_POWERS[exponent](m, x),
    (lambda g, x, exponent: _power_base_grad(g, x, exponent),),
)


def _power(input: Operand, exponent: Any, out: Tensor | None) -> Tensor:
    if isinstance(input, Tensor) and type(exponent) in (int, float):
        if input.dtype._kind >= Kind.FLOAT and exponent in _SIMPLE_POWERS:
            return simple_power_p(input, exponent=exponent, out=out)
        dtype = result_type(input, exponent)
        if dtype._kind is Kind.INTEGER and exponent < 0:
            raise RuntimeError(f"integers have no negative powers, got exponent {exponent}")
        check_fits("exponent", exponent, dtype)
    return pow_p(input, exponent, out=out)


@operator(EVERYWHERE)
def pow(input: Operand, exponent: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input` to the power `exponent`.

    >>> flow.pow(2, flow.arange(4))
    tensor([1, 2, 4, 8])
    """
    check_some_tensor(input, exponent)
    return _power(input, exponent, out)


@operator(EVERYWHERE)
def square(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each element times itself."""
    return simple_power_p(input.long() if input.dtype is bool_ else input, exponent=2, out=out)


@operator(EVERYWHERE)
def float_power(input: Operand, exponent: Operand, *, out: Tensor | None = None) -> Tensor:
    """`pow` in double precision, whatever the operands' dtypes."""
    dtype = promote_types(result_type(input, exponent), float64)
    if out is not None and out.dtype is not dtype:
        raise RuntimeError(f"the result is {dtype}, so input must be too; got {out.dtype}")
    if not isinstance(input, Tensor):
        check_tensors(exponent=exponent)
    input, exponent = (x.to(dtype) if isinstance(x, Tensor) else x for x in (input, exponent))
    return _power(input, exponent, out)


addcmul_p: Primitive[Tensor] = pointwise(
    "addcmul",
    lambda m, x, a, b, value: x + value * a * b,
    (lambda g: g, lambda g, b, value: g * (b * value), lambda g, a, value: g * (a * value), None),
    kinds=NUMERIC,
)
addcdiv_p: Primitive[Tensor] = pointwise(
    "addcdiv",
    lambda m, x, a, b, value: x + value * a / b,
    (
        lambda g: g,
        lambda g, b, value: g * (value / b),
        lambda g, a, b, value: -g * (value * a / (b * b)),
        None,
    ),
    kinds=INEXACT,
)


def _term(input: Tensor, first: Any, second: Tensor, last: Tensor | None, value: Any) -> list[Any]:
    """The two tensors and the number in the term that `addcmul` or `addcdiv` adds."""
    if last is not None:
        value, first, second = _factor_first("value", first, second, last)
    check_tensors(input=input, tensor1=first, tensor2=second)
    number, dtype = as_number("value", value), common_dtype(x._spec for x in (input, first, second))
    check_fits("value", number, computing_dtype(dtype))
    number = number if dtype.is_complex else number.real
    return [first, second, number if dtype._kind >= Kind.FLOAT else int(number)]


@operator(EVERYWHERE)
def addcmul(
    input: Tensor,
    tensor1: Operand,
    tensor2: Tensor,
    _last: Tensor | None = None,
    *,
    value: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input + value * tensor1 * tensor2`, in one pass."""
    term = _term(input, tensor1, tensor2, _last, value)
    if all(x.dtype is bool_ for x in (input, *term[:2])):
        raise RuntimeError("the tensors must hold numbers, not booleans")
    return addcmul_p(input, *term, out=out)


@operator(EVERYWHERE)
def addcdiv(
    input: Tensor,
    tensor1: Operand,
    tensor2: Tensor,
    _last: Tensor | None = None,
    *,
    value: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input + value * tensor1 / tensor2`, in one pass."""
    dividend, divisor, number = _term(input, tensor1, tensor2, _last, value)
    if max(dividend.dtype._kind, divisor.dtype._kind) < Kind.FLOAT:
        raise RuntimeError("tensor1 or tensor2 must be floating-point; both hold integers")
    return addcdiv_p(input, dividend, divisor, number, out=out)


lerp_p: Primitive[Tensor] = pointwise(
    "lerp",
    # Stepping from the nearer end makes weights of 0 and 1 exact.
    lambda m, a, b, t: m.where(m.abs(t) < 0.5, a + t * (b - a), b - (b - a) * (1.0 - t)),
    (lambda g, t: g * (1 - t), lambda g, t: g * t, lambda g, a, b: g * (b - a)),
    kinds=INEXACT,
    linear=[(0, 1)],
)


@operator(EVERYWHERE)
def lerp(input: Tensor, end: Tensor, weight: Operand, *, out: Tensor | None = None) -> Tensor:
    """The point that lies the fraction `weight` of the way from `input` to `end`.

    >>> flow.lerp(flow.zeros(2), flow.tensor([4.0, 8.0]), 0.25)
    tensor([1., 2.])
    """
    check_same_dtype(input=input, end=end)
    check_kind("input", input.dtype, INEXACT)
    if not isinstance(weight, Tensor):
        check_fits("weight", as_number("weight", weight), computing_dtype(input.dtype))
    elif weight.ndim:
        check_same_dtype(input=input, weight=weight)
    return lerp_p(input, end, weight, out=out)
