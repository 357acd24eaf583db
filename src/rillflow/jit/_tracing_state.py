"""Whether code is being traced, and the trace's warning and error."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from rillflow._core.modes import modes


class TracerWarning(Warning):
    """For programs that filter it. No trace warns, since none is silently wrong."""


class TracingCheckError(RuntimeError):
    """A trace and its function give different results."""


class _State(threading.local):
    is_tracing = False


_state = _State()


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    before, _state.is_tracing = _state.is_tracing, True
    try:
        yield
    finally:
        _state.is_tracing = before


def is_tracing() -> bool:
    """Whether this thread runs a function's Python for `trace`, or for an export to ONNX."""
    return _state.is_tracing or getattr(modes.tracer, "target", None) == "onnx"
