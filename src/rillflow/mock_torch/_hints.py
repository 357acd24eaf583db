"""What programs tell PyTorch's compilers, and ask them. None of it changes an eager result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._core.tensor import Tensor


def unchanged(target: Any = None, *details: object, **options: object) -> Any:
    """A decorator that changes nothing, whether it is used bare or is first given options."""
    return target if callable(target) or isinstance(target, str | property) else unchanged


def ignored(*details: object, **options: object) -> None:
    """A hint that is a statement."""


def never() -> bool:
    """The answer to whether something that rillflow lacks is at work."""
    return False


def annotate(the_type: object, the_value: Any) -> Any:
    return the_value


def check_with(
    error: type[Exception], cond: Any, message: Callable[[], object] | None = None
) -> None:
    """Raise unless `cond` holds; if it is a tensor, everywhere."""
    if not (cond.all() if isinstance(cond, Tensor) else cond):
        raise error(str(message()) if message else "a condition that was checked does not hold")


def assert_that(condition: Any, message: str) -> None:
    check_with(AssertionError, condition, lambda: message)


def assert_nonzero(tensor: Tensor, assert_msg: str = "a tensor that was checked is zero") -> None:
    check_with(RuntimeError, tensor, lambda: assert_msg)
