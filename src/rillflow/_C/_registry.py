"""The functions that `_C` has of its own, since no public one has their name and arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rillflow._core.dispatch.errors import FAILURES, explain

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}


def low_level(function: F, name: str | None = None) -> F:
    """Add a function. It is no operator itself, so autocast sees each one that it calls."""
    own = name or function.__name__

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except FAILURES as error:
            explain(error, own, function, args, kwargs)
            raise

    public.__module__, public.__name__, public.__qualname__ = "rillflow._C", own, own
    FUNCTIONS[own] = public
    return cast(F, public)
