"""Aligned memory for kernels, with large blocks kept for reuse.

Fresh memory costs a page fault for every page, which takes longer than most kernels that fill
it. So a block goes back on a free list when the last array that uses it dies. Idle blocks are
bounded: all blocks together stay within a margin of the most that was ever in use at once.
Those that lie idle for a whole period go back to the system.
"""

import _thread
import contextlib
import ctypes
import functools
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow import _system

ALIGNMENT = 64
_SMALLEST_BLOCK = 32 * 1024
_CLASSES_PER_DOUBLING = 16
_MARGIN, _MARGIN_BYTES = 1.25, 64 * 2**20
_PERIOD = 10.0  # Seconds. Faulting a gigabyte in again takes a small part of that.

_Ints = tuple[int, ...]
_Block = tuple[np.ndarray, int]  # The memory's owner and its aligned address.


class _Lease(ctypes.Array):
    """The base of every array on a block. When it is collected, the block is freed.

    Its destructor is a slot that holds no bytecode, so Ctrl-C cannot get lost in it. Its declared
    length covers any block. No Python class exports a buffer more cheaply.
    """

    _type_, _length_ = ctypes.c_char, 2**62
    __slots__ = ("__del__",)


class _Blocks:
    def __init__(self) -> None:
        self.lock = _system.fork_safe_lock()
        self.free_lists: dict[int, deque[_Block]] = {}  # By size; least recently missed first.
        self.aged: dict[int, deque[_Block]] = {}  # Those that were idle when this period began.
        self.total = 0
        self.peak_in_use = 0
        self.is_watched = False

    def _all_lists(self) -> list[tuple[int, deque[_Block]]]:
        return [*self.aged.items(), *self.free_lists.items()]

    def idle(self) -> int:
        return sum(size * len(free_list) for size, free_list in self._all_lists())

    def shrink_to(self, limit: float) -> None:
        for size, free_list in self._all_lists():
            with contextlib.suppress(IndexError):
                while self.total > limit:
                    free_list.popleft()
                    self.total -= size

    def grow(self, size: int) -> tuple[deque[_Block], _Block]:
        with self.lock:
            if aged := self.aged.get(size):
                return self.free_lists[size], aged.pop()
            peak = max(self.peak_in_use, self.total - self.idle() + size)
            self.shrink_to(peak * _MARGIN + _MARGIN_BYTES - size)
            try:
                memory = aligned(size, np.dtype(np.uint8))
            except MemoryError:
                self.shrink_to(0)
                memory = aligned(size, np.dtype(np.uint8))
            self.total, self.peak_in_use = self.total + size, peak
            free_list = self.free_lists[size] = self.free_lists.pop(size, deque())
            if self.total > _MARGIN_BYTES and not self.is_watched:
                self._start_watching()
            return free_list, (memory, memory.ctypes.data)

    def end_period(self) -> None:
        """Free the blocks that nothing took in this period, and set the idle ones aside."""
        with self.lock:
            freed = sum(size * len(free_list) for size, free_list in self.aged.items())
            self.total, self.aged = self.total - freed, {size: deque() for size in self.free_lists}
            for size, aged in self.aged.items():
                with contextlib.suppress(IndexError):
                    while True:
                        aged.append(self.free_lists[size].popleft())
            self.peak_in_use = self.total if freed else self.peak_in_use
        if freed:
            _system.trim_heap()

    def _start_watching(self) -> None:
        self.is_watched = True
        # Programs that wait for all of `threading.enumerate()` must not find this one.
        with contextlib.suppress(RuntimeError):  # The system allows no more threads.
            _thread.start_new_thread(self._watch, ())

    def _watch(self) -> None:
        while True:
            time.sleep(_PERIOD)
            with self.lock:
                self.end_period()
                if self.total <= _MARGIN_BYTES:
                    self.is_watched = False
                    return


_blocks = _Blocks()

_system.around_fork(after_in_child=lambda: setattr(_blocks, "is_watched", False))


def aligned(count: int, dtype: np.dtype) -> np.ndarray:
    """A flat array that starts on a cache line, straight from the system."""
    size = count * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype)


def _size_class(size: int) -> int:
    step = (1 << size.bit_length()) // (2 * _CLASSES_PER_DOUBLING)
    return -(-size // step) * step


def _leased(size: int, shape: _Ints, dtype: np.dtype, strides: _Ints | None) -> np.ndarray:
    try:
        free_list = _blocks.free_lists[size]
        block = free_list.pop()
    except LookupError:
        free_list, block = _blocks.grow(size)
    lease: Any = _Lease.from_address(block[1])
    lease.__del__ = functools.partial(free_list.append, block)
    return np.ndarray(shape, dtype, lease, 0, strides)


def maker(shape: _Ints, dtype: np.dtype, strides: _Ints) -> Callable[[], np.ndarray] | None:
    """`empty`, for a layout that is needed again and again. None if NumPy should allocate it."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_BLOCK:
        return None
    return functools.partial(_leased, _size_class(size), shape, dtype, strides)


def empty(shape: _Ints, dtype: np.dtype, strides: _Ints | None = None) -> np.ndarray:
    """An uninitialised array. `strides`, in bytes, must leave no gaps."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_BLOCK:
        return np.ndarray(shape, dtype, None, 0, strides if size else None)
    return _leased(_size_class(size), shape, dtype, strides)


def usage() -> tuple[int, int]:
    """The bytes of large blocks that are in use, and that wait for reuse."""
    idle = _blocks.idle()
    return _blocks.total - idle, idle


def release_idle() -> None:
    """Give every idle block back to the system."""
    with _blocks.lock:
        _blocks.shrink_to(0)
        _blocks.peak_in_use = _blocks.total
