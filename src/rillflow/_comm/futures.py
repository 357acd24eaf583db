"""A value that will be there later."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from rillflow import _lazy
from rillflow._core.checks import describe

T = TypeVar("T")
S = TypeVar("S")


class Future(Generic[T]):
    """A value or an exception, which some thread sets once. `devices` is only a hint.

    >>> first = flow.futures.Future()
    >>> second = first.then(lambda done: done.value() + 1)
    >>> first.set_result(1)
    >>> second.wait()
    2
    """

    def __init__(self, *, devices: object = None) -> None:
        self._lock, self._done = threading.Lock(), threading.Event()
        self._callbacks: list[Callable[[Future[T]], object]] = []
        self._value: Any = None
        self._error: BaseException | None = None

    def done(self) -> bool:
        """Whether it has its value or its exception."""
        return self._done.is_set()

    def wait(self) -> T:
        """Block until it is done, and give its `value`."""
        self._done.wait()
        try:
            return self.value()
        finally:
            del self  # As in `value`.

    def value(self) -> T:
        """The value of one that is done. If it has an exception, that is raised."""
        if not self.done():
            raise RuntimeError("value: the future must be done; call wait()")
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            del self  # The traceback would close a cycle, which keeps the callers' variables.

    def then(self, callback: Callable[[Future[T]], S]) -> Future[S]:
        """The future of what `callback` returns or raises, given this one once it is done."""
        following: Future[S] = Future()
        self.add_done_callback(lambda done: following._settle_by(lambda: callback(done)))
        return following

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Call a function with this future once it is done. An exception of its own is logged."""
        with self._lock:
            if not self.done():
                return self._callbacks.append(callback)
        self._call(callback)

    def set_result(self, result: T) -> None:
        """Give it its value, and run its callbacks in this thread."""
        self._settle(result, None)

    def set_exception(self, result: Exception) -> None:
        """Have `wait` and `value` raise an exception, and run the callbacks in this thread."""
        if not isinstance(result, Exception):
            raise TypeError(f"set_exception: result must be an exception, not {describe(result)}")
        self._settle(None, result)

    def _settle_by(self, compute: Callable[[], T]) -> None:
        try:
            value = compute()
        except BaseException as error:
            self._settle(None, error)
            if not isinstance(error, Exception):
                raise
        else:
            self._settle(value, None)

    def _settle(self, value: Any, error: BaseException | None) -> None:
        with self._lock:
            if self.done():
                raise RuntimeError("a future can be set only once, and this one is done")
            self._value, self._error = value, error
            self._done.set()
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            self._call(callback)

    def _call(self, callback: Callable[[Future[T]], object]) -> None:
        try:
            callback(self)
        except Exception:
            logger = _lazy.module("logging").getLogger("rillflow.futures")
            logger.exception("a future's callback failed")
