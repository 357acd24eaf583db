"""Arithmetic on sizes.

A `Term` is a number or an `Expr`. Integer expressions are kept as expanded polynomials, whose
variables, the *atoms*, are named sizes and results of other operators. So equal ones mostly have
one form. Float expressions are kept as written, so that they round as Python's do.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from rillflow._core.sizes import sym_max, sym_min

OPERATORS: dict[str, Callable[..., Any]] = {
    "add": lambda *terms: functools.reduce(operator.add, terms),
    "mul": lambda *factors: functools.reduce(operator.mul, factors),
    "floordiv": operator.floordiv, "mod": operator.mod, "truediv": operator.truediv,
    "pow": operator.pow, "min": sym_min, "max": sym_max,
    "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "round": round,
    "eq": operator.eq, "ne": operator.ne, "ge": operator.ge, "gt": operator.gt,
    "and": lambda *truths: all(truths), "or": lambda *truths: any(truths),
}  # fmt: skip
"""What each operator but "size" computes. The last six give truths, for conditions."""

ROUNDINGS = ("floor", "ceil", "trunc", "round")
_SIGNS = {
    "add": " + ", "mul": "*", "floordiv": "//", "mod": "%", "truediv": "/", "pow": "**",
    "eq": " == ", "ne": " != ", "ge": " >= ", "gt": " > ", "and": " and ", "or": " or ",
}  # fmt: skip
_COMPARISONS = ("eq", "ne", "ge", "gt")


class Expr:
    """`op` applied to `args`, which are terms. For the `op` "size", `args` is its name alone."""

    __slots__ = ("_hash", "args", "is_float", "names", "op", "text")

    def __init__(self, op: str, *args: Any) -> None:
        self.op, self.args = op, args
        self.names: frozenset[str] = frozenset(args) if op == "size" else names_in(args)
        self.is_float: bool = op in ("truediv", "pow") or (
            op in ("add", "mul", "floordiv", "mod", "min", "max") and any(map(is_float, args))
        )
        self.text, self._hash = _text(op, args), hash((op, args))

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if type(other) is not Expr or self.text != other.text:
            return False
        return self.op == other.op and self.args == other.args

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, *self.args)


Term: TypeAlias = Expr | int | float
Polynomial: TypeAlias = dict[tuple[Expr, ...], int]
"""The coefficient of each product of atoms."""


def _text(op: str, args: tuple[Any, ...]) -> str:
    if op == "size":
        return args[0]
    if op not in _SIGNS:
        return f"{op}({', '.join(map(str, args))})"

    def is_bare(x: Any) -> bool:
        if type(x) is not Expr or x.op not in _SIGNS or op in _COMPARISONS:
            return True
        return x.op in _COMPARISONS or (op == "add" and x.op != "add")

    text = _SIGNS[op].join(str(x) if is_bare(x) else f"({x})" for x in args)
    return text.replace("+ -1*", "- ").replace("+ -", "- ")


def names_in(terms: Iterable[Any]) -> frozenset[str]:
    return frozenset().union(*(x.names for x in terms if type(x) is Expr))


def is_float(term: Any) -> bool:
    return term.is_float if type(term) is Expr else type(term) is float


def evaluate(term: Any, sizes: Mapping[str, Any]) -> Any:
    """A term's value, given each named size."""
    if type(term) is not Expr:
        return term
    if term.op == "size":
        return sizes[term.args[0]]
    if term.op in ("and", "or"):  # An earlier truth may guard a later division.
        return (all if term.op == "and" else any)(evaluate(x, sizes) for x in term.args)
    return OPERATORS[term.op](*[evaluate(x, sizes) for x in term.args])


def substitute(term: Any, sizes: Mapping[str, Term]) -> Any:
    """A term with some of its named sizes replaced."""
    if type(term) is not Expr or term.names.isdisjoint(sizes):
        return term
    if term.op == "size":
        return sizes[term.args[0]]
    return build(term.op, *(substitute(x, sizes) for x in term.args))


def polynomial(term: Any) -> Polynomial:
    if type(term) is not Expr:
        return {(): term} if term else {}
    result: Polynomial = {}
    for part in term.args if term.op == "add" else (term,):
        factors = part.args if type(part) is Expr and part.op == "mul" else (part,)
        atoms = tuple(x for x in factors if type(x) is Expr)
        result[atoms] = 1 if type(factors[0]) is Expr else factors[0]
    return result


def from_polynomial(terms: Polynomial) -> Any:
    parts: list[Any] = []
    for atoms in sorted(terms, key=lambda atoms: (not atoms, [x.text for x in atoms])):
        if coefficient := terms[atoms]:
            factors = atoms if coefficient == 1 and atoms else (coefficient, *atoms)
            parts.append(factors[0] if len(factors) == 1 else Expr("mul", *factors))
    return Expr("add", *parts) if len(parts) > 1 else parts[0] if parts else 0


def _sum(*terms: Term) -> Any:
    total: Polynomial = {}
    for term in terms:
        for atoms, coefficient in polynomial(term).items():
            total[atoms] = total.get(atoms, 0) + coefficient
    return from_polynomial(total)


def _product(a: Term, b: Term) -> Any:
    total: Polynomial = {}
    for left, m in polynomial(a).items():
        for right, n in polynomial(b).items():
            atoms = tuple(sorted(left + right, key=str))
            total[atoms] = total.get(atoms, 0) + m * n
    return from_polynomial(total)


def difference(a: Term, b: Term) -> Any:
    return build("add", a, build("mul", -1, b))


def _divided(a: Term, b: Term) -> tuple[Any, Any]:
    """A quotient and a rest, such that `a == quotient * b + rest`."""
    divisor = polynomial(b)
    lead = max(divisor, key=lambda atoms: (len(atoms), [x.text for x in atoms]))
    quotient: Any = 0
    for _ in range(16):
        step: Polynomial = {}
        for atoms, coefficient in polynomial(a).items():
            others = list(atoms)
            for atom in lead:
                if atom in others:
                    others.remove(atom)
            if len(others) + len(lead) == len(atoms) and not coefficient % divisor[lead]:
                step[tuple(others)] = coefficient // divisor[lead]
        if not step:
            break
        part = from_polynomial(step)
        quotient, a = _sum(quotient, part), difference(a, _product(part, b))
    return quotient, a


def _floor_quotient(a: Term, b: Term) -> Any:
    quotient, rest = _divided(a, b)
    if rest == 0:
        return quotient
    if type(b) is not int or b < 0:
        return Expr("floordiv", a, b)
    terms = polynomial(rest)
    whole, constant = divmod(terms.pop((), 0), b)
    common = math.gcd(b, *terms.values())
    terms = {atoms: n // common for atoms, n in terms.items()}
    rest, b = _sum(from_polynomial(terms), constant // common), b // common
    match list(terms.items()):
        case []:
            return _sum(quotient, whole)
        case [((Expr(op="floordiv", args=(inner, int(first))),), 1)] if first > 0:
            nested = _floor_quotient(_sum(inner, constant // common * first), first * b)
            return _sum(quotient, whole, nested)
    return _sum(quotient, whole, Expr("floordiv", rest, b))


def _remainder(a: Term, b: Term) -> Any:
    rest = _divided(a, b)[1]
    if type(b) is int:
        return build("mod", rest, b) if type(rest) is int else Expr("mod", rest, b)
    return 0 if rest == 0 else Expr("mod", a, b)


def _comparison(op: str, a: Term, b: Term) -> Any:
    """With positive coefficients that have no common factor, on both sides."""
    for x, y in ((a, b), (b, a)) if op == "eq" else ():
        if type(x) is Expr and x.op == "min" and y in x.args:
            return build("ge", x.args[x.args[0] == y], y)
    terms = polynomial(difference(a, b if op != "gt" else _sum(b, 1)))
    op, constant = "ge" if op == "gt" else op, terms.pop((), 0)
    if not terms:
        return OPERATORS[op](constant, 0)
    common = math.gcd(*terms.values())
    if op != "ge" and constant % common:
        return op == "ne"
    if op != "ge" and next(iter(terms.values())) < 0:
        common = -common
    terms = {atoms: n // common for atoms, n in terms.items()}
    left = from_polynomial({atoms: n for atoms, n in terms.items() if n > 0})
    right = from_polynomial({atoms: -n for atoms, n in terms.items() if n < 0})
    if left == 0:
        return Expr(op, constant // common, right)
    return Expr(op, left, _sum(right, -(constant // common)))


def _logical(op: str, truths: Iterable[Any]) -> Any:
    neutral = op == "and"
    kept = list(dict.fromkeys(x for x in truths if x is not neutral))
    if any(type(x) is bool for x in kept):
        return not neutral
    return Expr(op, *kept) if len(kept) > 1 else kept[0] if kept else neutral


def _ratio(x: Expr) -> tuple[Any, int] | None:
    """A float as a quotient of integers, where no rounding can carry it across a whole number."""
    if x.op == "truediv" and not is_float(x.args[0]) and type(n := x.args[1]) is not Expr:
        return (x.args[0], int(n)) if 0 < n < 2**31 and not n % 1 else None
    for a, b in (x.args, x.args[::-1]) if x.op == "mul" and len(x.args) == 2 else ():
        if type(b) is float and not is_float(a) and abs(b) < 2**20 and not b * 256 % 1:
            return _product(a, int(b * 256)), 256
    return None


@functools.lru_cache(maxsize=4096, typed=True)
def build(op: str, *args: Any) -> Any:
    """An operator's result as a term in its simplest form, or as a bool."""
    if not any(type(x) is Expr for x in args):
        return OPERATORS[op](*args)
    if op in ("and", "or"):
        return _logical(op, args)
    if op in ("floor", "ceil") and (ratio := _ratio(args[0])):
        return _floor_quotient(ratio[0] if op == "floor" else _sum(*ratio, -1), ratio[1])
    if op == "truediv" or any(map(is_float, args)):
        return Expr(op, *args)
    if op in _COMPARISONS:
        return _comparison(op, *args)
    if op in ROUNDINGS:
        return args[0]
    if op == "pow" and type(args[1]) is int and 0 <= args[1] <= 8:
        return functools.reduce(_product, args[:1] * args[1], 1)
    if op in ("min", "max"):
        return args[0] if args[0] == args[1] else Expr(op, *sorted(args, key=str))
    rules: dict[str, Callable[..., Any]] = {
        "add": _sum,
        "mul": lambda *factors: functools.reduce(_product, factors),
        "floordiv": _floor_quotient,
        "mod": _remainder,
    }
    return rules[op](*args) if op in rules else Expr(op, *args)


def negation(truth: Expr) -> Any:
    """Of a comparison."""
    opposite = {"eq": "ne", "ne": "eq", "ge": "gt", "gt": "ge"}[truth.op]
    return build(opposite, *(truth.args if opposite in ("eq", "ne") else truth.args[::-1]))
