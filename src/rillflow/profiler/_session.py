"""Which steps of a loop are recorded, and who is handed the result."""

from __future__ import annotations

import enum
import json
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from rillflow._core.checks import describe
from rillflow.profiler._events import EventList, FunctionEvent
from rillflow.profiler._recorder import Recorder


class ProfilerActivity(enum.Enum):
    """Where to look for work. All of it is on the CPU, so the others have no events."""

    CPU = 0
    XPU = 1
    CUDA = 2


class ProfilerAction(enum.Enum):
    """What a schedule asks of a step. `RECORD_AND_SAVE` ends a cycle."""

    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


def supported_activities() -> set[ProfilerActivity]:
    """The activities that have events."""
    return {ProfilerActivity.CPU}


def schedule(
    *,
    wait: int,
    warmup: int,
    active: int,
    repeat: int = 0,
    skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Callable[[int], ProfilerAction]:
    """After `skip_first` steps, cycles that record their last `active` steps.

    There are `repeat` cycles, or no end of them for 0. With `skip_first_wait`, the first one does
    not wait.

    >>> plan = flow.profiler.schedule(wait=1, warmup=1, active=2, repeat=1)
    >>> [plan(step).name for step in range(5)]
    ['NONE', 'WARMUP', 'RECORD', 'RECORD_AND_SAVE', 'NONE']
    """
    counts = {
        "wait": wait, "warmup": warmup, "active": active, "repeat": repeat,
        "skip_first": skip_first,
    }  # fmt: skip
    for name, count in counts.items():
        if not isinstance(count, int):
            raise TypeError(f"schedule: {name} must be an integer, not {describe(count)}")
        if count < (least := int(name == "active")):
            raise ValueError(f"schedule: {name} must be at least {least}, got {count}")
    length = wait + warmup + active

    def action(step: int) -> ProfilerAction:
        cycle, place = divmod(step - skip_first + (wait if skip_first_wait else 0), length)
        if step < skip_first or 0 < repeat <= cycle or place < wait:
            return ProfilerAction.NONE
        if place < wait + warmup:
            return ProfilerAction.WARMUP
        return ProfilerAction.RECORD if place < length - 1 else ProfilerAction.RECORD_AND_SAVE

    return action


def tensorboard_trace_handler(
    dir_name: str | os.PathLike[str], worker_name: str | None = None, use_gzip: bool = False
) -> Callable[[profile], None]:
    """An `on_trace_ready` that writes each cycle's Chrome trace to a new file in a folder."""

    def write(prof: profile) -> None:
        Path(dir_name).mkdir(parents=True, exist_ok=True)
        name = f"{worker_name or os.getpid()}.{time.time_ns()}.pt.trace.json{'.gz' * use_gzip}"
        prof.export_chrome_trace(Path(dir_name, name))

    return write


class profile:
    """Record the primitives, backward nodes, graphs and labels that run in a block, in all threads.

    `record_shapes` notes their inputs' shapes, and `profile_memory` the bytes of their results.
    With a `schedule`, call `step` after each step of the loop. `on_trace_ready` is given the
    profile after each cycle, and `acc_events` keeps the events of earlier cycles. Stacks,
    modules and counts of arithmetic are not recorded, and asking for them raises.

    >>> with flow.profiler.profile(record_shapes=True) as prof:
    ...     y = flow.ones(2, 3).exp()
    >>> prof.events()[-1].name, prof.events()[-1].input_shapes
    ('exp', [[2, 3]])
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[profile], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        acc_events: bool = False,
    ) -> None:
        lacking = {"with_stack": with_stack, "with_flops": with_flops, "with_modules": with_modules}
        if asked := [name for name, wanted in lacking.items() if wanted]:
            raise NotImplementedError(f"profile: {asked[0]} is not supported; leave it out")
        self.activities = supported_activities() if activities is None else set(activities)
        if ProfilerActivity.CPU not in self.activities:
            raise ValueError(
                f"profile: activities must include ProfilerActivity.CPU, got {self.activities}"
            )
        for name, function in ("schedule", schedule), ("on_trace_ready", on_trace_ready):
            if not (function is None or callable(function)):
                raise TypeError(f"profile: {name} must be callable, not {describe(function)}")
        self.schedule, self.on_trace_ready = schedule, on_trace_ready
        self.record_shapes, self.profile_memory = record_shapes, profile_memory
        self.acc_events = acc_events
        self.step_num, self.current_action = 0, ProfilerAction.NONE
        self._is_started = False
        self._recorder: Recorder | None = None
        self._step_label: FunctionEvent | None = None
        self._events: EventList | None = None
        self._metadata: dict[str, object] = {}

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        """Begin, as on entering a `with` block."""
        if self._is_started:
            raise RuntimeError("profile: it has already started")
        self._begin_step()
        self._is_started = True

    def stop(self) -> None:
        """End, and hand what is left to `on_trace_ready`."""
        self._is_started = False
        self._end_cycle()

    def step(self) -> None:
        """Tell the schedule that the next step begins."""
        if not self._is_started:
            raise RuntimeError("profile: step() belongs between start() and stop()")
        if self._recorder and self._step_label:
            self._recorder.end(self._step_label)
        self.step_num += 1
        if self.current_action is ProfilerAction.RECORD_AND_SAVE:
            self._end_cycle()
        self._begin_step()

    def _begin_step(self) -> None:
        action = self.schedule(self.step_num) if self.schedule else ProfilerAction.RECORD
        if not isinstance(action, ProfilerAction):
            raise TypeError(f"profile: schedule must give a ProfilerAction, not {describe(action)}")
        self.current_action = action
        if action in (ProfilerAction.NONE, ProfilerAction.WARMUP):
            self._end_cycle()
            return
        if self._recorder is None:
            recorder = Recorder(self.record_shapes, self.profile_memory)
            recorder.start()
            self._recorder = recorder
        if self.schedule:
            self._step_label = self._recorder.begin(f"ProfilerStep#{self.step_num}")

    def _end_cycle(self) -> None:
        recorder, self._recorder, self._step_label = self._recorder, None, None
        if recorder is not None:
            recorder.stop()
            earlier = self._events if self.acc_events and self._events else []
            self._events = EventList(earlier + recorder.events)
            if self.on_trace_ready is not None:
                self.on_trace_ready(self)

    def events(self) -> EventList:
        """The events of the last cycle that ended."""
        if self._events is None:
            raise RuntimeError(
                "profile: nothing is recorded yet; leave the `with` block first,"
                " and run enough steps to reach the schedule's active ones"
            )
        return self._events

    def key_averages(self, group_by_input_shape: bool = False) -> EventList:
        """The events, summed by name, or by name and shapes. Print their `table()`."""
        return self.events().key_averages(group_by_input_shape)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write JSON for Perfetto or `chrome://tracing`; compressed, if `path` ends in `.gz`."""
        self.events()._write_trace(path, self._metadata)

    def add_metadata(self, key: str, value: str) -> None:
        """Put a text under `key` in the traces that are written from now on."""
        self._metadata[key] = value

    def add_metadata_json(self, key: str, value: str) -> None:
        """Like `add_metadata`, for a value that is given as JSON."""
        self._metadata[key] = json.loads(value)
