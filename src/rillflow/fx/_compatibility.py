"""The decorator with which libraries mark their own fx code as stable or not."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def compatibility(is_backward_compatible: bool) -> Callable[[T], T]:
    """A note for readers, which leaves what it decorates as it is."""
    return lambda target: target
