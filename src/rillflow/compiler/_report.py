"""`watch`: what compiled functions fused, and where they broke."""

from __future__ import annotations

import contextlib
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rillflow._core.callers import user_line
from rillflow._graph.ir import Program
from rillflow._graph.windows import window_p


class GraphRun(NamedTuple):
    """One run of a stretch of deferred calls."""

    calls: int
    kernels: int
    program: str | None
    """The compiled code as text, or None if the calls ran one by one."""
    reason: str
    """Why it ended."""
    line: str


class Break(NamedTuple):
    """A graph break."""

    reason: str
    line: str


@dataclass
class Report:
    """What ran while `watch` was on. Print it to read the programs."""

    events: list[GraphRun | Break] = field(default_factory=list)
    result: Any = None
    """From `explain`: what the function returned."""

    @property
    def graphs(self) -> list[GraphRun]:
        """The runs of compiled code."""
        return [x for x in self.events if isinstance(x, GraphRun) and x.program is not None]

    @property
    def break_reasons(self) -> list[Break]:
        """The graph breaks."""
        return [x for x in self.events if isinstance(x, Break)]

    @property
    def graph_count(self) -> int:
        """How often compiled code ran."""
        return len(self.graphs)

    @property
    def graph_break_count(self) -> int:
        """How many graph breaks there were."""
        return len(self.break_reasons)

    @property
    def op_count(self) -> int:
        """How many calls ran as compiled code."""
        return sum(x.calls for x in self.graphs)

    def __str__(self) -> str:
        return "\n".join(map(_text, self.events)) or "nothing was deferred"


def _text(event: GraphRun | Break) -> str:
    if isinstance(event, Break):
        return f"break: {event.reason}, at {event.line}"
    end = f"until {event.reason}, at {event.line}"
    if event.program is None:
        return f"uncompiled: {event.calls} calls, {end}"
    program = textwrap.indent(event.program, "    ")
    return f"graph: {event.calls} calls in {event.kernels} kernels, {end}\n{program}"


reports: list[Report] = []


@contextlib.contextmanager
def watch() -> Iterator[Report]:
    """Report on the compiled functions that run in a block, and on their backward passes.

    A function that has found eager mode quicker shows nothing.

    >>> with flow.compiler.watch() as report:
    ...     y = flow.compile(lambda x: (x * x + 1).relu())(flow.ones(2))
    >>> print(report.graphs[0].program)
    input %0: float32[2]
    %1: float32[2] = fused(%0, $0, mul > add > relu)
    return %1
    """
    reports.append(report := Report())
    try:
        yield report
    finally:
        reports[:] = [x for x in reports if x is not report]


def _note(event: GraphRun | Break) -> None:
    for report in reports:
        report.events.append(event)


def note_graph(program: Program | None, calls: int, reason: str) -> None:
    kernels = sum(x.primitive is not window_p for x in program.nodes) if program else calls
    _note(GraphRun(calls, kernels, str(program) if program else None, reason, user_line()))


def note_break(reason: str) -> None:
    _note(Break(reason, user_line()))
