"""Timing the primitives, nodes and graphs that run."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from rillflow import _system
from rillflow._core.checks import describe
from rillflow._core.dispatch.plans import set_profiler
from rillflow._core.pytree import tree_leaves
from rillflow.profiler._events import EventList, FunctionEvent

_active: Recorder | None = None
_switching = threading.Lock()


def _now() -> float:
    return time.perf_counter_ns() / 1000


class Recorder:
    """Collects the events of all threads, between `start` and `stop`."""

    def __init__(self, shapes: bool, memory: bool) -> None:
        self.events = EventList()
        self._shapes, self._memory = shapes, memory
        self._unfinished: dict[int, list[FunctionEvent]] = {}  # By thread, outermost first.

    def start(self) -> None:
        global _active
        with _switching:
            if _active is not None:
                raise RuntimeError("profile: another profile is recording; stop that one first")
            _active = self
            set_profiler(self)

    def stop(self) -> None:
        global _active
        with _switching:
            if _active is self:
                _active = None
                set_profiler(None)
                for events in list(self._unfinished.values()):
                    for event in events[::-1]:  # What outlasts the profile ends with it.
                        self._close(event)

    def begin(self, name: str) -> FunctionEvent:
        event = FunctionEvent(name, thread=threading.get_native_id(), _start=_now())
        self.events.append(event)
        self._unfinished.setdefault(event.thread, []).append(event)
        return event

    def end(self, event: FunctionEvent) -> None:
        if _active is self:
            self._close(event)

    def _close(self, event: FunctionEvent) -> None:
        event.cpu_time_total = _now() - event._start
        event.self_cpu_time_total += event.cpu_time_total
        event.cpu_memory_usage += event.self_cpu_memory_usage
        around = self._unfinished[event.thread]
        around[:] = [x for x in around if x is not event]
        # A label that spans a yield may end before one that began inside it.
        if parent := next((x for x in reversed(around) if x._start <= event._start), None):
            parent.self_cpu_time_total -= event.cpu_time_total
            parent.cpu_memory_usage += event.cpu_memory_usage

    def timed(
        self, name: str, inputs: Sequence[Any], run: Callable[[], Any], allocates: bool = False
    ) -> Any:
        event = self.begin(name)
        try:
            if self._shapes:
                event.input_shapes = [list(getattr(x, "shape", ())) for x in inputs]
            results = run()
            if self._memory and allocates:
                made = tree_leaves(results)
                event.self_cpu_memory_usage = sum(x.nbytes for x in made if x is not None)
            return results
        finally:
            self.end(event)


def is_recording() -> bool:
    return _active is not None


def stop_recording() -> None:
    if _active is not None:
        _active.stop()


def _stop_in_child() -> None:
    """Nobody could read a forked worker's events, which would only pile up."""
    global _switching
    _switching = threading.Lock()
    stop_recording()


_system.around_fork(after_in_child=_stop_in_child)


class record_function(contextlib.ContextDecorator):
    """Label a block or a function in profiles. `args` is only a hint, and is not recorded."""

    def __init__(self, name: str, args: str | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f"record_function: name must be a string, not {describe(name)}")
        self.name, self.args = name, args
        self._entries: list[tuple[Recorder, FunctionEvent] | None] = []

    def _recreate_cm(self) -> record_function:
        return record_function(self.name, self.args)  # Calls may overlap across threads.

    def __enter__(self) -> Self:
        recorder = _active
        self._entries.append(None if recorder is None else (recorder, recorder.begin(self.name)))
        return self

    def __exit__(self, *exception: object) -> None:
        if entry := self._entries.pop():
            entry[0].end(entry[1])
