"""The assertion that a symbolic trace records."""

from typing import Any

from rillflow._core.dispatch.overrides import overridable
from rillflow._core.tensor import Tensor


@overridable
def _assert(condition: Any, message: str) -> None:
    """Raise `AssertionError` unless the condition holds; if it is a tensor, everywhere."""
    if not (condition.all() if isinstance(condition, Tensor) else condition):
        raise AssertionError(str(message))
