"""The queue of deferred calls. The process has one, which one thread at a time fills.

`layout_lock` guards it, since a flush must hold that anyway. Signal handlers and finalizers can
still run in the middle of a method; their calls are not deferred.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from rillflow._core.dispatch.call import Call
from rillflow._core.storage import Storage, layout_lock
from rillflow._transforms.deferral import storages
from rillflow._transforms.deferral.stretch import Refused, Stretch, Window

Run = Callable[[], Sequence[np.ndarray]]

_CTRL_C = (_signal.SIGINT,)
_NOTICES = [
    getattr(_signal, name)
    for name in ("SIGALRM", "SIGHUP", "SIGTERM", "SIGUSR1", "SIGUSR2")
    if hasattr(_signal, name)
]
"""Their handlers save checkpoints or raise timeouts, so they wait for the compiler too."""


class Compiler(Protocol):
    immediate_calls: int
    """How many kernels ran at once."""

    def code_for(self, stretch: Stretch, outputs: dict[int, Storage], reason: str) -> Run | None:
        """What computes a stretch's outputs, or None to run it step by step."""


class Queue:
    def __init__(self) -> None:
        self.stretch = Stretch()
        self.compiler: Compiler | None = None
        self._is_adding = self._is_flushing = False

    def add(
        self, call: Call, operands: Sequence[Any], targets: Sequence[Window]
    ) -> Sequence[Storage] | None:
        """Defer a call, and give its new results; or give None if it must run now."""
        with layout_lock:
            if self._is_adding or self._is_flushing:
                return None
            try:
                self._is_adding = True
                return self.stretch.add(call, operands, targets)
            except Refused as refusal:
                if not (refusal.args and self.stretch.calls):
                    return None
                reason = refusal.args[0]
            finally:
                self._is_adding = False
            self.flush(reason)
            return self.add(call, operands, targets)

    def flush(self, reason: str) -> None:
        """Run the deferred calls. If compiling them is interrupted, they stay deferred."""
        with layout_lock:
            stretch = self.stretch
            if self._is_flushing or not (stretch.calls or stretch.inputs):
                return
            thresholds = gc.get_threshold()
            try:
                gc.set_threshold(0)  # A finalizer would find tensors with no values yet.
                self._is_flushing = True
                with _Holding(_NOTICES):
                    self._run(stretch, reason)
            except MemoryError as error:
                raise RuntimeError(f"compile: out of memory. {error}") from None
            finally:
                self._is_flushing = False
                gc.set_threshold(*thresholds)

    def _run(self, stretch: Stretch, reason: str) -> None:
        outputs, compiler = stretch.outputs(), self.compiler
        code = compiler and stretch.calls and compiler.code_for(stretch, outputs, reason)
        run = code or functools.partial(stretch.run_stepwise, list(outputs))
        with _Holding(_CTRL_C):
            self.stretch, stretch.is_closed = Stretch(), True
            stretch.finish(list(outputs.values()), run)


class _Holding:
    """Keeps signals for the end of a block, since half a stretch leaves tensors with no values.

    It uses `_signal`, as `signal` would take longer than a small stretch.
    """

    __slots__ = ("_caught", "_handlers", "_numbers")

    def __init__(self, numbers: Sequence[int]) -> None:
        self._numbers = numbers if threading.get_ident() == threading.main_thread().ident else ()
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._caught: list[tuple[int, Any]] | None = None

    def __enter__(self) -> None:
        for number in self._numbers:
            if callable(handler := _signal.getsignal(number)):
                self._handlers[number] = handler
                _signal.signal(number, self._catch)
        self._caught = []

    def _catch(self, number: int, frame: Any) -> None:
        if self._caught is None:
            self._handlers[number](number, frame)
        else:
            self._caught.append((number, frame))

    def __exit__(self, *exception: object) -> None:
        caught, self._caught = self._caught, None
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        if caught:
            with contextlib.ExitStack() as stack:  # Each runs, even if another raises.
                for number, frame in reversed(caught):
                    stack.callback(self._handlers[number], number, frame)


def holding_signals() -> _Holding:
    """A block for whose end Ctrl-C and the handlers that save checkpoints wait."""
    return _Holding((*_CTRL_C, *_NOTICES))


queue = Queue()
storages.on_access(queue.flush)
