"""One call of a compiled function, or one backward pass through its results."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import numpy as np

from rillflow import _system
from rillflow._backends.cpu.runtime import pool
from rillflow._core.autograd import engine
from rillflow._core.autograd.graph import Node, now
from rillflow._core.callers import user_line
from rillflow._core.modes import modes, switched
from rillflow._core.storage import Storage
from rillflow._transforms.deferral import calls  # noqa: F401
from rillflow._transforms.deferral.queue import Run, queue
from rillflow._transforms.deferral.stretch import Stretch
from rillflow.compiler import _report
from rillflow.compiler._budget import Account, Budget
from rillflow.compiler._code import Code, Entry, cache
from rillflow.compiler._stance import current_stance

R = TypeVar("R")

_MOST_MISSES, _MOST_RECORDED = 8, 1024
_SPIN_NANOSECONDS = 25_000_000
"""A large model's Python takes about this long, during which no kernel runs."""


class _Session(Account):
    """It implements the queue's `Compiler`."""

    __slots__ = ("_budget", "_may_compile", "_thread", "refused_at")

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self._budget, self._thread = budget, threading.get_ident()
        is_frozen = current_stance() in ("eager_on_recompile", "fail_on_recompile")
        self._may_compile = not is_frozen
        self.refused_at: str | None = None
        """Where a stretch first found no code, under the stance that makes that an error."""

    def code_for(self, stretch: Stretch, outputs: dict[int, Storage], reason: str) -> Run | None:
        self.stretches += 1
        self.inputs += len(stretch.inputs)
        self.deferred_calls += stretch.calls
        code = run = None
        if threading.get_ident() != self._thread:
            self._may_compile = False  # This stretch and the next are cut at a random place.
            reason = "another thread needs a value"
        else:
            arrays = stretch.arrays()
            entry = cache.entry(stretch, arrays)
            code = entry.find(outputs.keys()) or self._compile(entry, stretch, outputs, arrays)
            if code is not None and not code.is_worse:
                run = code.bound(stretch, outputs.keys(), arrays)
                self.saved_bytes += code.saved_bytes
                self.saved_time += code.saved_time
                self.launch_time += code.launch_time
            self.eager_bytes += code.eager_bytes if code else stretch.held_bytes
            if self.is_hopeless and not _report.reports:
                modes.queue = None
        if run is None:
            self.stepwise_calls += stretch.calls
        if _report.reports:
            _report.note_graph(code.program if code and run else None, stretch.calls, reason)
        return run

    def _compile(
        self, entry: Entry, stretch: Stretch, outputs: Collection[int], arrays: list[np.ndarray]
    ) -> Code | None:
        if current_stance() == "fail_on_recompile" and not entry.has_failed:
            self.refused_at = self.refused_at or user_line()
        if entry.has_failed or not (
            self._may_compile and self._budget.allows(hash(entry.key), self)
        ):
            return None
        self.compiled += 1
        try:
            code = Code(stretch, list(outputs), arrays, entry.hoists and stretch.is_inference)
        except Exception as error:  # The fault is ours, and the program can do without.
            entry.has_failed = True
            cache.store(entry)
            message = f"compile: a graph that ends at {user_line()} stays uncompiled: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return None
        entry.versions.append(code)
        cache.store(entry)
        return code


class _Turn:
    """Held by the thread that defers. Others run eagerly meanwhile."""

    lock = threading.RLock()


def _after_fork() -> None:
    """A worker that a compiled function starts never returns from it."""
    _Turn.lock, queue.compiler = threading.RLock(), None
    if modes.queue is not None:
        modes.queue = modes.on_graph_break = None


_system.around_fork(after_in_child=_after_fork)


def deferring(budget: Budget, function: Callable[..., R], args: Any, kwargs: dict[str, Any]) -> R:
    """Call a function with its kernels deferred. All have run when it returns or raises."""
    turn, has_turn = _Turn.lock, True  # Ctrl-C can come between `acquire` and its assignment.
    try:
        if has_turn := turn.acquire(blocking=False):
            return _deferred(budget, function, args, kwargs)
    finally:
        try:
            if has_turn:
                turn.release()
        except RuntimeError:  # It came before the turn was ours.
            pass
    return function(*args, **kwargs)


def _deferred(budget: Budget, function: Callable[..., R], args: Any, kwargs: dict[str, Any]) -> R:
    session, outer = _Session(budget), queue.compiler
    try:
        queue.compiler = session
        pool.spin_longer(_SPIN_NANOSECONDS)
        with switched(queue=queue):
            result = function(*args, **kwargs)
            queue.flush("the function returns")
    finally:
        try:
            queue.compiler = None
            if modes.queue is not None:  # Ctrl-C came as the mode was switched.
                modes.queue = None
            queue.flush("the function raises")
        finally:
            queue.compiler = outer
            pool.spin_longer(0)
        if current_stance() != "fail_on_recompile":
            budget.settle(session, (*args, *kwargs.values()))
    if session.refused_at is not None:
        raise RuntimeError(
            f"compile: the graph that ends at {session.refused_at} is new, and the stance is"
            " 'fail_on_recompile'"
        )
    return result


class _Recorded:
    """The span of autograd's nodes that a compiled function has recorded lately."""

    def __init__(self, first: int) -> None:
        self.first, self.last, self.misses = first, first, 0


_recorded: dict[Budget, _Recorded] = {}


def compile_backward(budget: Budget, since: int) -> None:
    """Have passes through the nodes that were recorded since a moment run deferred too."""
    if (last := now()) > since + 1:
        span = _recorded.setdefault(budget, _Recorded(since))
        span.last, span.misses = last, 0
        if len(_recorded) > _MOST_RECORDED:  # Only a backward pass drops them otherwise.
            _recorded.pop(next(iter(_recorded.copy())), None)
        engine.register_runner(_run_backward)


def _budget_for(nodes: Iterable[Node]) -> Budget | None:
    sequences, found = [node.sequence for node in nodes if node.edges], None
    for budget, span in _recorded.copy().items():
        if any(span.first < sequence < span.last for sequence in sequences):
            found, span.misses = found or budget, 0
        else:
            span.misses += 1
            if span.misses > _MOST_MISSES:
                _recorded.pop(budget, None)
    if not _recorded:
        engine.register_runner(None)
    return found


def _run_backward(nodes: Iterable[Node], run: Callable[..., None], *arguments: Any) -> None:
    is_free = modes.backward is None and may_defer()
    budget = _budget_for(nodes) if is_free else None
    if budget is None or next(budget.skips, False) or budget.is_paused(()):
        run(*arguments)
    else:
        deferring(budget, run, arguments, {})


def may_defer() -> bool:
    """Anomaly detection and observers see every call, and a tracer or a capture takes them."""
    is_taken = modes.queue is not None or modes.tracer is not None or modes.anomaly
    return not (is_taken or modes.observers or modes.capture) and current_stance() != "force_eager"
