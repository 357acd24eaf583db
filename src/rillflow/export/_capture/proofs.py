"""What follows from the sizes' ranges alone. A proof may be missed, but is never wrong."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from rillflow.export._capture.expressions import (
    Expr,
    build,
    difference,
    from_polynomial,
    is_float,
    negation,
    polynomial,
)

Interval: TypeAlias = tuple[float, float]
_ANYTHING: Interval = (-math.inf, math.inf)
_DEEPEST = 4


def _times(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _floor_quotient(a: float, b: float) -> float:
    if math.isinf(a):
        return a
    return -(a < 0) if math.isinf(b) else a // b


class Prover:
    def __init__(self, ranges: Mapping[str, Interval]) -> None:
        self._ranges = ranges
        self._known: dict[Expr, bool | None] = {}

    def truth(self, claim: Any) -> bool | None:
        """Whether a claim holds at all sizes, or at none. None if that is not known."""
        if type(claim) is not Expr:
            return claim
        if claim not in self._known:
            self._known[claim] = self._truth(claim)
        return self._known[claim]

    def _truth(self, claim: Expr) -> bool | None:
        if claim.op in ("and", "or"):
            truths, decisive = set(map(self.truth, claim.args)), claim.op == "or"
            return decisive if decisive in truths else None if None in truths else not decisive
        a, b = claim.args
        if is_float(a) or is_float(b):
            (low, high), (least, most) = self.interval(a), self.interval(b)
            if low > most or high < least:
                return claim.op == "ne" or (claim.op != "eq" and low > most)
            if claim.op == "gt" and high <= least:
                return False
            return True if claim.op == "ge" and low >= most else None
        if claim.op == "ge":
            if self._is_natural(difference(a, b)):
                return True
            return False if self._is_natural(difference(*negation(claim).args)) else None
        sides = self.truth(build("ge", a, b)), self.truth(build("ge", b, a))
        if False in sides:
            return claim.op == "ne"
        return claim.op == "eq" if all(sides) else None

    def interval(self, term: Any) -> Interval:
        if type(term) is not Expr:
            return term, term
        if term.op == "size":
            return self._ranges[term.args[0]]
        first, *others = parts = list(map(self.interval, term.args))
        lows, highs = zip(*parts, strict=True)
        match term.op:
            case "add":
                return sum(lows), sum(highs)
            case "mul":
                for other in others:
                    first = _times(first, other)
                return first
            case "min" | "max":
                choose = min if term.op == "min" else max
                return choose(lows), choose(highs)
            case "floordiv" if lows[1] > 0:
                corners = list(itertools.starmap(_floor_quotient, itertools.product(*parts)))
                return min(corners), max(corners)
            case "mod" if lows[1] >= 0:
                return 0, highs[1] - (not term.is_float)
            case "truediv" if min(lows) >= 0 and lows[1]:
                return lows[0] / highs[1], highs[0] / lows[1]
            case "floordiv" | "truediv" if min(lows) >= 0:
                return 0, math.inf
            case "pow" if lows[0] >= 0:
                return 0, math.inf
            case "floor" | "ceil" | "trunc" | "round":
                low, high = first
                return (
                    low if math.isinf(low) else math.floor(low),
                    high if math.isinf(high) else math.ceil(high),
                )
        return _ANYTHING

    def _lowest(self, term: Any) -> float:
        """Each atom is counted from its least value, so that `a*b - a` is seen to grow."""
        shifted: Any = 0
        for atoms, coefficient in polynomial(term).items():
            if any(math.isinf(self.interval(x)[0]) for x in atoms):
                return self.interval(term)[0]
            factors = [build("add", x, int(self.interval(x)[0])) for x in atoms]
            shifted = build("add", shifted, build("mul", coefficient, *factors))
        total: float = 0
        for atoms, coefficient in polynomial(shifted).items():
            part: Interval = coefficient, coefficient
            for low, high in map(self.interval, atoms):
                part = _times(part, (0, high - low))
            total += part[0]
        return total

    def _is_natural(self, term: Any, depth: int = 0) -> bool:
        """Whether an integer is never negative. It tries to bound one atom by its operands."""
        if self._lowest(term) >= 0:
            return True
        terms = polynomial(term)
        for atoms, n in terms.items() if depth < _DEEPEST else ():
            if len(atoms) != 1 or any(map(is_float, atoms[0].args)):
                continue
            rest = from_polynomial(terms | {atoms: 0})
            match atoms[0]:
                case Expr(op="min" | "max" as op, args=options):
                    cases = (build("add", rest, build("mul", n, x)) for x in options)
                    join = any if (op == "max") == (n > 0) else all
                    if join(self._is_natural(x, depth + 1) for x in cases):
                        return True
                case Expr(op="mod", args=(_, Expr() as b)) if n < 0 and self.interval(b)[0] > 0:
                    if self._is_natural(build("add", rest, build("mul", n, b), -n), depth + 1):
                        return True
                case Expr(op="floordiv", args=(a, int(b))) if b > 0:
                    least = build("mul", n, build("add", a, 1 - b) if n > 0 else a)
                    if self._is_natural(
                        build("add", least, build("mul", b, rest), b - 1), depth + 1
                    ):
                        return True
        return False
