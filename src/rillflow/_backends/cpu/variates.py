"""The quantiles behind gamma and Poisson draws, by iteration in every lane at once.

A lane whose parameter is vast, or whose level lies too far out for these sums to resolve, gives
NaN. SciPy then finishes those few.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillflow._backends.array.elementwise import ArrayMath
from rillflow._backends.cpu.elementwise import copy, evaluate
from rillflow._backends.cpu.registry import FUSED_WEIGHT, outweighs_numpy
from rillflow._backends.formula_math import MATH, any_lane
from rillflow._codegen.language import F64, Value, Variable, constant, larger, repeat, smaller
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dtype import float64
from rillflow._ops.random.variates import log_gamma_quantile_p, poisson_quantile_p

_LARGEST_RATE, _LARGEST_CONCENTRATION = 700.0, 1000.0
_MOST_STEPS, _LAST_STEP = 12, 1e-5  # What a step of Halley's method leaves is about its cube.
_SCIPY, _DOUBLES = ArrayMath(np), (np.dtype(np.float64),)

m = MATH[F64]


def _poisson(_: Any, rate: Value, level: Value) -> Value:
    """Add up probabilities from zero, until they reach the level."""
    is_easy = (rate >= 0.0) & (rate <= _LARGEST_RATE) & (level > 1e-9) & (level < 1 - 1e-9)
    mass, k = Variable(m.exp(-rate)), Variable(constant(0.0, F64))
    missing, count = Variable(level - mass.value), Variable(constant(0.0, rate.type))
    with repeat() as search:
        is_short = is_easy & (missing.value > 0.0)
        search.stop_if(~any_lane(is_short))
        k.value += 1.0
        count.value = m.where(is_short, k.value, count.value)
        mass.value = m.where(is_short, mass.value * (rate * (1.0 / k.value)), 0.0)
        missing.value -= mass.value
    return m.where(is_easy, count.value, math.nan)


def _gamma_series(a: Value, x: Value, wanted: Value) -> Value:
    """The distribution function, over x**a exp(-x) / gamma(a + 1)."""
    total, term = (Variable(constant(1.0, a.type)) for _ in range(2))
    divisor = Variable(a)
    with repeat() as series:
        goes_on = wanted & (term.value > total.value * 2.0**-54)
        series.stop_if(~any_lane(goes_on))
        divisor.value += 1.0
        term.value = m.where(goes_on, term.value * (x / divisor.value), 0.0)
        total.value += term.value
    return total.value


def _log_gamma(_: Any, a: Value, level: Value, log_factorial: Value, z: Value) -> Value:
    """Halley's method on the logarithms of both the variable and its distribution function.

    It starts from Wilson and Hilferty's estimate, and stays between bounds on the answer.
    """
    is_easy = (a > 0.0) & (a <= _LARGEST_CONCENTRATION) & (level > 0.0) & (level < 1 - 1e-4)
    goal = m.log(level) + log_factorial
    low, high = goal / a, m.log(a + 6.0 * m.sqrt(a) + 10.0)
    root = 1.0 - 1.0 / (9.0 * a) + z / (3.0 * m.sqrt(a))
    t = Variable(smaller(larger(low, m.log(a * root * root * root)), high))
    unsettled, steps = Variable(is_easy), Variable(constant(0.0, F64))
    with repeat() as iteration:
        iteration.stop_if(~any_lane(unsettled.value) | (steps.value >= _MOST_STEPS))
        x = m.exp(t.value)
        series = _gamma_series(a, x, unsettled.value)
        newton = (a * t.value - x + m.log(series) - goal) * series / a
        step = newton / larger(1.0 - 0.5 * newton * (a - x - a / series), 0.5)
        t.value = m.where(unsettled.value, smaller(larger(t.value - step, low), high), t.value)
        unsettled.value &= ~(m.abs(newton) < _LAST_STEP)
        steps.value += 1.0
    return m.where(is_easy & ~unsettled.value, t.value, math.nan)


def _poisson_quantiles(rate: np.ndarray, level: np.ndarray) -> np.ndarray:
    return evaluate(_poisson, [rate, level], level.shape, dtypes=_DOUBLES)[0]


def _log_gamma_quantiles(a: np.ndarray, level: np.ndarray) -> np.ndarray:
    operands = [a, level, _SCIPY.gammaln(a + 1.0), _SCIPY.ndtri(level)]
    return evaluate(_log_gamma, operands, level.shape, dtypes=_DOUBLES)[0]


def _bind(quantiles: Callable[..., np.ndarray], call: Call) -> Kernel | None:
    out, formula = call.out, call.primitive.formula
    is_plain = all(x.dtype is float64 and x.shape == out.shape for x in call.operands)
    if not (is_plain and out.ndim and outweighs_numpy(call, FUSED_WEIGHT * out.numel)):
        return None

    def kernel(parameter: np.ndarray, level: np.ndarray, into: Sequence[np.ndarray] = ()) -> Any:
        result = quantiles(parameter, level)
        if (hard := np.isnan(result)).any():
            assert formula is not None
            result[hard] = formula(_SCIPY, parameter[hard], level[hard], **call.attrs)
        for target in into:
            copy(target, result)
        return result

    return None if call.attrs.get("order") else kernel


poisson_quantile_p.register("cpu.special", functools.partial(_bind, _poisson_quantiles))
log_gamma_quantile_p.register("cpu.special", functools.partial(_bind, _log_gamma_quantiles))
