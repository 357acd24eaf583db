"""Arrays in a GPU's memory, and the pools that they come from.

A pool serves one stream. Work on a stream runs in order, so a block may be handed out again as soon
as its array dies, though the kernels that use it are still queued. Idle blocks wait in lists by
size. Behind those lies a pool of CuPy's, which splits and joins the driver's allocations.
"""

from __future__ import annotations

import collections
import contextlib
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends.cuda.runtime import OUT_OF_MEMORY, OutOfMemoryError, cupy
from rillflow._core.spec import Shape

_UNIT = 512  # CuPy's pool rounds sizes up to this.
_IDLE_SHARE, _IDLE_BYTES = 0.25, 32 << 20  # What may wait in the lists, beyond the most in use.


class DeviceArray:
    """An array on a GPU: a layout and an address. Strides count bytes.

    It owns a pool's `block`, or else `base` keeps its memory alive.
    """

    __slots__ = ("address", "base", "block", "dtype", "shape", "strides")

    def __init__(
        self,
        address: int,
        shape: Shape,
        dtype: np.dtype,
        strides: Shape,
        base: Any = None,
        block: Block | None = None,
    ) -> None:
        self.block, self.base, self.address = block, base, address
        self.shape, self.dtype, self.strides = shape, dtype, strides

    def __del__(self) -> None:
        if (block := self.block) is not None:
            block.usage.allocated -= block.size
            block.home.append(block)

    def __reduce__(self) -> Any:
        raise TypeError("a GPU's memory is copied by its back end")  # A twin would free it twice.

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The address after its last element."""
        reaches = ((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return self.address + sum(reaches) + self.dtype.itemsize


class Foreign(NamedTuple):
    """The base of an array in another library's memory."""

    owner: Any
    is_read_only: bool


class Usage:
    """The bytes of one GPU that arrays hold, and that its pools hold."""

    def __init__(self, gpu: int, release_held: Callable[[], None]) -> None:
        self.gpu, self._release_held = gpu, release_held
        self.allocated = self.peak_allocated = self.peak_reserved = 0
        self.retries = self.failures = 0
        """The allocations that the driver refused at first, and those that it refused twice."""
        self.pools: weakref.WeakSet[Pool] = weakref.WeakSet()
        self.private_pools: set[Pool] = set()
        """They stay until they are empty, so that the collector never calls the driver."""

    @property
    def reserved(self) -> int:
        """This GPU must be the current one, here and in `release_idle`."""
        return sum(pool.reserved for pool in list(self.pools))

    def release_idle(self) -> None:
        self._release_held()
        for pool in list(self.pools):
            pool.release_idle()


class Block:
    """A piece of a pool. It goes to `home` when its array dies."""

    __slots__ = ("address", "home", "pointer", "size", "usage")

    def __init__(self, pointer: Any, nbytes: int, usage: Usage, home: list[Block]) -> None:
        self.pointer, self.address, self.size = pointer, pointer.ptr, nbytes + -nbytes % _UNIT
        self.usage, self.home = usage, home


class Pool:
    """The memory of one stream. Its GPU must be the current one."""

    def __init__(self, usage: Usage) -> None:
        self._usage, self._memory = usage, cupy().cuda.MemoryPool()
        self._idle: dict[int, list[Block]] = collections.defaultdict(list)
        self._blocks: set[Block] = set()  # Or the collector would finalize one with its array.
        self._taken = 0  # The bytes of new blocks, since the idle ones were last counted.
        usage.pools.add(self)

    @property
    def reserved(self) -> int:
        return self._memory.total_bytes()

    def array(self, nbytes: int, shape: Shape, dtype: np.dtype, strides: Shape) -> DeviceArray:
        """An uninitialised array of at least one byte, at a multiple of 256."""
        idle, usage = self._idle[nbytes], self._usage
        try:
            block = idle.pop()
        except IndexError:
            block = None
        block = block or self._new_block(nbytes)
        usage.allocated += block.size
        if usage.allocated > usage.peak_allocated:
            usage.peak_allocated = usage.allocated
        return DeviceArray(block.address, shape, dtype, strides, None, block)

    def owns(self, array: Any) -> bool:
        while type(array) is DeviceArray and array.block is None:
            array = array.base
        return type(array) is DeviceArray and array.block in self._blocks

    def _new_block(self, nbytes: int) -> Block:
        usage = self._usage
        self._taken += nbytes
        if self._taken > _IDLE_BYTES:
            idle = sum(size * len(blocks) for size, blocks in list(self._idle.items()))
            limit = (1 + _IDLE_SHARE) * usage.peak_allocated + _IDLE_BYTES
            if usage.allocated + idle + nbytes > limit:
                self._empty_lists()
            self._taken = 0
        return self._allocated(nbytes)

    def _allocated(self, nbytes: int) -> Block:
        usage, pointer = self._usage, self._malloc(nbytes)
        if pointer is None:
            usage.retries += 1
            usage.release_idle()
            pointer = self._malloc(nbytes)
        if pointer is None:
            usage.failures += 1
            free, total = cupy().cuda.runtime.memGetInfo()
            raise OutOfMemoryError(
                f"cuda:{usage.gpu} is out of memory: {_amount(nbytes)} were asked for, but only"
                f" {_amount(free)} of {_amount(total)} are free. Tensors hold"
                f" {_amount(usage.allocated)}."
            )
        self._blocks.add(block := Block(pointer, nbytes, usage, self._idle[nbytes]))
        usage.peak_reserved = max(usage.peak_reserved, usage.reserved)
        return block

    def _malloc(self, nbytes: int) -> Any:
        try:
            with cupy().cuda.Stream.null:  # CuPy keeps a pool's blocks apart by its own stream.
                return self._memory.malloc(nbytes)
        except (MemoryError, OverflowError):
            return None

    def _empty_lists(self) -> None:
        for blocks in list(self._idle.values()):
            with contextlib.suppress(IndexError):
                while True:
                    self._blocks.discard(blocks.pop())

    def release_idle(self) -> None:
        """Give all that no array uses back to the driver, which waits for the GPU."""
        self._empty_lists()
        self._memory.free_all_blocks()


class PrivatePool(Pool):
    """The memory of captured graphs, which use its idle blocks too for as long as `owner` lives.

    It does without CuPy's pool, which frees idle blocks when memory runs out, and leaks if it dies.
    """

    def __init__(self, usage: Usage, owner: Any) -> None:
        super().__init__(usage)
        self._owner, self._reserved = weakref.ref(owner), 0
        usage.private_pools.add(self)

    @property
    def reserved(self) -> int:
        return self._reserved

    def _new_block(self, nbytes: int) -> Block:
        sizes = (n for n, idle in list(self._idle.items()) if idle and nbytes < n <= 2 * nbytes)
        size = min(sizes, default=0)
        return self._idle[size].pop() if size else self._allocated(nbytes)

    def _malloc(self, nbytes: int) -> Any:
        try:
            memory = cupy().cuda.Memory(size := nbytes + -nbytes % _UNIT)
        except (RuntimeError, OverflowError) as error:
            if getattr(error, "status", OUT_OF_MEMORY) != OUT_OF_MEMORY:
                raise
            return None
        self._reserved += size
        return memory

    def release_idle(self) -> None:
        if self._owner() is None:
            self._empty_lists()
            self._reserved = sum(block.size for block in list(self._blocks))
            if not self._blocks:
                self._usage.private_pools.discard(self)


def _amount(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.2f} MiB"
