"""The fake driver's streams. While `is_lazy`, work runs as late as the program's waits allow.

So a missing wait, or memory that is reused too early, gives a wrong value.
"""

import collections
import threading

is_lazy = False
when_idle = []
"""Functions to call once no work is left."""

_lock = threading.RLock()
_queues = {}  # By GPU and handle, the one that was given work last at the end.


class _Queue:
    def __init__(self):
        self.work, self.done = collections.deque(), 0


class Mark:
    """The present end of a stream."""

    def __init__(self, gpu, stream):
        with _lock:
            self._queue = queue = _queues.get((gpu, stream), _Queue())
            self._count, self._queries = queue.done + len(queue.work), 0

    def reach(self):
        with _lock:
            while (queue := self._queue).done < self._count:
                queue.done += 1
                queue.work.popleft()()

    def query(self):
        """A program that keeps asking sees the work end."""
        self._queries += 1
        if self._queries > 20:
            self.reach()
        return self._queue.done >= self._count


def put(gpu, stream, work):
    if not is_lazy:
        return work()
    with _lock:
        queue = _queues[gpu, stream] = _queues.pop((gpu, stream), None) or _Queue()
        queue.work.append(work)


def finish(gpu=None, stream=None):
    """Wait for a stream, for a GPU or for all."""
    with _lock:
        for key in reversed(list(_queues)):
            if gpu in (None, key[0]) and stream in (None, key[1]):
                Mark(*key).reach()
        while when_idle and not any(x.work for x in _queues.values()):
            when_idle.pop()()
