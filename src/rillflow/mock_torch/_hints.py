"""What programs tell PyTorch's compilers, and ask them. None of it changes an eager result."""

from __future__ import annotations

from typing import Any


def unchanged(target: Any = None, *details: object, **options: object) -> Any:
    """A decorator that changes nothing, whether it is used bare or is first given options."""
    is_option = target is None or isinstance(target, bool)  # As in `jit.ignore(True)`.
    return unchanged if is_option else target


def ignored(*details: object, **options: object) -> None:
    """A hint that is a statement."""


def never() -> bool:
    """The answer to whether something that rillflow lacks is at work."""
    return False


def annotate(the_type: object, the_value: Any) -> Any:
    return the_value
