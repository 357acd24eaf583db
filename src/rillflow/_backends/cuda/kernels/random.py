"""Random numbers: one Philox block to a thread, and so the same values as on the CPU."""

from __future__ import annotations

from typing import Any

from rillflow._backends.cuda.buffers import Buffer, Number
from rillflow._backends.cuda.commands import THREADS, CommandList
from rillflow._backends.cuda.intrinsics import grid_loop
from rillflow._backends.cuda.registry import builder
from rillflow._backends.elements import Elements
from rillflow._codegen.language import F32, F64, I32, Value, when
from rillflow._core.dtype import DType, float32, float64
from rillflow._core.spec import Spec
from rillflow._ops.random.draws import philox, uniform_p

_BLOCK_BYTES = 16


def _elements(words: list[Value], dtype: DType) -> list[Value]:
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
        block = first // per_block + index
        words = philox((block & 0xFFFFFFFF, block >> 32), draw, seed)
        for i, value in enumerate(_elements(words, result.dtype)):
            position = block * per_block + i - first
            with when((position >= 0) & (position < count)):
                result.store(position, value)


@builder(uniform_p)
def _build(
    commands: CommandList, out: Spec, seed: Number, draw: Number, *, first: int, **attrs: Any
) -> Buffer:
    result, per_block = commands.empty(out.shape, out.dtype), _BLOCK_BYTES // out.dtype.itemsize
    blocks = -(-(first % per_block + out.numel) // per_block)
    grid = commands.blocks_for(blocks)
    commands.launch(_uniform, grid, THREADS, result, blocks, first, out.numel, seed, draw)
    return result
