"""The queue of deferred calls. The process has one, which one thread at a time fills.

`layout_lock` guards it, since a flush must hold that anyway. Signal handlers and finalizers can
still run in the middle of a method; their calls are not deferred.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from rillflow._codegen.methods import allocator
from rillflow._core.dispatch.call import Call
from rillflow._core.modes import modes
from rillflow._core.storage import UNDECIDED, Storage, layout_lock
from rillflow._transforms.deferral import storages
from rillflow._transforms.deferral.storages import Claimed, Pending
from rillflow._transforms.deferral.stretch import Stretch, Window

MOST_STEPS = 8192
MOST_HELD_BYTES = 2**28
"""Inputs stay alive until the flush, where eager mode might have freed them."""

Run = Callable[[], Sequence[np.ndarray]]

_new_pending = allocator(Pending)


class Compiler(Protocol):
    immediate_calls: int
    """How many kernels ran at once."""

    def code_for(self, stretch: Stretch, outputs: dict[int, Storage], reason: str) -> Run | None:
        """What computes a stretch's outputs, or None to run it step by step."""


class _Refused(Exception):
    """A call cannot join the stretch. With a reason, it can join the next one."""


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
                return self._add(call, operands, targets)
            except _Refused as refusal:
                if not refusal.args:
                    return None
                reason = refusal.args[0]
            finally:
                self._is_adding = False
            is_alone = not self.stretch.steps
            self.flush(reason)
            return None if is_alone else self.add(call, operands, targets)

    def _add(
        self, call: Call, operands: Sequence[Any], targets: Sequence[Window]
    ) -> Sequence[Storage]:
        stretch, places, numbers = self.stretch, list[Any](), []
        if not stretch.steps:
            stretch.is_inference = not modes.grad and modes.backward is None
        elif len(stretch.steps) >= MOST_STEPS or stretch.held_bytes > MOST_HELD_BYTES:
            raise _Refused("the graph is full")
        for x in operands:
            if type(x) is tuple:
                if type(storage := x[1]) is Pending:
                    places.append((storage.number, x[2]))
                else:
                    places.append(_input(stretch, x))
                continue
            places.append(None)
            if x is not None:
                if type(x) is int and not -(2**63) <= x < 2**63:  # Its kernel may refuse it.
                    raise _Refused
                numbers.append(x)
        made, references, written = [], [], ()
        if targets:
            written = tuple([(_target(stretch, x), x[0].strides) for x in targets])
        else:
            for number, spec in enumerate(call.results, len(stretch.results)):
                made.append(result := _new_pending())
                result.number, result.spec, result.layout = number, spec, UNDECIDED
                result.exported, result.writes = False, 0
                references.append(weakref.ref(result))
        step = [(call, tuple(places), written)]
        if stretch is not self.stretch:  # A handler flushed it. None can run from here on.
            stretch.release()
            raise _Refused
        stretch.steps += step
        stretch.results += references
        stretch.numbers += numbers
        return made

    def flush(self, reason: str) -> None:
        """Run the deferred calls. If compiling them is interrupted, they stay deferred."""
        with layout_lock:
            stretch = self.stretch
            if self._is_flushing or not (stretch.steps or stretch.claims):
                return
            try:
                self._is_flushing = True
                outputs, compiler = stretch.outputs(), self.compiler
                code = compiler and stretch.steps and compiler.code_for(stretch, outputs, reason)
                run = code or functools.partial(stretch.run_stepwise, list(outputs))
                with _HoldingCtrlC():
                    self.stretch = Stretch()
                    stretch.finish(list(outputs.values()), run)
            except MemoryError as error:
                raise RuntimeError(f"compile: out of memory. {error}") from None
            finally:
                self._is_flushing = False


def _input(stretch: Stretch, window: Window) -> int:
    if (number := stretch.inputs.get(window)) is not None:
        return number
    spec, storage, _ = window
    if storage.exported or type(storage) not in (Storage, Claimed):
        raise _Refused  # NumPy or another process could use it unseen.
    if storage in stretch.written:
        raise _Refused("written memory is used through another view")
    stretch.claims[storage] = stretch.claims.get(storage, 0) + 1
    storage.__class__ = Claimed
    stretch.held_bytes += spec.numel * spec.dtype.itemsize
    number = stretch.inputs[window] = len(stretch.inputs)
    return number


def _target(stretch: Stretch, window: Window) -> Any:
    if type(storage := window[1]) is Pending:
        return storage.number, window[2]
    number = _input(stretch, window)
    if stretch.claims[storage] > 1:
        raise _Refused("memory is written that was read through another view")
    stretch.written.add(storage)
    return number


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
