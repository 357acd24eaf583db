"""One GPU's back end. Its memory comes from CuPy's pool."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from rillflow import _lazy
from rillflow._backends.array.registry import Array
from rillflow._backends.cuda.namespace import GpuNamespace
from rillflow._backends.cuda.runtime import cupy
from rillflow._core.backend import Backend, GraphPasses
from rillflow._core.device import CPU, Device
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.modes import settings
from rillflow._core.spec import Shape, stride_order

R = TypeVar("R")

_POOL_UNIT = 512  # The pool rounds sizes up to this.


class OutOfMemoryError(RuntimeError):
    """A GPU's memory is exhausted. When main memory is, the error is a plain `RuntimeError`."""

    __module__ = "rillflow.cuda"


def _in_own_order(move: Callable[[Array], Array], array: Array) -> Array:
    """Move an array as one block, and keep its order of dimensions."""
    order = stride_order(array.strides)
    return move(array.transpose(order)).transpose(tuple(map(order.index, range(array.ndim))))


class CudaBackend(Backend):
    kernel_sets = ("cuda", "upcast", "array")
    namespace, has_device_memory = GpuNamespace(), True

    def __init__(self, index: int) -> None:
        self.index, self.array_type = index, cupy().ndarray
        self.peak_allocated = self.peak_reserved = 0
        self._most_allocated = 0  # An upper bound, since asking the pool takes long.

    def run(self, function: Callable[..., R], *arguments: Any, **keywords: Any) -> R:
        """CuPy works on the thread's current GPU, which may be another."""
        cuda = cupy().cuda
        with cuda.Device(self.index), cuda.using_allocator(self._allocate):
            return function(*arguments, **keywords)

    def running(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self.run, function)

    def synchronize(self) -> None:
        cupy().cuda.Device(self.index).synchronize()

    def graph_passes(self) -> GraphPasses:
        return (
            _lazy.module("rillflow._backends.cuda.graph").FUSING if settings.jit else GraphPasses()
        )

    def transfers(self, call: Call) -> dict[int, Device]:
        """The CPU tensors that go along to a GPU: 0-d ones, and `*indices` into its tensor."""
        specs, names = call.operands, call.primitive.operand_names
        gpu = next((x.device for x in specs if x and x.device._backend is self), None)
        if gpu is None:
            return {}
        takes_indices = call.primitive.is_variadic and names[-1] == "indices"
        first_index = len(names) - 1 if takes_indices and specs[0].device is gpu else len(specs)
        return {
            i: gpu
            for i, x in enumerate(specs)
            if x and x.device is CPU and not x.is_number and (not x.ndim or i >= first_index)
        }

    def bind(self, call: Call) -> Kernel:
        if any(x.dtype.is_floating_point and x.dtype.itemsize == 1 for x in call.results):
            raise NotImplementedError(
                f"float8 tensors cannot be on {call.out.device}; convert with .to()"
            )
        return super().bind(call)

    def _allocate(self, size: int) -> Any:
        try:
            pointer = cupy().get_default_memory_pool().malloc(size)
        except MemoryError as error:
            raise OutOfMemoryError(f"cuda:{self.index} is out of memory. {error}") from None
        self._most_allocated += size + -size % _POOL_UNIT
        if self._most_allocated > self.peak_allocated:
            self.usage()
        return pointer

    def usage(self) -> tuple[int, int]:
        """The bytes that arrays hold, and those that the pool holds. Updates the peaks."""
        pool = cupy().get_default_memory_pool()
        allocated, reserved = self.run(lambda: (pool.used_bytes(), pool.total_bytes()))
        self._most_allocated = allocated
        self.peak_allocated = max(self.peak_allocated, allocated)
        self.peak_reserved = max(self.peak_reserved, reserved)
        return allocated, reserved

    def release_idle(self) -> None:
        self.usage()
        self.run(cupy().get_default_memory_pool().free_all_blocks)

    def empty(self, shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> Array:
        block = self.run(cupy().empty, shape, dtype)
        return block if strides is None else self.window(block, shape, dtype, 0, strides)

    def asarray(self, array: Array, dtype: np.dtype) -> Array:
        return array if array.dtype == dtype else self.run(array.astype, dtype)

    def window(
        self, array: Array, shape: Shape, dtype: np.dtype, offset: int, strides: Shape
    ) -> Array:
        if 0 in shape:  # It has a null pointer, which takes no offset.
            return self.run(cupy().empty, shape, dtype)
        return cupy().ndarray(shape, dtype, array.data + offset, strides)

    def copy(self, destination: Array, source: Array) -> None:
        self.run(destination.__setitem__, ..., source)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def to_host(self, array: Array) -> np.ndarray:
        return self.run(_in_own_order, lambda x: x.get(), array)

    def from_host(self, array: np.ndarray) -> Array:
        def upload(x: np.ndarray) -> Array:
            # Blocking, since the caller may overwrite pinned memory at once.
            return cupy().asarray(np.asarray(x, order="C"), blocking=True)

        return self.run(_in_own_order, upload, np.asarray(array))

    def pinned(self, shape: Shape, dtype: np.dtype, strides: Shape, nbytes: int) -> np.ndarray:
        pointer = self.run(cupy().cuda.alloc_pinned_memory, max(nbytes, 1))
        pages: Any = _PinnedPages.from_address(pointer.ptr)
        pages.owner = pointer
        return np.ndarray(shape, dtype, pages, 0, strides)


class _PinnedPages(ctypes.Array):
    """A buffer that keeps its `owner` alive. Its declared length covers any block."""

    _type_, _length_ = ctypes.c_char, 2**62
    is_pinned = True
