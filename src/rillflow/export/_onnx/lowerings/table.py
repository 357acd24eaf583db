"""The lowerings, by the names of their primitives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Lowering(NamedTuple):
    function: Callable[..., Any]
    """Takes the captured node, its operands as terms or numbers, and its attributes.

    It returns a term, or a list for the first few results. They are cast to the results' dtypes.
    """
    widens: bool
    """Whether the operands come in their `working_dtype`."""


LOWERINGS: dict[str, Lowering] = {}


def lowering(*names: str, widens: bool = True) -> Callable[[F], F]:
    def register(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(names, Lowering(function, widens)))
        return function

    return register
