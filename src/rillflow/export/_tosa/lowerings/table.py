"""How lowerings are written and registered.

A lowering is `lower(out, *operands, **attrs)`, like an array kernel: the result's spec, and a
value, a number or None for each operand. Its result may have another dtype, and another shape of
the same size. It leaves operands of unequal rank to the make-broadcastable pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from rillflow._core.dispatch.primitive import Primitive

F = TypeVar("F", bound=Callable[..., Any])


class Lowering(NamedTuple):
    lower: Callable[..., Any]
    widens: bool
    """Whether it gets its operands in their working dtypes, as all that computes must."""


LOWERINGS: dict[Primitive[Any], Lowering] = {}


def lowering(*primitives: Primitive[Any], widens: bool = True) -> Callable[[F], F]:
    def register(lower: F) -> F:
        LOWERINGS.update(dict.fromkeys(primitives, Lowering(lower, widens)))
        return lower

    return register
