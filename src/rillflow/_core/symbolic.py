"""Python numbers that a graph must not freeze, such as a learning rate or a count of draws.

While a graph is traced, such a number is a `SymbolicScalar`. Arithmetic on it goes onto a tape,
which is replayed before each run. A branch on it becomes a guard: if the branch would go the other
way, the graph is traced again.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from typing import Any

_UNCHECKED = object()


class Tape:
    """The computations on one trace's symbolic scalars, which it can replay."""

    def __init__(self) -> None:
        self.traced: list[Any] = []
        """Each entry's value during tracing."""
        self.exclusive: Callable[[], contextlib.AbstractContextManager[Any]] = (
            contextlib.nullcontext
        )
        """Gives the lock that is held from reading the shared sources until the `commits` end."""
        self.commits: list[Callable[[list[Any]], None]] = []
        """Functions that update the shared sources, given all entries' values for a run."""
        self._shared: set[int] = set()
        self._steps: list[tuple[int, Callable[..., Any], tuple[int, ...], Any]] = []
        self._last_steps: list[tuple[int, Callable[[Any], Any], int]] = []
        self._known: dict[tuple[Any, ...], SymbolicScalar] = {}

    def _entry(self, value: Any) -> SymbolicScalar:
        self.traced.append(value)
        return SymbolicScalar(self, len(self.traced) - 1)

    def _index(self, operand: Any) -> int:
        if isinstance(operand, SymbolicScalar):
            return operand.index
        if (key := (type(operand), operand)) not in self._known:
            self._known[key] = self._entry(operand)
        return self._known[key].index

    def apply(
        self, function: Callable[..., Any], *operands: Any, fixed: bool = False
    ) -> SymbolicScalar:
        """Record a call. One with no operands is a source, and a `fixed` result is a guard."""
        indices = tuple(map(self._index, operands))
        if (key := (function, indices, fixed)) not in self._known:
            scalar = self._known[key] = self._entry(function(*(self.traced[i] for i in indices)))
            self._steps.append(
                (scalar.index, function, indices, scalar.value if fixed else _UNCHECKED)
            )
            if not self._shared.isdisjoint(indices):
                self._shared.add(scalar.index)
        return self._known[key]

    def shared(self, read: Callable[[], Any]) -> SymbolicScalar:
        """A source that other threads change too, such as a generator's state."""
        self._shared.add((scalar := self.apply(read)).index)
        return scalar

    def finally_apply(
        self, function: Callable[[Any], Any], operand: SymbolicScalar
    ) -> SymbolicScalar:
        """Record a call that may wait for other processes. It runs only once all guards pass."""
        if (key := (function, operand.index)) not in self._known:
            self._known[key] = self._entry(operand.value)
            self._last_steps.append((self._known[key].index, function, operand.index))
        return self._known[key]

    def play(self, *, is_first: bool = False) -> list[Any] | None:
        """The entries' values for a run that starts now, or None if a guard fails.

        The first run reuses the traced values, except those that depend on shared sources.
        """
        values = self.traced.copy()
        entry = values.__getitem__
        steps = [x for x in self._steps if x[0] in self._shared] if is_first else self._steps
        with self.exclusive():
            for index, function, indices, expected in steps:
                value = values[index] = function(*map(entry, indices))
                if expected is not _UNCHECKED and value != expected and not is_first:
                    return None
            for commit in self.commits:
                commit(values)
        for index, function, operand in self._last_steps:
            values[index] = function(values[operand])
        return values

    def start(self) -> list[Any]:
        """The entries' values for the first run, which starts now."""
        values = self.play(is_first=True)
        assert values is not None
        return values


def _arithmetic(function: Callable[..., Any], reflected: bool = False, fixed: bool = False) -> Any:
    def method(self: SymbolicScalar, *others: Any) -> Any:
        if not all(isinstance(other, SymbolicScalar | int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        result = self.tape.apply(function, *operands, fixed=fixed)
        return result.value if fixed else result

    return method


class SymbolicScalar:
    """An entry on a tape. Primitives take it as they take a float."""

    __slots__ = ("index", "tape")
    imag = 0

    def __init__(self, tape: Tape, index: int) -> None:
        self.tape, self.index = tape, index

    @property
    def value(self) -> Any:
        return self.tape.traced[self.index]

    @property
    def real(self) -> SymbolicScalar:
        return self

    def __repr__(self) -> str:
        return f"${self.index}"


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "rshift"):
    setattr(SymbolicScalar, f"__{_name}__", _arithmetic(getattr(operator, _name)))
    setattr(SymbolicScalar, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in ("neg", "abs"):
    setattr(SymbolicScalar, f"__{_name}__", _arithmetic(getattr(operator, _name)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "index"):
    setattr(SymbolicScalar, f"__{_name}__", _arithmetic(getattr(operator, _name), fixed=True))
for _type in (bool, int, float):
    setattr(SymbolicScalar, f"__{_type.__name__}__", _arithmetic(_type, fixed=True))
