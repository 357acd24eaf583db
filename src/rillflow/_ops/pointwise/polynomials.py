"""The classical orthogonal polynomials, each from its recurrence of three terms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from rillflow._core.annotations import Operand, Tensor
from rillflow._core.checks import REAL
from rillflow._core.dispatch.operator import SPECIAL, operator
from rillflow._core.dispatch.primitive import Primitive
from rillflow._ops.pointwise.definition import (
    INT_TO_FLOAT,
    check_some_tensor,
    pointwise,
    zero_gradient,
)


class _Family(NamedTuple):
    title: str
    step: Callable[[int], tuple[int, int, int, int]]
    """For a degree k, the (a, b, c, d) in `d * P[k + 1] = (a * x + b) * P[k] - c * P[k - 1]`."""


def _chebyshev(kind: str, slope: int, constant: int, shifted: bool) -> _Family:
    """The kinds differ only in the polynomial of degree 1. Shifting puts `2 * x - 1` for x."""

    def step(k: int) -> tuple[int, int, int, int]:
        a, b = (2, 0) if k else (slope, constant)
        return (2 * a, b - a, 1, 1) if shifted else (a, b, 1, 1)

    return _Family(
        f"Chebyshev's polynomial of the {kind} kind{', moved to [0, 1]' * shifted}", step
    )


_CHEBYSHEV_KINDS = {
    "t": ("first", 1, 0), "u": ("second", 2, 0), "v": ("third", 2, -1), "w": ("fourth", 2, 1),
}  # fmt: skip
_FAMILIES = {
    **{
        f"{'shifted_' * shifted}chebyshev_polynomial_{letter}": _chebyshev(*kind, shifted)
        for letter, kind in _CHEBYSHEV_KINDS.items()
        for shifted in (False, True)
    },
    "hermite_polynomial_h": _Family(
        "The physicists' Hermite polynomial", lambda k: (2, 0, 2 * k, 1)
    ),
    "hermite_polynomial_he": _Family(
        "The probabilists' Hermite polynomial", lambda k: (1, 0, k, 1)
    ),
    "laguerre_polynomial_l": _Family("Laguerre's polynomial", lambda k: (-1, 2 * k + 1, k, k + 1)),
    "legendre_polynomial_p": _Family("Legendre's polynomial", lambda k: (2 * k + 1, 0, k, k + 1)),
}


def _formula(m: Any, x: Any, n: Any, *, family: str, derivative: int) -> Any:
    return m.three_term_recurrence(x, n, _FAMILIES[family].step, derivative)


def _slope(g: Tensor, x: Tensor, n: Tensor, family: str, derivative: int) -> Tensor:
    return g * polynomial_p(x, n, family=family, derivative=derivative + 1)


polynomial_p: Primitive[Tensor] = pointwise(
    "polynomial", _formula, (_slope, zero_gradient), promotion=INT_TO_FLOAT, kinds=REAL
)


def _publish(family: str) -> None:
    def function(x: Operand, n: Operand) -> Tensor:
        check_some_tensor(x, n)
        return polynomial_p(x, n, family=family, derivative=0)

    function.__doc__ = f"""{_FAMILIES[family].title}, of degree `n`, at `x`.

    `n` is rounded towards zero. Where it is then negative, or no int64, the result is 0.
    """
    operator(SPECIAL, name=family)(function)


for _family in _FAMILIES:
    _publish(_family)
