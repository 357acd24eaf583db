"""Whether a compiled function is running, which libraries ask in order to choose a path.

The stack knows. So a call that runs eagerly gives the same answer, and pays nothing to set a mode.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_marks: dict[int, bool] = {}
"""By the id of a function's code, which is slow to hash."""


def marked(function: F, is_compiled: bool) -> F:
    """Have all that a function calls count as compiled, or as not."""
    _marks[id(function.__code__)] = is_compiled
    return function


def is_in_compiled_function() -> bool:
    frame: FrameType | None = sys._getframe() if _marks else None
    while frame is not None:
        if (mark := _marks.get(id(frame.f_code))) is not None:
            return mark
        frame = frame.f_back
    return False


def as_called_here(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, for a later call that must get the answer that one would get now."""

    def compiled(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def eager(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    if not _marks:
        return function
    return marked(compiled, True) if is_in_compiled_function() else marked(eager, False)
