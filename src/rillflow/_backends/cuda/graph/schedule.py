"""Sharing tasks out among lanes, which are streams, and planning their memory.

The longest chain of dependent tasks gets the first lane to itself. The others, such as weights'
gradients, copies and updates, run beside it. Each lane keeps the program's order, and waits for
another only where it must.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rillflow._backends.cuda.commands import Launch
from rillflow._backends.cuda.graph.binding import Action, PythonCall, Task
from rillflow._graph.memory import Buffer, plan_memory

LANES = 4
BUFFER_ALIGNMENT = 256
_FEWEST_TASKS = 4
"""Fewer are issued as quickly as a graph is."""

# Estimates, in microseconds. They decide only where a task runs.
BYTES_PER_MICROSECOND = 2e6
_LAUNCH, _LIBRARY_CALL, _CHANGE_OF_LANE = 2.5, 6.0, 1.5

_SLACK_BYTES = 256 << 20
"""A side lane's buffer is set aside while so much more is allocated, lest its reuse hold one up."""


class Turn(NamedTuple):
    """When a task runs: on its lane, after some earlier tasks of other lanes."""

    lane: int
    waits: list[int]


def duration(task: Task) -> float:
    moving = task.nbytes / BYTES_PER_MICROSECOND
    return _LAUNCH + moving if type(task.command) is Launch else _LIBRARY_CALL + 3 * moving


def _is_capturable(action: Action) -> bool:
    return isinstance(action, Task) and action.can_be_captured


def _dependencies(tasks: Sequence[Task]) -> list[set[int]]:
    """A read follows the last write, and a write also the reads since."""
    writers: dict[Buffer, int] = {}
    readers: dict[Buffer, list[int]] = collections.defaultdict(list)
    found = []
    for i, task in enumerate(tasks):
        earlier = {writers[x] for x in task.reads if x in writers}
        for x in task.writes:
            earlier.update(readers.pop(x, ()))
            writers[x] = i
        for x in task.reads - task.writes:
            readers[x].append(i)
        found.append(earlier)
    return found


def _lanes(tasks: Sequence[Task], dependencies: Sequence[set[int]]) -> list[int]:
    durations, ends = list(map(duration, tasks)), list[float]()
    for took, earlier in zip(durations, dependencies, strict=True):
        ends.append(took + max((ends[i] for i in earlier), default=0))
    longest, candidates = set[int](), set(range(len(tasks)))
    while candidates:
        longest.add(last := max(candidates, key=lambda i: (ends[i], i)))
        candidates = dependencies[last]
    lanes, free = list[int](), [0.0] * LANES
    for task, earlier in enumerate(dependencies):
        choices = []
        for lane in [0] if task in longest or LANES == 1 else range(1, LANES):
            ready = (ends[i] + _CHANGE_OF_LANE * (lanes[i] != lane) for i in earlier)
            choices.append((max(free[lane], *ready, 0), -free[lane], lane))
        start, _, lane = min(choices)
        free[lane] = ends[task] = start + durations[task]
        lanes.append(lane)
    return lanes


class Schedule:
    """A turn for each action, and an offset for each buffer in the arena.

    `stretches` are the spans of actions that are worth capturing. Each starts and ends on one lane.
    """

    def __init__(self, actions: Sequence[Action]) -> None:
        self.stretches: list[range] = []
        self._lanes, self._earlier = [0] * len(actions), [set[int]() for _ in actions]
        for fits, group in itertools.groupby(enumerate(actions), lambda x: _is_capturable(x[1])):
            positions, tasks = zip(*group, strict=True)
            if fits and len(tasks) >= _FEWEST_TASKS:
                self.stretches.append(span := range(positions[0], positions[-1] + 1))
                dependencies = _dependencies(tasks)
                self._lanes[span.start : span.stop] = _lanes(tasks, dependencies)
                for i, earlier in zip(span, dependencies, strict=True):
                    self._earlier[i] = {span[k] for k in earlier}
        self.arena_bytes = self._plan_memory(actions)
        self.turns = {i: turn for span in self.stretches for i, turn in self._turns(span).items()}

    def _plan_memory(self, actions: Sequence[Action]) -> int:
        """A buffer's first use follows all uses of the earlier ones in its place."""
        uses: dict[Buffer, list[int]] = collections.defaultdict(list)
        for i, action in enumerate(actions):
            is_call = isinstance(action, PythonCall)
            for x in [view.buffer for view in action.views.values()] if is_call else action.reads:  # type: ignore[union-attr]
                if x.is_in_arena:
                    uses[x].append(i)
        buffers = sorted(uses, key=lambda x: (uses[x][0], x.nbytes, uses[x][-1]))
        last_uses = np.full((len(buffers), LANES), -1)
        new_bytes = np.zeros(len(actions), np.int64)
        for x in buffers:
            new_bytes[uses[x][0]] += x.nbytes
        allocated, now = new_bytes.cumsum(), np.arange(len(actions))
        is_aside = np.array(self._lanes) > 0
        since = np.where(is_aside, allocated.searchsorted(allocated - _SLACK_BYTES), now)
        until = np.where(
            is_aside, allocated.searchsorted(allocated + _SLACK_BYTES, "right") - 1, now
        )
        for x, by_lane in zip(buffers, last_uses, strict=True):
            x.first, x.last = int(since[uses[x][0]]), int(until[uses[x]].max())
            for i in uses[x]:
                by_lane[self._lanes[i]] = i
        size = plan_memory(buffers, BUFFER_ALIGNMENT)
        starts = np.array([x.offset for x in buffers])
        ends = starts + [x.nbytes for x in buffers]
        for k, x in enumerate(buffers):
            overlapping = (starts[:k] < ends[k]) & (ends[:k] > starts[k])
            before = last_uses[:k][overlapping].max(axis=0, initial=-1)
            self._earlier[uses[x][0]].update(before.tolist())
        return size

    def _turns(self, span: range) -> dict[int, Turn]:
        """A clock has each lane's latest task that is known to have ended."""
        turns, clocks = {}, dict[int, list[int]]()
        current = [[span.start - 1] * LANES for _ in range(LANES)]
        for i in span:
            clock, waits = current[lane := self._lanes[i]], []
            for other in sorted(self._earlier[i], reverse=True):
                if other > clock[self._lanes[other]]:
                    waits.append(other)
                    clock[:] = map(max, clock, clocks[other])
            clock[lane] = i
            turns[i], clocks[i] = Turn(lane, waits), clock.copy()
        return turns
