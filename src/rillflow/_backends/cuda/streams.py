"""A queue of work on one GPU, with the memory and the libraries' handles that belong to it."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from rillflow._backends.cuda.memory import Pool, Usage
from rillflow._backends.cuda.runtime import cupy
from rillflow._core.modes import modes

T = TypeVar("T")


class Stream:
    """`native` is CuPy's stream, and `handle` the driver's."""

    def __init__(self, native: Any, usage: Usage) -> None:
        self.native, self.handle, self.gpu = native, native.ptr, usage.gpu
        self.pool = Pool(usage)
        self._resources: dict[Any, Any] = {}

    def mark(self) -> Any:
        """An event at the present end of its work."""
        return self.native.record(cupy().cuda.Event(disable_timing=True))

    def wait_for(self, other: Stream) -> None:
        self.native.wait_event(other.mark())

    def resource(self, create: Callable[[Stream], T]) -> T:
        """What `create(stream)` gave at its first call, such as a library's handle."""
        if (made := self._resources.get(create)) is None:
            made = self._resources.setdefault(create, create(self))
        return made

    def take_resources_like(self, other: Stream) -> None:
        for create in list(other._resources):
            self.resource(create)


class InFlight:
    """Keeps memory alive that another stream than its own, or a copy, may still be using."""

    def __init__(self) -> None:
        self._users: weakref.WeakKeyDictionary[Any, set[Stream]] = weakref.WeakKeyDictionary()
        self._abandoned: collections.deque[tuple[Any, set[Stream]]] = collections.deque()
        self._held: collections.deque[tuple[Any, Any]] = collections.deque()

    def hold(self, memory: Any, stream: Stream) -> None:
        """Until what is on the stream now has run."""
        self._held.append((memory, stream.mark()))
        self.release()

    def share(self, storage: Any, stream: Stream) -> None:
        """Hold a storage's array from the storage's death on."""
        if storage not in self._users:
            users = self._users[storage] = set[Stream]()
            weakref.finalize(storage, self._abandoned.append, (storage.array, users))
        self._users[storage].add(stream)
        self.release()

    def release(self, waits: bool = False) -> None:
        """Let go of what is no longer in use. Its GPU must be the current one."""
        if modes.capture is not None:  # Its events would join the graph.
            return
        with contextlib.suppress(IndexError):
            while True:
                array, users = self._abandoned.popleft()
                self._held += [(array, stream.mark()) for stream in users]
        with contextlib.suppress(IndexError):
            while (oldest := self._held.popleft())[1].done or waits:
                oldest[1].synchronize()
            self._held.appendleft(oldest)
