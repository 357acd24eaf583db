"""The owner of a trace's `SymInt`s, which does their algebra and answers their comparisons.

A comparison is proved from the ranges, or else answered as at the traced sizes and kept as a
condition. One that leaves a size a single value, or asking for that value, is an error.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Collection, Iterator, Mapping
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from rillflow._core import sizes as core
from rillflow._core.callers import user_line
from rillflow._core.sizes import SYMBOLIC, SymFloat, SymInt, hint
from rillflow.export._capture.expressions import (
    OPERATORS,
    Expr,
    build,
    evaluate,
    is_float,
    names_in,
    negation,
    polynomial,
)
from rillflow.export._capture.ir import Condition, Range
from rillflow.export._capture.proofs import Prover


class CaptureError(RuntimeError):
    """The function does something that a program cannot express."""


_PLUMBING = (__name__, core.__name__, "rillflow.export._capture.specs")
_OPERATORS_HOMES = ("rillflow._core.", "rillflow._ops.", "rillflow._tensor.", "rillflow.export.")
_BROADCASTING = {
    "spec": ("broadcast_shapes",),
    "attention": ("_checked_mask",),
    "einsum": ("_parse", "_term", "_Term.summed"),
    "matmul": ("check_addend",),
    "subscript": ("_without_leading_ones",),
}
"""By module, functions that ask whether a size is 1, and are right for 1 too if told it is not."""
_LIMIT = 2**31 - 1
"""Operators compare sizes with this and more only to refuse what would overflow."""
_FOR_PYTHON = (
    "Write x.shape[0] for len(x), n ** 0.5 for sqrt(n), and sym_int(n) or sym_float(n) for int(n)"
    " or float(n). A size that counts a loop's steps, or is a dict's key, must stay fixed"
)
_FOR_OPERATORS = "Keep that size fixed, or pad the inputs to one size"


def term_of(x: Any) -> Any:
    return x.expression if type(x) in SYMBOLIC else x


def _asker() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    return frame


def _is_operator(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_OPERATORS_HOMES)


def _grows(term: Any) -> bool:
    """Whether it is an integer that rises without bound, and only with its sizes."""
    return not is_float(term) and all(
        n > 0 and all(x.op == "size" or _is_growing_quotient(x) for x in atoms)
        for atoms, n in polynomial(term).items()
        if atoms
    )


def _is_growing_quotient(x: Expr) -> bool:
    return x.op == "floordiv" and type(x.args[1]) is int and _grows(x.args[0])


class Decisions:
    def __init__(
        self, ranges: Mapping[str, Range], hints: Mapping[str, int], may_fix: Collection[str]
    ) -> None:
        self.ranges, self.hints, self._may_fix = ranges, hints, may_fix
        self.conditions: dict[Expr, Condition] = {}
        self.fixed: dict[str, str] = {}
        """Those of `may_fix` that the code has fixed, with the reason and the line."""
        self.failure: CaptureError | None = None
        self.is_open = True
        self.has_spelled = False
        """Whether a size was turned into text, where its name took the place of its value."""
        self._numbers: dict[Expr, Any] = {}
        self._inferring: str | None = None
        self._assume(dict(ranges))

    def _assume(self, ranges: dict[str, Range]) -> None:
        """The declared ranges, or narrower ones that the conditions guarantee."""
        self._assumed, self._always = ranges, Prover(ranges)
        self._unless_empty = Prover({k: (max(low, 1), high) for k, (low, high) in ranges.items()})

    def refuse(self, reason: str, advice: str = "") -> NoReturn:
        """Raise. The capture then fails, even if the function catches the error."""
        error = CaptureError(f"{reason}, at {user_line()}{advice and '. '}{advice}")
        self.failure = self.failure or error
        raise error

    def number(self, term: Any) -> Any:
        """What code sees in a term's place."""
        if type(term) is not Expr:
            return term
        if term not in self._numbers:
            kind = SymFloat if term.is_float else SymInt
            self._numbers[term] = kind(self, term, evaluate(term, self.hints))
        return self._numbers[term]

    def _terms(self, operands: tuple[Any, ...]) -> list[Any] | None:
        terms = []
        for x in operands:
            if type(x) in SYMBOLIC:
                if x.owner is not self or not self.is_open:
                    raise CaptureError(f"the size {x} has outlived the export that it belongs to")
                terms.append(x.expression)
            elif isinstance(x, int | np.integer):
                terms.append(int(x))
            elif isinstance(x, float | np.floating):
                terms.append(float(x))
            else:
                return None
        return terms

    def apply(self, op: str, *operands: Any) -> Any:
        if (terms := self._terms(operands)) is None:
            return NotImplemented
        if op in ("sub", "neg"):
            negated = build("mul", -1, terms[-1])
            return self.number(build("add", terms[0], negated) if op == "sub" else negated)
        if op == "abs":
            return self.apply("max", operands[0], -operands[0])
        if op == "trunc" and self._always.truth(build("ge", terms[0], 0)):
            op = "floor"
        value = OPERATORS[op](*map(hint, operands))  # It raises as Python would.
        if op == "pow" and type(value) is int and type(term := build(op, *terms)) is Expr:
            return OPERATORS[op](*map(self.fix, operands)) if term.is_float else self.number(term)
        if op in ("min", "max") and not any(map(is_float, terms)):
            for first, second in (terms, terms[::-1]):
                if self._proved(build("ge", first, second), is_operators=_is_operator(_asker())):
                    return self.number(first if op == "max" else second)
        return self.number(build(op, *terms))

    def _proved(self, claim: Any, is_operators: bool) -> bool | None:
        """Its truth, if the ranges give it. Where they must leave out 0, that is a condition."""
        if (truth := self._always.truth(claim)) is not None:
            return truth
        if (truth := self._unless_empty.truth(claim)) is not None:
            for name in sorted(claim.names):
                if not self._assumed[name].low:
                    self._require(build("ge", Expr("size", name), 1), is_operators)
        return truth

    def compare(self, op: str, a: Any, b: Any) -> Any:
        if (terms := self._terms((a, b))) is None:
            return NotImplemented
        if op in ("lt", "le"):
            op, terms = {"lt": "gt", "le": "ge"}[op], terms[::-1]
        asker = _asker()
        is_operators = _is_operator(asker)
        limit = _LIMIT if is_operators else math.inf
        if any(type(x) is not Expr and not abs(x) < limit for x in terms):
            return OPERATORS[op](*(evaluate(x, self.hints) for x in terms))
        if type(claim := build(op, *terms)) is not Expr:
            return claim
        truth = bool(evaluate(claim, self.hints))
        if op in ("eq", "ne") and is_operators:
            are_equal = truth == (op == "eq")
            if self._inferring == "doubting" and self._always.truth(claim) is None:
                return op == "ne"
            lenient = _BROADCASTING.get(asker.f_globals["__name__"].rpartition(".")[2], ())
            is_broadcast = 1 in terms and asker.f_code.co_qualname.startswith(lenient)
            if not are_equal and (self._inferring or is_broadcast):
                return truth
        # A slice's bound of -0 is no matter of emptiness: it takes everything.
        is_operators = is_operators and asker.f_code.co_name != "_position"
        if self._proved(claim, is_operators) is None:
            holds = claim if truth else negation(claim)
            is_set = holds.op == "eq" and type(holds.args[1]) is int
            if is_set and _grows(holds.args[0]):
                self._pin(holds.names, f"the code needs {holds}")
            is_not_empty = holds.op == "ne" and holds.args[1] == 0 and _grows(holds.args[0])
            self._require(holds, is_operators and is_not_empty)
            self._narrow(holds)
        return truth

    def _narrow(self, holds: Expr) -> None:
        match holds.op, *holds.args:
            case "ge", Expr(op="size", args=(name,)), int(low):
                self._assume(self._assumed | {name: self._assumed[name]._replace(low=low)})
            case "ge", int(high), Expr(op="size", args=(name,)):
                self._assume(self._assumed | {name: self._assumed[name]._replace(high=high)})

    def _require(self, holds: Expr, is_about_emptiness: bool = False) -> None:
        if holds.op == "ge" and names_in(holds.args[:1]) and names_in(holds.args[1:]):
            reverse = build("ge", *holds.args[::-1])
            equality = build("eq", *holds.args)
            if self.conditions.pop(reverse, None) or equality in self.conditions:
                holds = equality
        known = self.conditions.get(holds)
        if known is None or (known.is_about_emptiness and not is_about_emptiness):
            self.conditions[holds] = Condition(holds, user_line(), is_about_emptiness)

    def _pin(self, names: frozenset[str], reason: str, advice: str = "") -> None:
        if free := names.intersection(self._may_fix):
            self.fixed = dict.fromkeys(free, f"{reason}, at {user_line()}") | self.fixed
        else:
            self.refuse(f"{' and '.join(sorted(names))} cannot vary, since {reason}", advice)

    def fix(self, x: Any) -> Any:
        """A number's plain value."""
        if type(x) in SYMBOLIC:
            self._terms((x,))
            advice = _FOR_OPERATORS if _is_operator(_asker()) else _FOR_PYTHON
            self._pin(
                x.expression.names, f"the code takes {x.expression} as a plain number", advice
            )
        return hint(x)

    def hash_of(self, x: Any) -> int:
        """Operators hash sizes only for their caches. A user's table would miss silently."""
        return id(x) if not self.is_open or _is_operator(_asker()) else hash(self.fix(x))

    @contextlib.contextmanager
    def inferring(self, doubting: bool) -> Iterator[None]:
        """For a primitive's `infer`, which holds for equal sizes too if it does for unequal ones.

        While `doubting`, sizes that are equal only as traced count as unequal.
        """
        self._inferring = "doubting" if doubting else "trusting"
        try:
            yield
        finally:
            self._inferring = None
