"""A record of what moved between ranks, and why."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rillflow._core.callers import running_operator, user_line
from rillflow._core.modes import modes
from rillflow._core.spec import Shape, Spec
from rillflow._distributed.placement import Sharding


class Redistribution(NamedTuple):
    """One change of a tensor's layout. `bytes` is what all ranks sent, together."""

    operator: str
    source: str
    target: str
    shape: Shape
    bytes: int
    line: str


class Redistributions(list[Redistribution]):
    """Redistributions in their order. It prints as a table."""

    @property
    def bytes(self) -> int:
        """What all of them sent."""
        return sum(entry.bytes for entry in self)

    def __str__(self) -> str:
        return table([Redistribution._fields, *self])


def table(entries: Sequence[Sequence[object]]) -> str:
    rows = [list(map(str, entry)) for entry in entries]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


_open: dict[int, Redistributions] = {}


@contextlib.contextmanager
def record_redistributions() -> Iterator[Redistributions]:
    """Collect each redistribution of a global tensor in a block, forward and backward.

    >>> x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
    >>> with flow.distributed.record_redistributions() as moved:
    ...     y = x.flip(0)
    >>> moved[0][:5]
    ('flip', 'S(0) on [0]', 'B on [0]', (4,), 0)
    """
    entries = Redistributions()
    _open[id(entries)] = entries
    try:
        yield entries
    finally:
        del _open[id(entries)]


def is_recording() -> bool:
    return bool(_open) and not (modes.planner and modes.planner.is_trial)


def record(spec: Spec, source: Sharding, target: Sharding, count: int) -> None:
    for entries in _open.values():
        operator, line = running_operator("to_global"), user_line()
        entries.append(Redistribution(operator, str(source), str(target), spec.shape, count, line))
