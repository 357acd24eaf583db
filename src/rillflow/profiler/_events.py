"""What a profile holds, and its two printed forms."""

from __future__ import annotations

import gzip
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rillflow._core.checks import check_choice

_SUMS = (
    "count", "cpu_time_total", "self_cpu_time_total", "cpu_memory_usage", "self_cpu_memory_usage",
)  # fmt: skip
_ON_DEVICES = [name.replace("cpu", kind) for name in _SUMS[1:] for kind in ("cuda", "device")]
_SORT_KEYS = (*_SUMS, "cpu_time", *_ON_DEVICES, "cuda_time", "device_time")


@dataclass
class FunctionEvent:
    """One operator, backward node, graph or labelled block; or the sum of `count` of them.

    Times are in microseconds, and memory is the bytes of the new tensors that were returned.
    A `self_` figure leaves out what belongs to the events inside this one.
    """

    name: str
    input_shapes: list[list[int]] = field(default_factory=list)
    count: int = 1
    cpu_time_total: float = 0.0
    self_cpu_time_total: float = 0.0
    cpu_memory_usage: int = 0
    self_cpu_memory_usage: int = 0
    thread: int = 0
    _start: float = field(default=0.0, repr=False)

    @property
    def key(self) -> str:
        """The name by which events are grouped, which all of a schedule's steps share."""
        return re.sub(r"^ProfilerStep#\d+$", "ProfilerStep*", self.name)

    @property
    def cpu_time(self) -> float:
        """The mean time of a call."""
        return self.cpu_time_total / max(self.count, 1)


def _total(first: FunctionEvent, events: Sequence[FunctionEvent]) -> FunctionEvent:
    for name in _SUMS:
        setattr(first, name, sum(getattr(event, name) for event in events))
    return first


def _scaled(value: float, base: int, units: Sequence[str], digits: int) -> str:
    power = sum(value >= base**n for n in range(1, len(units)))
    return f"{value / base**power:.{digits if power else 0}f} {units[power]}"


def _time(microseconds: float) -> str:
    return _scaled(microseconds, 1000, ("us", "ms", "s"), 3)


def _size(count: int) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB"), 2)


def _cell(text: str, width: int | None) -> str:
    """Text on one line, without the control characters that a terminal would obey."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    return text if width is None or len(text) <= width else f"{text[: max(width - 3, 0)]}..."


class EventList(list[FunctionEvent]):
    """Events, in the order in which they began."""

    @property
    def self_cpu_time_total(self) -> float:
        """The time in all the events, with none counted twice."""
        return sum(event.self_cpu_time_total for event in self)

    def key_averages(
        self, group_by_input_shape: bool = False, *, group_by_input_shapes: bool = False
    ) -> EventList:
        """One event for each name, or with either flag for each name and set of shapes."""
        by_shape = group_by_input_shape or group_by_input_shapes
        groups: dict[tuple[str, str], list[FunctionEvent]] = {}
        for event in self:
            shapes = str(event.input_shapes) if by_shape else ""
            groups.setdefault((event.key, shapes), []).append(event)
        return EventList(
            _total(FunctionEvent(name, group[0].input_shapes if shapes else []), group)
            for (name, shapes), group in groups.items()
        )

    def total_average(self) -> FunctionEvent:
        """The sum of all the events."""
        return _total(FunctionEvent("Total"), self)

    def table(
        self,
        sort_by: str | None = None,
        row_limit: int = 100,
        *,
        max_name_column_width: int | None = 55,
        max_shapes_column_width: int | None = 80,
        header: str | None = None,
    ) -> str:
        """The events as text, largest `sort_by` first. A negative `row_limit` shows them all.

        `sort_by` names a figure of `FunctionEvent`. Those for CUDA are zero, and keep the order.
        """
        events = list(self)
        if sort_by is not None:
            check_choice("sort_by", sort_by, _SORT_KEYS)
            events.sort(key=lambda event: -getattr(event, sort_by, 0))
        whole = self.self_cpu_time_total
        columns: dict[str, Callable[[FunctionEvent], str]] = {
            "Name": lambda x: _cell(x.name, max_name_column_width),
            "Self CPU %": lambda x: f"{x.self_cpu_time_total / (whole or 1):.2%}",
            "Self CPU": lambda x: _time(x.self_cpu_time_total),
            "CPU total": lambda x: _time(x.cpu_time_total),
            "CPU time avg": lambda x: _time(x.cpu_time),
            "# of Calls": lambda x: str(x.count),
        }
        if any(event.cpu_memory_usage for event in events):
            columns["CPU Mem"] = lambda x: _size(x.cpu_memory_usage)
            columns["Self CPU Mem"] = lambda x: _size(x.self_cpu_memory_usage)
        if any(event.input_shapes for event in events):
            columns["Input Shapes"] = lambda x: _cell(str(x.input_shapes), max_shapes_column_width)
        shown = events if row_limit < 0 else events[:row_limit]
        rows = [list(columns), *([cell(event) for cell in columns.values()] for event in shown)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
            for name, *figures in rows
        ]
        return "\n".join([*filter(None, [header]), *lines, f"Self CPU time total: {_time(whole)}"])

    def __str__(self) -> str:
        return self.table()

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write JSON for Perfetto or `chrome://tracing`; compressed, if `path` ends in `.gz`."""
        self._write_trace(path, {})

    def _write_trace(self, path: str | os.PathLike[str], metadata: dict[str, object]) -> None:
        spans = [
            {
                "name": x.name, "ph": "X", "ts": x._start, "dur": x.cpu_time_total,
                "pid": os.getpid(), "tid": x.thread,
                "args": {"Input Dims": x.input_shapes, "Bytes": x.cpu_memory_usage},
            }
            for x in self
        ]  # fmt: skip
        data = json.dumps(metadata | {"traceEvents": spans}).encode()
        with (gzip.open if os.fspath(path).endswith(".gz") else open)(path, "wb") as file:
            file.write(data)
