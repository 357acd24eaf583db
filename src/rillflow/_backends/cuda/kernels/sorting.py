"""Sorting and selecting, by a bitonic network on 64-bit keys and their positions.

Positions break ties, so the sort is stable. Every comparison puts the smaller first, so a row acts
as if it were padded to a power of two with the largest keys, which never move. Comparisons within a
tile run in shared memory, and each wider step is a launch.
"""

from __future__ import annotations

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import THREADS, CommandList, Unsupported
from rillflow._backends.cuda.intrinsics import (
    barrier,
    block_index,
    grid_loop,
    shared,
    thread_index,
)
from rillflow._backends.cuda.mapping import laid_out, map_elements
from rillflow._backends.cuda.registry import builder
from rillflow._backends.elements import Elements
from rillflow._codegen.language import (
    F64,
    I32,
    I64,
    Pointer,
    Value,
    constant,
    loop,
    smaller,
    when,
    where,
)
from rillflow._core.dtype import int64
from rillflow._core.spec import Spec
from rillflow._ops.index.sorting import argsort_p, kthvalue_index_p, topk_indices_p

_TILE_BITS, _TILE_THREADS = 11, 512
_LARGEST = 2**63 - 1


def _pair(number: Value, step: Value, stage: Value) -> tuple[Value, Value]:
    """The places that a comparison looks at. A stage's first step mirrors its two halves."""
    distance = constant(1, number.type) << step
    low = (number >> step << step + 1) | (number & distance - 1)
    return low, low ^ where(step == stage, 2 * distance - 1, distance)


def _order(keys: Pointer, positions: Pointer, low: Value, high: Value) -> None:
    a, b, i, j = keys[low], keys[high], positions[low], positions[high]
    with when((a > b) | ((a == b) & (i > j))):
        keys[low], keys[high], positions[low], positions[high] = b, a, j, i


def _sort_tiles(
    keys: Elements, positions: Elements, rows: Value, size: Value, bits: Value, first: Value,
    stop: Value,
) -> None:  # fmt: skip
    """The steps within a tile, of some stages. A tile may have several rows of `2**bits`."""
    tile, thread = 1 << _TILE_BITS, thread_index()
    own_keys, own_positions = shared(I64, tile), shared(I64, tile)
    places = []
    for slot in (thread + start for start in range(0, tile, _TILE_THREADS)):
        padded = block_index() * tile + slot
        row, column = padded >> bits, padded & (constant(1, I64) << bits) - 1
        exists = (row < rows) & (column < size)
        places.append((slot, at := where(exists, row * size + column, 0), exists))
        own_keys[slot] = own_positions[slot] = constant(_LARGEST, I64)
        with when(exists):
            own_keys[slot], own_positions[slot] = keys.item(at), column
            with when(first > 0):
                own_positions[slot] = positions.item(at)
    barrier()
    for stage in loop(first.to(I32), stop.to(I32)):
        widest = smaller(stage, _TILE_BITS - 1)
        for done in loop(constant(0, I32), widest + 1):
            for start in range(0, tile // 2, _TILE_THREADS):
                pair = _pair(thread.to(I32) + start, widest - done, stage)
                _order(own_keys, own_positions, *pair)
            barrier()
    for slot, at, exists in places:
        with when(exists):
            keys.store(at, own_keys[slot])
            positions.store(at, own_positions[slot])


def _sort_step(
    keys: Elements, positions: Elements, pairs: Value, size: Value, bits: Value, step: Value,
    stage: Value,
) -> None:  # fmt: skip
    for number in grid_loop(pairs):
        low, high = _pair(number, step, stage)
        start = (low >> bits) * size
        low, high = (x & (constant(1, I64) << bits) - 1 for x in (low, high))
        with when(high < size):
            _order(keys.memory + start, positions.memory + start, low, high)


def sort_in_place(commands: CommandList, keys: Buffer) -> Buffer:
    """Sort the rows of int64 keys that lie without gaps, and give where each one came from."""
    positions, size = commands.empty(keys.shape, int64), keys.shape[-1]
    rows, bits = keys.numel // size, (size - 1).bit_length()
    tiles, pairs = -(-(rows << bits) >> _TILE_BITS), rows << bits >> 1

    def within_tiles(first: int, stop: int) -> None:
        arguments = keys, positions, rows, size, bits, first, stop
        commands.launch(_sort_tiles, tiles, _TILE_THREADS, *arguments)

    within_tiles(0, min(bits, _TILE_BITS))
    for stage in range(_TILE_BITS, bits):
        for step in reversed(range(_TILE_BITS, stage + 1)):
            arguments = keys, positions, pairs, size, bits, step, stage
            commands.launch(_sort_step, commands.blocks_for(pairs), THREADS, *arguments)
        within_tiles(stage, stage + 1)
    return positions


def _key(x: Value, *, descending: bool) -> Value:
    """An integer in the values' order. Both zeros are equal, and NaN is the largest."""
    if x.type.is_float:
        bits = x.to(F64).reinterpret(I64)
        magnitude = bits & _LARGEST
        x = where(x != x, _LARGEST, where(bits < 0, -magnitude, magnitude))
    return ~x.to(I64) if descending else x.to(I64)


def _sorted_positions(commands: CommandList, x: Buffer, dim: int, descending: bool) -> Buffer:
    """They have `dim` last."""
    if x.dtype.is_complex:
        raise Unsupported
    rows = x.permute([*(d for d in range(x.ndim) if d != dim), dim])
    keys = commands.empty(rows.shape, int64)
    map_elements(commands, _key, [keys], rows, descending=descending)
    return sort_in_place(commands, keys)


def _last_to(x: Buffer, dim: int) -> Buffer:
    return x.permute([*range(dim), x.ndim - 1, *range(dim, x.ndim - 1)])


@builder(argsort_p)
def _argsort(commands: CommandList, out: Spec, x: Buffer, *, dim: int, descending: bool) -> Buffer:
    return _last_to(_sorted_positions(commands, x, dim, descending), dim)


@builder(topk_indices_p)
def _topk(
    commands: CommandList, out: Spec, x: Buffer, *, dim: int, k: int, largest: bool
) -> Buffer:
    chosen = _sorted_positions(commands, x, dim, largest).narrow(x.ndim - 1, 0, k)
    chosen = laid_out(commands, chosen)
    if k > 1:
        sort_in_place(commands, chosen)
    return _last_to(chosen, dim)


@builder(kthvalue_index_p)
def _kthvalue(commands: CommandList, out: Spec, x: Buffer, *, dim: int, k: int) -> Buffer:
    return _last_to(_sorted_positions(commands, x, dim, False).narrow(x.ndim - 1, k - 1, 1), dim)
