"""Pointwise formulas on whole arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillflow._backends.array.registry import (
    Array,
    Namespace,
    as_element,
    has_empty_tensor,
    scipy_function,
    through_host,
)
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow._core.dtype import bool_, computing_dtype
from rillflow._core.promotion import common_dtype
from rillflow._ops.pointwise.definition import MASK

_HIGHEST_DEGREE = 2**16  # Of a polynomial, each of whose degrees takes a pass over the array.


def _is_integer(x: Array) -> bool:
    return x.dtype.kind in "iub"


class ArrayMath:
    """The `m` of a formula: NumPy, then `scipy.special`, but where PyTorch's results differ."""

    def __init__(self, xp: Namespace) -> None:
        self._xp = xp

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = function = getattr(self._xp, name, None) or self._special(name)
        return function

    def _special(self, name: str) -> Any:
        return scipy_function(self._xp, "special", name)

    def cos_turns(self, x: Array) -> Array:
        return self._xp.cos(x * (2 * math.pi))

    def checked(
        self, x: Array, valid: Array, requirement: str, error: type[Exception] = RuntimeError
    ) -> Array:
        """`x`, if all of it is valid. Only arrays can raise, so the formula stays off the JIT."""
        if not valid.all():
            raise error(f"{requirement}, got {self._xp.extract(~valid, x)[0]}")
        return x

    def sigmoid(self, x: Array) -> Array:
        return 1.0 / (1.0 + self._xp.exp(-x))

    def log1p(self, x: Array) -> Array:
        """NumPy's is inaccurate for small complex numbers."""
        return self._special("log1p")(x) if x.dtype.kind == "c" else self._xp.log1p(x)

    def logaddexp(self, a: Array, b: Array) -> Array:
        xp = self._xp
        if a.dtype.kind != "c":
            return xp.logaddexp(a, b)
        high, low = xp.where(a.real < b.real, b, a), xp.where(a.real < b.real, a, b)
        return xp.where(low.real == -math.inf, high, high + self.log1p(xp.exp(low - high)))

    def polygamma(self, order: int, x: Array) -> Array:
        if order == 1:  # Reflection spares `zeta` a long climb from far below zero.
            left = x < 0.5
            tail = self.zeta(2.0, self._xp.where(left, 1.0 - x, x))
            return self._xp.where(left, (math.pi / self._xp.sin(math.pi * x)) ** 2 - tail, tail)
        return (-1.0) ** (order + 1) * self.gamma(order + 1.0) * self.zeta(order + 1.0, x)

    def three_term_recurrence(
        self, x: Array, n: Array, step: Callable[[int], Sequence[int]], derivative: int
    ) -> Array:
        """A derivative of the polynomials of degrees `n`, climbing until all are reached or NaN."""
        xp = self._xp
        x, n = xp.broadcast_arrays(xp.asarray(x), xp.trunc(xp.asarray(n)))
        n, result = xp.where(n < 2.0**63, n, -1), xp.zeros_like(x)
        # These list a polynomial and its derivatives.
        before, now = [result] * (derivative + 1), [xp.ones_like(x), *[result] * derivative]
        for k in range(_HIGHEST_DEGREE + 1):
            result = xp.where(n >= k, now[-1], result)
            if not ((n > k) & (result == result)).any():
                return result
            a, b, c, d = step(k)
            factor, lower = a * x + b, [0, *now[:-1]]
            terms = enumerate(zip(now, before, lower, strict=True))
            before, now = now, [(factor * p - c * q + i * a * r) / d for i, (p, q, r) in terms]
        raise RuntimeError(f"n must be at most {_HIGHEST_DEGREE}, got {int(n.max())}")

    def sign(self, x: Array) -> Array:
        return x if x.dtype.kind == "b" else (x > 0).astype(x.dtype) - (x < 0)

    def rint(self, x: Array) -> Array:
        return x if _is_integer(x) else self._xp.rint(x)

    def _divisor(self, a: Array, b: Array) -> Array:
        if _is_integer(b) and a.size and self._xp.count_nonzero(b) < b.size:
            raise RuntimeError("integers cannot be divided by zero")
        return b

    def floor_divide(self, a: Array, b: Array) -> Array:
        return self._xp.floor_divide(a, self._divisor(a, b))

    def remainder(self, a: Array, b: Array) -> Array:
        return self._xp.remainder(a, self._divisor(a, b))

    def fmod(self, a: Array, b: Array) -> Array:
        return self._xp.fmod(a, self._divisor(a, b))

    def trunc_divide(self, a: Array, b: Array) -> Array:
        return (a - self.fmod(a, b)) // b if _is_integer(a) else self._xp.trunc(a / b)

    def power(self, a: Array, b: Array) -> Array:
        xp = self._xp
        if not _is_integer(a):
            return xp.power(a, b)
        # A negative power of an integer is a fraction, and so 0, but for the bases 1 and -1.
        return xp.where((b < 0) & (xp.abs(a) != 1), 0, xp.power(a, xp.where(b < 0, b & 1, b)))


NUMPY_MATH = ArrayMath(np)


class _Probe(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for an array, and notes the ufunc and the inputs that it came from."""

    def __init__(self, ufunc: np.ufunc | None = None, inputs: Sequence[Any] = ()) -> None:
        self.ufunc, self.inputs = ufunc, inputs

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _Probe(ufunc, inputs) if method == "__call__" and not options else NotImplemented

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        raise TypeError("a probe has no elements")


@functools.cache
def as_ufunc(formula: Callable[..., Any], count: int) -> Kernel | None:
    """The ufunc that a formula amounts to, if it is just one of its operands in their order."""
    probes = [_Probe() for _ in range(count)]
    try:
        result = formula(NUMPY_MATH, *probes)
    except (AttributeError, TypeError):
        return None
    if not isinstance(result, _Probe) or [*map(id, result.inputs)] != [*map(id, probes)]:
        return None
    return result.ufunc


def bind_formula(call: Call, m: ArrayMath = NUMPY_MATH) -> Kernel:
    formula, attrs, shape = call.primitive.formula, call.attrs, call.out.shape
    assert formula is not None
    values = {i: x for i, x in enumerate(call.operands) if call.primitive.operand_names[i] != MASK}
    dtype = common_dtype(values.values())
    if call.out.dtype is not bool_:  # A comparison rounds a number to the tensor's precision.
        dtype = computing_dtype(dtype)
    numbers = [i for i, x in values.items() if x.is_number]
    narrow = [i for i, x in values.items() if not x.is_number and x.dtype is not dtype]
    single, xp = call.single, m._xp
    element = as_element if xp is np else lambda x, dtype: xp.element(as_element(x, dtype))

    if attrs:
        formula = functools.partial(formula, **attrs)
    elif xp is np and not (numbers or narrow) and (plain := as_ufunc(formula, len(call.operands))):
        return plain

    def kernel(*operands: Any, into: Sequence[Array] | None = None) -> Any:
        if numbers or narrow:
            converted = list(operands)
            for i in numbers:
                converted[i] = element(operands[i], dtype)
            for i in narrow:
                converted[i] = operands[i].astype(dtype._numpy)
            operands = tuple(converted)
        results = formula(m, *operands)
        if single and into is None:
            return _owned(xp, results, operands, shape)
        # One result may be an operand that the writing of another overwrites.
        results = (
            [results] if single else [_owned(xp, result, operands, shape) for result in results]
        )
        if into is None:
            return results
        for target, result in zip(into, results, strict=True):
            target[...] = result
        return None

    return kernel


def _owned(xp: Namespace, result: Array, operands: Sequence[Any], shape: tuple[int, ...]) -> Array:
    """A formula's result as a fresh array of full shape, which it need not have returned."""
    if result.shape != shape:
        return xp.broadcast_to(result, shape).copy()
    for operand in operands:
        if result is operand:
            return result.copy("K")
    return result


def _bind(call: Call) -> Kernel:
    backend = call.out.device._backend
    if not backend.has_device_memory:
        return bind_formula(call)
    if has_empty_tensor(call):
        return through_host(call, bind_formula(call))
    return bind_formula(call, ArrayMath(backend.namespace))


for _primitive in PRIMITIVES.values():
    if _primitive.formula is not None:
        _primitive.register("array", _bind)
