"""`reshape` and `contiguous` copy at some sizes, and share their input's memory at others.

A trace sees one of the two. The other gives the same results unless one side is written and the
other is then read. Only then do the sizes that decide the layout become conditions.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from rillflow._core.callers import user_line
from rillflow._core.sizes import hint
from rillflow.export._capture.decisions import Decisions
from rillflow.export._capture.expressions import build


class _Choice(NamedTuple):
    """Pairs of terms whose equality decides whether the call at `line` copies."""

    pairs: list[tuple[Any, Any]]
    line: str


def _deciding(shape: tuple[Any, ...], steps: Any) -> Iterator[tuple[Any, Any]]:
    """A dimension of one element lies in any order, and a slice that spans it keeps even steps."""
    yield from ((n, 1) for n in shape)
    for op, attrs, after, _ in steps:
        yield from ((n, 1) for n in after)
        if op == "slice":
            yield build("mul", after[attrs["dim"]], attrs["span"][2]), shape[attrs["dim"]]
        shape = after


class Aliasing:
    def __init__(self, decisions: Decisions) -> None:
        self._decisions = decisions
        self._copies: dict[Any, list[tuple[Any, _Choice]]] = collections.defaultdict(list)
        """For a memory, those that it would be at other sizes."""
        self._shared: dict[Any, list[_Choice]] = collections.defaultdict(list)
        """For a memory, the calls that would have copied it at other sizes."""
        self._stale: dict[Any, dict[int, _Choice]] = collections.defaultdict(dict)
        """For a memory, the copies but for which it would have been written."""

    def note(self, source: Any, steps: Any, result: Any) -> None:
        """A call on the `steps`' view of the memory `source` gave a tensor in `result`."""
        pairs, number = list(_deciding(source.value.shape, steps)), self._decisions.number
        if result is not source:
            choice = _Choice(pairs, user_line())
            self._copies[source].append((result, choice))
            self._copies[result].append((source, choice))
        elif any(step.op not in ("view", "squeeze", "unsqueeze", "detach") for step in steps):
            equal = [(a, b) for a, b in pairs if a != b and hint(number(a)) == hint(number(b))]
            if equal:
                self._shared[source].append(_Choice(equal, user_line()))

    def write(self, memory: Any) -> list[Any]:
        """It gives the other memories that the write would reach at other sizes."""
        for choice in self._shared.pop(memory, ()):
            self._require(choice)
        reached, seen = [memory], {memory}
        for one in reached:
            for other, choice in self._copies.get(one, ()):
                if other not in seen:
                    seen.add(other)
                    reached.append(other)
                    self._stale[other][id(choice)] = choice
        return reached[1:]

    def read(self, memory: Any) -> None:
        for choice in self._stale.pop(memory, {}).values():
            self._require(choice)

    def _require(self, choice: _Choice) -> None:
        decisions, before = self._decisions, set(self._decisions.conditions)
        for a, b in choice.pairs:
            bool(decisions.number(a) == decisions.number(b))
        for holds in decisions.conditions.keys() - before:
            decisions.conditions[holds] = decisions.conditions[holds]._replace(line=choice.line)
