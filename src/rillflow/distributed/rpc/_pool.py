"""Threads that start as they are needed, and that do not keep a process from ending."""

from __future__ import annotations

import collections
import logging
import threading
from collections.abc import Callable

_IDLE_SECONDS = 10.0


class Pool:
    """Tasks start in the order in which they came, at most `limit` at once."""

    def __init__(self, name: str, limit: float, on_done: Callable[[], None]) -> None:
        self._name, self._limit, self._on_done = name, limit, on_done
        self._tasks: collections.deque[Callable[[], object]] = collections.deque()
        self._changed = threading.Condition()
        self._threads: set[threading.Thread] = set()
        self._is_closed = False
        self.unfinished = 0

    def submit(self, task: Callable[[], object]) -> None:
        with self._changed:
            self._tasks.append(task)
            self.unfinished += 1
            if len(self._threads) < min(self.unfinished, self._limit):
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._threads.add(thread)
            else:
                self._changed.notify()

    def has_current_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._tasks or self._is_closed, _IDLE_SECONDS)
                if not self._tasks:
                    return self._threads.discard(threading.current_thread())
                task = self._tasks.popleft()
            try:
                task()
            except BaseException:
                logging.getLogger("rillflow.rpc").exception("a task of RPC failed")
            del task
            with self._changed:
                self.unfinished -= 1
            self._on_done()

    def close(self) -> None:
        """Threads end as soon as no task is left."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
