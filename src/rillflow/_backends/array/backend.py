"""The back end that needs only NumPy: main memory, and the array kernels."""

from typing import Any

import numpy as np

from rillflow._core.backend import Backend
from rillflow._core.spec import Shape


class ArrayBackend(Backend):
    """The CPU's back end adds an allocator and tuned kernels to this."""

    kernel_sets: tuple[str, ...] = ("upcast", "array")
    namespace, array_type = np, np.ndarray

    def empty(self, shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> np.ndarray:
        return np.ndarray(shape, dtype, strides=None if 0 in shape else strides)

    def asarray(self, value: Any, dtype: np.dtype) -> np.ndarray:
        return np.asarray(value, dtype)

    def window(
        self, array: np.ndarray, shape: Shape, dtype: np.dtype, offset: int, strides: Shape
    ) -> np.ndarray:
        return np.ndarray(shape, dtype, array.ravel("K"), offset, strides)

    def copy(self, destination: np.ndarray, source: np.ndarray) -> None:
        np.copyto(destination, source)

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def from_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def is_writable(self, array: np.ndarray) -> bool:
        return array.flags.writeable

    def may_overlap(self, a: np.ndarray, b: np.ndarray) -> bool:
        return np.may_share_memory(a, b)
