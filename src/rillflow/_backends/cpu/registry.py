"""When a tuned kernel is used in place of the array one."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from rillflow._backends.cpu.runtime.replay import Replayed
from rillflow._backends.elements import is_supported
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import computing_dtype, float32
from rillflow._core.modes import settings

F = TypeVar("F", bound=Callable[..., Any])

FLOAT32 = np.dtype(np.float32)

WORTHWHILE = 8192
"""The elements below which NumPy is done before a kernel is launched."""

LARGE = 131072
"""The elements from which threads pay, in work that NumPy does as well on one."""

FUSED_WEIGHT = 1024
"""What an element counts for in a formula that takes NumPy many calls."""


def always(call: Call) -> float:
    """The work of a kernel that is used at any size.

    Its bits differ from NumPy's, so a plan could not change to it later. See `exact`.
    """
    return math.inf


def largest_tensor(call: Call) -> int:
    return max(spec.numel for spec in (*call.operands, *call.results) if spec is not None)


def suits(call: Call, work: float) -> bool:
    """Whether a call has no empty tensor, and is large enough to gain."""
    if not (settings.jit and (work >= WORTHWHILE or settings.tune_small or call.is_replayed)):
        return False
    return all(x.numel for x in (*call.operands, *call.results) if x is not None)


def is_small(call: Call, work: float) -> bool:
    """Whether a call is for a kernel that is quick to set up, and runs as one task."""
    return work < WORTHWHILE and not settings.tune_small and suits(call, math.inf)


def outweighs_numpy(call: Call, work: float) -> bool:
    """`suits`, for a kernel that gains too little on small tensors to be worth compiling."""
    return (work >= LARGE or settings.tune_small) and suits(call, work)


def tuned(
    primitive: Primitive[Any],
    work: Callable[[Call], float] = largest_tensor,
    *,
    replay: bool = False,
) -> Callable[[F], F]:
    """Register `kernel(out, *arrays, **attrs)` for calls whose first operand is float32.

    A kernel that keeps to the rules in `runtime.replay` says so, and its Python runs only once.
    """

    def register(kernel: F) -> F:
        def bind(call: Call) -> Kernel | None:
            return (
                bound(kernel, call, work(call), replay)
                if call.operands[0].dtype is float32
                else None
            )

        primitive.register("cpu", bind)
        return kernel

    return register


def tuned_for_real(
    primitive: Primitive[Any],
    work: Callable[[Call], float] = largest_tensor,
    *,
    replay: bool = False,
) -> Callable[[F], F]:
    """Like `tuned`, for a kernel that takes every dtype in `elements`. No work declines."""

    def register(kernel: F) -> F:
        def bind(call: Call) -> Kernel | None:
            amount, is_single = work(call), computing_dtype(call.operands[0].dtype) is float32
            if not (amount and (suits if is_single else outweighs_numpy)(call, amount)):
                return None
            supported = all(is_supported(x.dtype._numpy) for x in call.operands if x)
            return bound(kernel, call, amount, replay) if supported else None

        primitive.register("cpu", bind)
        return kernel

    return register


def bound(kernel: Callable[..., Any], call: Call, work: float, replay: bool) -> Kernel | None:
    """`kernel` with a call's results and attributes filled in, if the call suits it."""
    if not suits(call, work):
        return None
    function = functools.partial(kernel, call.out if call.single else call.results, **call.attrs)
    return Replayed(function) if replay else function
