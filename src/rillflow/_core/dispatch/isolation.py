"""Keeping a program's own code from running in the middle of a recording.

Python runs signal handlers and finalizers between any two bytecodes. One that used a tensor would
meet the recorder, and its exception would be taken for the composite's.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import gc
import signal
import threading
from collections.abc import Callable
from typing import TypeVar

from rillflow._core.modes import modes

R = TypeVar("R")

_SIGNALS = tuple(map(int, signal.valid_signals()))


def _may_run_a_handler() -> bool:
    """Ctrl-C's own handler does no harm. `signal.getsignal` would take twenty times as long."""
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = filter(callable, map(_signal.getsignal, _SIGNALS))
    return any(handler is not signal.default_int_handler for handler in handlers)


def _in_another_thread(function: Callable[[], R]) -> R | None:
    state, results, done = dict(vars(modes)), list[R](), threading.Lock()

    def run() -> None:
        try:
            vars(modes).update(state)
            results.append(function())
        finally:
            done.release()

    done.acquire()
    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:  # The system allows no more threads.
        return None
    done.acquire()
    return results[0] if results else None


def isolated(function: Callable[[], R]) -> R | None:
    """The result of a function that runs with no handler or collection in it, if that can be."""
    collects = gc.isenabled()
    try:
        if collects:  # If not, another thread may be about to turn it on again.
            gc.disable()
        return _in_another_thread(function) if _may_run_a_handler() else function()
    finally:
        if collects:
            gc.enable()
