"""What an operation requires of its operands and attributes.

A primitive trusts the operator that calls it, and its kernel checks nothing. A file is no such
caller, so each operation states all that its operators guarantee.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from rillflow._core.dtype import Kind, float64, int32, int64
from rillflow._core.spec import Spec

Test: TypeAlias = Callable[[Any], Any]

_DTYPES: dict[str, Test] = {
    "T": lambda x: True,
    "F": lambda x: x._kind is Kind.FLOAT,
    "X": lambda x: x._kind >= Kind.FLOAT,
    "C": lambda x: x._kind is Kind.COMPLEX,
    "I": lambda x: x in (int32, int64),
    "L": lambda x: x is int64,
    "D": lambda x: x is float64,
    "B": lambda x: x._kind is Kind.BOOL,
}
_OPERAND = re.compile(r"(\w+)([?+]?)(?::(\w+))?(?:\[(.*)\])?")


class _Operand(NamedTuple):
    name: str
    mark: str
    dtype: str | None
    shape: list[str] | None


class Contract:
    """`operands` reads like "x:F[*rows,n] bias?:F[n] more+ number".

    `?` allows None, and `+` takes the rest. One name for a dtype or a size is one value. A dtype's
    first letter gives its kind, and `_` is any tensor. With no dtype, an operand may be a number.
    `rule` gets the operands' specs, the attributes and the sizes, as attributes of one object.
    """

    def __init__(self, operands: str, rule: Test | None = None, /, **attrs: Test) -> None:
        self.text, self.attrs, self._rule, self._operands = operands, attrs, rule, []
        for word in operands.split():
            name, count, dtype, shape = _OPERAND.fullmatch(word).groups()  # type: ignore[union-attr]
            sizes = None if shape is None else list(filter(None, shape.split(",")))
            self._operands.append(_Operand(name, count, dtype, sizes))

    def check(self, operands: Sequence[Any], attrs: Mapping[str, Any]) -> None:
        """`operands` are specs, numbers and Nones."""
        if attrs.keys() != self.attrs.keys():
            raise ValueError(f"its attributes must be {list(self.attrs)}, got {list(attrs)}")
        for name, test in self.attrs.items():
            if not test(attrs[name]):
                raise ValueError(f"its {name} cannot be {attrs[name]!r:.200}")
        known: dict[str, Any] = {}
        if not self._match(operands, known):
            raise ValueError(f"its operands must be like {self.text!r}, got {_shown(operands)}")
        if self._rule and not self._rule(SimpleNamespace(**known | dict(attrs))):
            raise ValueError(f"its attributes {attrs!r:.400} do not suit {_shown(operands)}")

    def _match(self, operands: Sequence[Any], known: dict[str, Any]) -> bool:
        patterns = self._operands
        if patterns and patterns[-1].mark == "+":
            patterns = patterns + patterns[-1:] * (len(operands) - len(patterns))
        if len(patterns) != len(operands):
            return False
        for pattern, x in zip(patterns, operands, strict=True):
            if pattern.mark == "+":
                known.setdefault(pattern.name, []).append(x)
            else:
                known[pattern.name] = x
            if not (pattern.mark == "?" if x is None else _fits(pattern, x, known)):
                return False
        return True


def _fits(pattern: _Operand, x: Any, known: dict[str, Any]) -> bool:
    if not isinstance(x, Spec):
        return pattern.dtype is None and type(x) in (bool, int, float, complex)
    if (name := pattern.dtype or "_") != "_" and not (
        _DTYPES[name[0]](x.dtype) and known.setdefault(name, x.dtype) is x.dtype
    ):
        return False
    if pattern.shape is None:
        return True
    shape = list(x.shape)
    if (spare := len(shape) - sum(name[0] != "*" for name in pattern.shape)) < 0:
        return False
    for name in pattern.shape:
        size = tuple(shape.pop(0) for _ in range(spare)) if name[0] == "*" else shape.pop(0)
        if size != (int(name) if name.isdigit() else known.setdefault(name.lstrip("*"), size)):
            return False
    return not shape


def _shown(operands: Sequence[Any]) -> str:
    parts = (
        f"{x.dtype._name}{list(x.shape)}" if isinstance(x, Spec) else repr(x) for x in operands
    )
    return f"({', '.join(parts):.400})"


def integer(low: int = -(2**63), high: int = 2**63 - 1) -> Test:
    return lambda x: type(x) is int and low <= x <= high


def of_type(*kinds: type) -> Test:
    return lambda x: type(x) in kinds


def one_of(*options: Any) -> Test:
    return lambda x: any(type(x) is type(option) and x == option for option in options)


def optional(test: Test) -> Test:
    return lambda x: x is None or test(x)


def several(test: Test, count: int | None = None) -> Test:
    return lambda x: type(x) is tuple and count in (None, len(x)) and all(map(test, x))


def record(kind: type, **fields: Test) -> Test:
    return lambda x: type(x) is kind and all(test(getattr(x, key)) for key, test in fields.items())
