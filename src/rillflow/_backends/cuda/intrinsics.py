"""What the kernel language has on a GPU: positions in the grid, shared memory and reductions.

Blocks have one dimension. Every thread of a warp must reach a `shuffle_xor`, and every thread of a
block a `barrier`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

from rillflow._backends.elements import Elements
from rillflow._codegen.language import (
    ADDRESS,
    BOOL,
    I32,
    I64,
    Pointer,
    Type,
    Value,
    call,
    call_void,
    constant,
    declare,
    emit,
    loop,
    when,
)
from rillflow._core.dtype import DType

WARP = 32

S = TypeVar("S", Value, tuple[Value, ...])


def _register(name: str) -> Value:
    return call(I32, f"llvm.nvvm.read.ptx.sreg.{name}").to(I64)


def thread_index() -> Value:
    return _register("tid.x")


def block_size() -> Value:
    return _register("ntid.x")


def block_index(axis: int = 0) -> Value:
    return _register(f"ctaid.{'xyz'[axis]}")


def block_count(axis: int = 0) -> Value:
    return _register(f"nctaid.{'xyz'[axis]}")


def grid_loop(count: Value) -> Iterator[Value]:
    """Share the indices below `count` out among all threads, neighbours to neighbours."""
    threads = block_size()
    return loop(block_index() * threads + thread_index(), count, block_count() * threads)


def shared(element: Type, size: int) -> Pointer:
    """Uninitialised memory that a block's threads share, at a multiple of 16 bytes."""
    name = declare("shared", f"internal addrspace(3) global [{size} x {element}] undef, align 16")
    return Pointer(element, emit(ADDRESS, f"addrspacecast ptr addrspace(3) {name} to ptr").name)


def global_array(address: Value, dtype: DType) -> Elements:
    """The array at an address in the GPU's memory, which a kernel has as an integer."""
    pointer = emit(ADDRESS, f"inttoptr {address} to ptr addrspace(1)").name
    generic = emit(ADDRESS, f"addrspacecast ptr addrspace(1) {pointer} to ptr")
    return Elements.at(Pointer(I64, generic.name), dtype._numpy)


def barrier() -> None:
    """Wait for the block's other threads, and see what they have written."""
    call_void("llvm.nvvm.barrier0")


def fence() -> None:
    """Make this thread's writes visible to the whole GPU before its later ones."""
    call_void("llvm.nvvm.membar.gl")


def atomic(operation: str, array: Pointer, offset: Value | int, value: Value) -> Value:
    """One of LLVM's `atomicrmw` operations, such as "add" or "fadd". Gives the old value."""
    return emit(value.type, f"atomicrmw {operation} {array + offset}, {value} monotonic")


def shuffle_xor(value: Value, distance: int) -> Value:
    """The scalar of the thread whose position in the warp differs by `xor` with `distance`."""
    if value.type == BOOL:
        return shuffle_xor(value.to(I32), distance) != 0
    if value.type.bits == 64:
        bits = value.reinterpret(I64)
        low, high = (shuffle_xor(half.to(I32), distance).to(I64) for half in (bits, bits >> 32))
        return (high << 32 | low & 0xFFFFFFFF).reinterpret(value.type)
    everyone, step, last = (constant(n, I32) for n in (-1, distance, WARP - 1))
    moved = call(I32, "llvm.nvvm.shfl.sync.bfly.i32", everyone, value.reinterpret(I32), step, last)
    return moved.reinterpret(value.type)


def _each(function: Callable[[Value], Value], state: S) -> S:
    return tuple(map(function, state)) if isinstance(state, tuple) else function(state)


def warp_reduce(combine: Callable[[S, S], S], state: S, width: int = WARP) -> S:
    """Combine a scalar, or a tuple of them, over each `width` neighbouring threads, for them all.

    `width` is a power of two, and `combine` must be commutative.
    """
    for distance in (1 << i for i in reversed(range(width.bit_length() - 1))):
        state = combine(state, _each(functools.partial(shuffle_xor, distance=distance), state))
    return state


def block_reduce(combine: Callable[[S, S], S], state: S, threads: int) -> S:
    """`warp_reduce` over a whole block of `threads`, a power of two. The order is fixed."""
    state = warp_reduce(combine, state, min(threads, WARP))
    if (warps := threads // WARP) <= 1:
        return state
    thread = thread_index()

    def exchanged(value: Value) -> Value:
        slots = shared(I32 if value.type == BOOL else value.type, warps)
        with when(thread % WARP == 0):
            slots[thread // WARP] = value.to(slots.element)
        pending.append(slots)
        return value

    pending: list[Pointer] = []
    barrier()  # In a loop, others may still be reading the last turn's values.
    _each(exchanged, state)
    barrier()
    written = iter(pending)
    state = _each(lambda value: next(written)[thread % warps].to(value.type), state)
    return warp_reduce(combine, state, warps)
