"""Marks for the functions that RPC calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

__all__ = ["async_execution"]

F = TypeVar("F", bound=Callable[..., Any])


def async_execution(fn: F) -> F:
    """Mark a function that returns a `Future`. A remote caller gets that future's value.

    No thread waits for it. Put `staticmethod` or `classmethod` outside this decorator.
    """

    @functools.wraps(fn)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    vars(marked)["_wrapped_async_rpc_function"] = fn
    return cast(F, marked)


def _answers_later(function: Any) -> bool:
    return hasattr(function, "_wrapped_async_rpc_function")
