"""How the failure of a rank reaches its launcher."""

from collections.abc import Callable
from typing import Any, TypeVar

__all__ = ["ChildFailedError", "record"]

_F = TypeVar("_F", bound=Callable[..., Any])


class ChildFailedError(Exception):
    """A job failed. The message names the rank that failed first, and says how."""


def record(fn: _F) -> _F:
    """The function itself: the launcher reports the error of a rank without a decorator's help."""
    return fn
