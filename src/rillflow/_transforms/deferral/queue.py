"""The queue of deferred calls. The process has one, which one thread at a time fills.

`layout_lock` guards it, since a flush must hold that anyway. Signal handlers and finalizers can
still run in the middle of a method; their calls are not deferred.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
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
                outputs, compiler = stretch.outputs(), self.compiler
                code = compiler and stretch.calls and compiler.code_for(stretch, outputs, reason)
                run = code or functools.partial(stretch.run_stepwise, list(outputs))
                with _HoldingCtrlC():
                    self.stretch, stretch.is_closed = Stretch(), True
                    stretch.finish(list(outputs.values()), run)
            except MemoryError as error:
                raise RuntimeError(f"compile: out of memory. {error}") from None
            finally:
                self._is_flushing = False
                gc.set_threshold(*thresholds)


class _HoldingCtrlC:
    """Keeps Ctrl-C for the end of a block, since half a stretch would leave tensors with no values.

    It uses `_signal`, as `signal` would take longer than a small stretch.
    """

    __slots__ = ("_caught", "_handler")

    def __enter__(self) -> None:
        self._caught: list[Any] = []
        is_main = threading.get_ident() == threading.main_thread().ident
        self._handler = _signal.getsignal(_signal.SIGINT) if is_main else None
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, lambda *arguments: self._caught.append(arguments))

    def __exit__(self, *exception: object) -> None:
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, self._handler)
            if self._caught:
                self._handler(*self._caught[0])


queue = Queue()
storages.on_access(queue.flush)
