"""What a kind of device provides: memory and kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rillflow._jit import allocator

if TYPE_CHECKING:
    from rillflow._core.device import Device
    from rillflow._core.dispatch.call import Call, Kernel


class Backend:
    """Main memory. A GPU's overrides all of this. Strides and offsets count bytes."""

    namespace: Any = np
    """The functions that array kernels call."""
    empty: Callable[..., Any] = staticmethod(allocator.empty)
    """`empty(shape, dtype, strides)`, where the strides leave no gaps."""
    asarray: Callable[..., Any] = staticmethod(np.asarray)

    def window(
        self,
        array: Any,
        shape: tuple[int, ...],
        dtype: np.dtype,
        offset: int,
        strides: tuple[int, ...],
    ) -> Any:
        """Another array in the block of memory that a dense one fills."""
        return np.ndarray(shape, dtype, array.ravel("K"), offset, strides)

    def to_host(self, array: Any) -> np.ndarray:
        """The elements in main memory, which may be the array itself."""
        return array

    def from_host(self, array: np.ndarray) -> Any:
        """The elements in this memory, which may be the array itself."""
        return array

    def running(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of this memory's arrays, made fit to be called from any thread."""
        return function

    def transfers(self, call: Call) -> dict[int, Device]:
        """Which operands of a call on this device move here first, from main memory."""
        return {}

    def bind(self, call: Call) -> Kernel:
        """The kernel for a call whose results are on this device."""
        device = call.out.device
        for binder in call.primitive.binders.get(device.type, ()):
            if (kernel := binder(call)) is not None:
                return self.running(kernel)
        raise NotImplementedError(f"{call.primitive.name} has no kernel for {device}")
