"""How exact kernels are registered."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from rillflow._backends.cpu.registry import largest_tensor, suits
from rillflow._backends.elements import is_supported
from rillflow._core.dispatch.call import Binder, Call, Kernel
from rillflow._core.dispatch.primitive import Primitive

F = TypeVar("F", bound=Callable[..., Any])

_MOST_WORK = 65536  # They run on one thread, and hold the GIL.

BINDERS: dict[Primitive[Any], Binder] = {}


class Unsuited(Exception):
    """A kernel raises this if it is not exact for its operands' layouts."""


def accepts(call: Call, work: float, moves_bits: bool = False) -> bool:
    """No work declines. Half precision can only be moved: NumPy converts its NaN to other bits."""
    dtypes = {x.dtype for x in (*call.operands, *call.results) if x and not x.is_number}
    if not all(is_supported(x._numpy) and (moves_bits or not x._is_half) for x in dtypes):
        return False
    return call.single and 0 < work <= _MOST_WORK and suits(call, _MOST_WORK)


def exact(
    primitive: Primitive[Any],
    work: Callable[[Call], float] = largest_tensor,
    *,
    moves_bits: bool = False,
) -> Callable[[F], F]:
    """Register `kernel(out, *arrays, **attrs)`. To write in place, it gets an array as `into=`."""

    def register(kernel: F) -> F:
        def bind(call: Call) -> Kernel | None:
            is_accepted = accepts(call, work(call), moves_bits)
            return functools.partial(kernel, call.out, **call.attrs) if is_accepted else None

        BINDERS[primitive] = bind
        return kernel

    return register
