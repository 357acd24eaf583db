"""`__torch_function__`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def applies(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return False


def dispatch(public: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    raise NotImplementedError
