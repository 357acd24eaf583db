"""Stream capture and graphs, for the fake driver.

Nothing runs in a capture. A graph keeps only the edges that streams and events gave it, and each
launch runs its nodes in another order that those allow, as unlike the captured one as it can.
"""

from collections.abc import Callable
from typing import NamedTuple

import cupy as real

_UNSUPPORTED, _INVALIDATED, _UNMATCHED, _UNJOINED, _ISOLATION, _ILLEGAL = (
    900,
    901,
    903,
    904,
    905,
    401,
)

active = {}
"""The capture that each stream is in, by its handle."""
launched = []
"""Each graph that was launched, for tests to look at."""


class Node(NamedTuple):
    work: Callable
    stream: int
    after: frozenset


class Capture:
    def __init__(self, origin):
        self.origin, self.nodes, self.is_broken = origin, [], False
        self.ends = {origin: frozenset()}
        """The nodes that each stream's next one follows."""

    def fail(self, status):
        self.is_broken = True
        raise real.cuda.runtime.CUDARuntimeError(status)

    def add(self, stream, work):
        if self.is_broken:
            self.fail(_INVALIDATED)
        self.nodes.append(Node(work, stream, self.ends[stream]))
        self.ends[stream] = frozenset([len(self.nodes) - 1])


def refuse(stream=None):
    """For what waits for a stream or, by default, for the whole GPU."""
    for handle, capture in list(active.items()):
        if stream in (None, handle):
            capture.fail(_UNSUPPORTED)


def begin(stream):
    if not stream or stream in active:
        raise real.cuda.runtime.CUDARuntimeError(_ILLEGAL if stream else _UNSUPPORTED)
    active[stream] = Capture(stream)


def mark(stream):
    """What an event holds of a capture, if it is recorded in one."""
    return (active[stream], active[stream].ends[stream]) if stream in active else None


def wait(stream, marked):
    if marked is None:
        if stream in active:
            active[stream].fail(_ISOLATION)
        return
    capture, nodes = marked
    assert capture in active.values(), "the event's capture has ended"
    if not stream or active.setdefault(stream, capture) is not capture:
        capture.fail(_ISOLATION)
    capture.ends[stream] = capture.ends.get(stream, frozenset()) | nodes


def end(stream, enqueue):
    if (capture := active.get(stream)) is None:
        raise real.cuda.runtime.CUDARuntimeError(_ILLEGAL)
    if capture.origin != stream:
        capture.fail(_UNMATCHED)
    for handle in capture.ends:
        del active[handle]
    if capture.is_broken:
        capture.fail(_INVALIDATED)
    joined = set(capture.ends[stream])
    for i in reversed(range(len(capture.nodes))):
        if i not in joined:
            capture.fail(_UNJOINED)
        joined |= capture.nodes[i].after
    return Graph(capture.nodes, enqueue)


class Graph:
    def __init__(self, nodes, enqueue):
        self.nodes, self._enqueue, self._launches = nodes, enqueue, 0

    def launch(self, stream):
        refuse(stream.ptr)
        launched.append(self)
        self._enqueue(stream.ptr, self._run)

    def debug_dot_str(self, flags=0):
        edges = (f"{k} -> {i};" for i, node in enumerate(self.nodes) for k in node.after)
        return "\n".join(["digraph dot {", *edges, "}"])

    def _run(self):
        """One stream runs as late as it can, and otherwise the latest node that is ready."""
        nodes, streams = self.nodes, sorted({node.stream for node in self.nodes}, reverse=True)
        self._launches += 1
        starved = streams and streams[self._launches % len(streams)]
        waiting, done = set(range(len(nodes))), set()
        while waiting:
            ready = (i for i in waiting if nodes[i].after <= done)
            chosen = max(ready, key=lambda i: (nodes[i].stream != starved, i))
            nodes[chosen].work()
            waiting.remove(chosen)
            done.add(chosen)
