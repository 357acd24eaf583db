"""Hints and queries for PyTorch's compilers. None of them changes an eager result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from rillflow import _moved

__getattr__ = _moved.names_of(__name__)


def unchanged(target: Any = None, *details: object, **options: object) -> Any:
    """A decorator that changes nothing, whether it is used bare or is first given options."""
    is_option = target is None or isinstance(target, bool)  # As in `jit.ignore(True)`.
    return unchanged if is_option else target


def ignored(*details: object, **options: object) -> None:
    """A hint that does nothing and returns None."""


@contextlib.contextmanager
def ignored_within(*details: object, **options: object) -> Iterator[None]:
    """A hint for a block or a function, which changes nothing in it."""
    yield


def never() -> bool:
    """False, for queries about a feature that rillflow lacks."""
    return False
