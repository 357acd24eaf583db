"""The base of libraries' context managers that also decorate functions."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar

from rillflow._core.modes import within

F = TypeVar("F", bound=Callable[..., Any])


def context_decorator(ctx: Any, func: F) -> F:
    """Run each call, or each step of a generator, in a context: `ctx`, or one that it makes."""
    return within((lambda: ctx) if isinstance(ctx, AbstractContextManager) else ctx, func)


class _DecoratorContextManager:
    """A subclass whose constructor takes arguments defines `clone`."""

    def __call__(self, orig_func: F) -> F:
        return within(self.clone, orig_func)

    def __enter__(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define __enter__")

    def __exit__(self, *exception: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define __exit__")

    def clone(self) -> Self:
        """A copy for one call."""
        return type(self)()
