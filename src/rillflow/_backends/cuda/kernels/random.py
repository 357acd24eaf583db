"""Random numbers: whole Philox blocks to a thread, and so the same values as on the CPU."""

from __future__ import annotations

from typing import Any

from rillflow._backends.cuda.buffers import Buffer, Number
from rillflow._backends.cuda.commands import ALIGNMENT, THREADS, CommandList
from rillflow._backends.cuda.formula_math import MATH
from rillflow._backends.cuda.intrinsics import grid_loop
from rillflow._backends.cuda.mapping import map_elements
from rillflow._backends.cuda.registry import builder, inline
from rillflow._backends.elements import Elements
from rillflow._codegen.language import F32, F64, I32, Value, either, from_lanes, when
from rillflow._core.dtype import DType, bool_, float32, float64
from rillflow._core.spec import Spec
from rillflow._ops.nn.dropout import dropout_p, masked_scale_p
from rillflow._ops.random.draws import bounded_p, philox, uniform_p

_BLOCK_BYTES, _BLOCK_WORDS = 16, 4


def _elements(block: Value, seed: Value, draw: Value, dtype: DType) -> list[Value]:
    words = philox((block & 0xFFFFFFFF, block >> 32), draw, seed)
    if dtype is float32:
        return [(word >> 8).to(I32).to(F32) * 2.0**-24 for word in words]
    pairs = [high << 32 | low for high, low in (words[:2], words[2:])]
    return [(bits >> 11).to(F64) * 2.0**-53 if dtype is float64 else bits >> 1 for bits in pairs]


def _uniform(
    result: Elements, blocks: Value, first: Value, count: Value, seed: Value, draw: Value
) -> None:
    """It writes `count` elements of a draw, from its element `first` on."""
    per_block = _BLOCK_BYTES // result.dtype.itemsize
    for index in grid_loop(blocks):
        values = _elements(first // per_block + index, seed, draw, result.dtype)
        start = index * per_block - first % per_block
        for is_whole in either((first % per_block == 0) & (start + per_block <= count)):
            if is_whole:
                result.store(start, from_lanes(values))
                continue
            for i, value in enumerate(values):
                with when((start + i >= 0) & (start + i < count)):
                    result.store(start + i, value)


@builder(uniform_p)
def _build(
    commands: CommandList, out: Spec, seed: Number, draw: Number, *, first: int, **attrs: Any
) -> Buffer:
    result, per_block = commands.empty(out.shape, out.dtype), _BLOCK_BYTES // out.dtype.itemsize
    blocks = -(-(first % per_block + out.numel) // per_block)
    grid = commands.blocks_for(blocks)
    commands.launch(_uniform, grid, THREADS, result, blocks, first, out.numel, seed, draw)
    return result


def _bounded(bits: Value, low: Value, count: Value) -> Value:
    return low + bits % count


@builder(bounded_p)
def _build_bounded(
    commands: CommandList, out: Spec, bits: Buffer, low: Number, count: Number
) -> Buffer:
    result = commands.empty(out.shape, out.dtype, bits.order)
    map_elements(commands, _bounded, [result], bits, low, count)
    return result


def _dropout(
    mask: Elements,
    pair: list[Elements],
    count: Value,
    seed: Value,
    draw: Value,
    p: Value,
    scale: Value,
    *,
    lanes: int,
) -> None:
    """It draws the mask, and applies it too if it has the `pair` of a result and an input."""

    scaled: Any = masked_scale_p.formula

    def write(position: Value, kept: Value) -> None:
        mask.store(position, kept)
        if pair:
            x = pair[1].load(position, lanes=kept.type.lanes)
            factor = scale.to(pair[1].register)
            pair[0].store(position, scaled(MATH[factor.type], kept, x, factor))

    per_thread = lanes // _BLOCK_WORDS
    for index in grid_loop((count + lanes - 1) // lanes):
        blocks = (index * per_thread + i for i in range(per_thread))
        kept = [x >= p.to(F32) for block in blocks for x in _elements(block, seed, draw, float32)]
        for is_whole in either((index + 1) * lanes <= count):
            if is_whole:
                write(index * lanes, from_lanes(kept))
                continue
            for i in range(lanes - 1):
                with when(index * lanes + i < count):
                    write(index * lanes + i, kept[i])


@builder(dropout_p)
def _build_dropout(
    commands: CommandList,
    out: tuple[Spec, Spec],
    x: Buffer,
    seed: Number,
    draw: Number,
    p: Number,
    scale: Number,
) -> tuple[Buffer, Buffer]:
    """The draws follow the order of the shape. An input that does not takes a second launch."""
    mask = commands.empty(x.shape, bool_)
    is_flat = x.follows() and x.alignment >= ALIGNMENT and x.dtype is not float64
    pair = [commands.empty(x.shape, x.dtype), x] if is_flat else []
    lanes = ALIGNMENT // x.dtype.itemsize if is_flat else _BLOCK_WORDS
    commands.launch(
        _dropout, commands.blocks_for(x.numel, THREADS * lanes), THREADS,
        mask, pair, x.numel, seed, draw, p.map(float), scale.map(float), lanes=lanes,
    )  # fmt: skip
    return pair[0] if pair else inline(commands, masked_scale_p, mask, x, scale), mask
