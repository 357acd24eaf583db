"""The side streams on which graphs are captured.

A stream has its own lanes, and the graphs that they capture run on that stream only. So the
libraries' workspaces, which belong to a lane, are never used twice at once.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from rillflow._backends.cuda import gpus
from rillflow._backends.cuda.graph import schedule
from rillflow._backends.cuda.graph.schedule import Turn
from rillflow._backends.cuda.graph.tasks import Run, Step
from rillflow._backends.cuda.runtime import cupy
from rillflow._backends.cuda.streams import Stream


class Lanes:
    """A resource of a stream. `lock` must be held to use them, and to launch their graphs."""

    def __init__(self, stream: Stream) -> None:
        self._usage, self._streams = gpus.used[stream.gpu]._backend.usage, list[Stream]()
        self._stuck: list[Stream] = []
        self.lock = threading.RLock()

    def _new_lane(self) -> Stream:
        return Stream(cupy().cuda.Stream(non_blocking=True), self._usage)

    def _lanes(self) -> list[Stream]:
        while len(self._streams) < schedule.LANES:
            self._streams.append(self._new_lane())
        return self._streams

    def _issue(
        self, steps: Sequence[Step], turns: Mapping[int, Turn], run: Run, events: dict[Any, Any]
    ) -> None:
        """The first lane forks into the others, and joins them, even after an error."""
        lanes, awaited = self._lanes(), {i for turn in turns.values() for i in turn.waits}
        sides = [lanes[i] for i in sorted({turn.lane for turn in turns.values()}) if i]
        events["fork"] = lanes[0].mark()
        try:
            for side in sides:
                side.native.wait_event(events["fork"])
            for i, (lane, waits) in turns.items():
                for other in waits:
                    lanes[lane].native.wait_event(events[other])
                steps[i](lanes[lane], run)
                if i in awaited:
                    events[i] = lanes[lane].mark()
        finally:
            for side in sides:
                events[side] = side.mark()
                lanes[0].native.wait_event(events[side])

    def _replace_stuck(self) -> None:
        """After a failed capture. Earlier graphs may still need a stuck lane's resources."""
        for i, lane in enumerate(self._streams):
            with contextlib.suppress(RuntimeError):
                if not lane.native.is_capturing():
                    continue
            self._streams[i] = self._new_lane()
            self._streams[i].take_resources_like(lane)
            self._stuck.append(lane)

    def run(
        self, stream: Stream, steps: Sequence[Step], turns: Mapping[int, Turn], run: Run
    ) -> None:
        """Run steps as a capture would issue them, so that the libraries set themselves up."""
        first = self._lanes()[0]
        first.wait_for(stream)
        try:
            self._issue(steps, turns, run, {})
        finally:
            stream.wait_for(first)

    def capture(self, steps: Sequence[Step], turns: Mapping[int, Turn], run: Run) -> Any:
        """CuPy's graph of steps, none of which runs now."""
        first, events = self._lanes()[0].native, dict[Any, Any]()
        first.begin_capture()
        try:
            self._issue(steps, turns, run, events)
        except BaseException:
            with contextlib.suppress(RuntimeError):
                first.end_capture()
            self._replace_stuck()
            raise
        return first.end_capture()
