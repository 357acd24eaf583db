"""Sizes that vary between the runs of an exported program, and numbers computed from them.

They exist only while `export` captures a function. Neither class derives from a built-in number,
so that `range`, NumPy and C code must ask for a value, which the capture then refuses.
"""

from __future__ import annotations

import math
from typing import Any


class _Symbolic:
    __slots__ = ("expression", "hint", "owner")
    imag = 0

    def __init__(self, owner: Any, expression: Any, hint: Any) -> None:
        """The `owner` does the algebra. `hint` is the value at the sizes that are traced."""
        self.owner, self.expression, self.hint = owner, expression, hint

    @property
    def real(self) -> Any:
        return self

    def __repr__(self) -> str:
        self.owner.has_spelled = True
        return str(self.expression)

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def __bool__(self) -> bool:
        return self.owner.compare("ne", self, 0)

    def __hash__(self) -> int:
        return self.owner.hash_of(self)

    def __int__(self) -> int:
        return int(self.owner.fix(self))

    def __float__(self) -> float:
        return float(self.owner.fix(self))

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return self.owner.apply("round", self)
        return round(self.owner.fix(self), digits)

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> Any:
        return other // self, other % self

    def __deepcopy__(self, memo: object = None) -> Any:
        return self

    __copy__ = __pos__ = __deepcopy__


class SymInt(_Symbolic):
    """A size that varies between the runs of an exported program. `isinstance` calls it an int."""

    __slots__ = ()
    __class__ = int  # type: ignore[assignment]

    def __index__(self) -> int:
        return self.owner.fix(self)


class SymFloat(_Symbolic):
    """A float that is computed from a `SymInt`. `isinstance` calls it a float."""

    __slots__ = ()
    __class__ = float  # type: ignore[assignment]


SYMBOLIC = (SymInt, SymFloat)


def _method(action: str, name: str, reflected: bool = False) -> Any:
    def method(self: _Symbolic, *others: Any) -> Any:
        return getattr(self.owner, action)(name, *(*others, self) if reflected else (self, *others))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(_Symbolic, f"__{_name}__", _method("apply", _name))
    setattr(_Symbolic, f"__r{_name}__", _method("apply", _name, reflected=True))
for _name in ("neg", "abs", "floor", "ceil", "trunc"):
    setattr(_Symbolic, f"__{_name}__", _method("apply", _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Symbolic, f"__{_name}__", _method("compare", _name))
for _name in ("sqrt", "log", "log2", "log10", "exp", "sin", "cos"):  # NumPy calls these methods.
    setattr(_Symbolic, _name, lambda self, name=_name: getattr(math, name)(self))


def is_symbolic(number: object) -> bool:
    return type(number) in SYMBOLIC


def hint(number: Any) -> Any:
    """The value at the traced sizes. Only what cannot change a result may depend on it."""
    return number.hint if type(number) in SYMBOLIC else number


def _extreme(choose: Any, a: Any, b: Any) -> Any:
    for x in (a, b):
        if type(x) in SYMBOLIC:
            return x.owner.apply(choose.__name__, a, b)
    return float(choose(a, b)) if isinstance(a, float) or isinstance(b, float) else choose(a, b)


def sym_max(a: Any, b: Any) -> Any:
    """`max` that does not branch on a size. The result is a float if either number is."""
    return _extreme(max, a, b)


def sym_min(a: Any, b: Any) -> Any:
    """`min` that does not branch on a size. The result is a float if either number is."""
    return _extreme(min, a, b)


def sym_int(a: Any) -> Any:
    """`int` that does not fix a size."""
    return math.trunc(a) if type(a) in SYMBOLIC else int(a)


def sym_float(a: Any) -> Any:
    """`float` that does not fix a size."""
    return a * 1.0 if type(a) in SYMBOLIC else float(a)
