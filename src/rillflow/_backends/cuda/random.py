"""Random numbers: one Philox block to a thread, and so the same values as on the CPU."""

from __future__ import annotations

import functools

from rillflow._backends.array.registry import Array
from rillflow._backends.cuda.kernel import GpuKernel, store
from rillflow._codegen.language import ADDRESS, F32, F64, I32, I64, Pointer, Value, when
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dtype import DType, float32, float64
from rillflow._core.modes import settings
from rillflow._ops.random.draws import philox, uniform_p

_BLOCK_BYTES = 16


def _elements(words: list[Value], dtype: DType) -> list[Value]:
    if dtype is float32:
        return [(word >> 8).to(I32).to(F32) * 2.0**-24 for word in words]
    pairs = [high << 32 | low for high, low in (words[:2], words[2:])]
    return [(bits >> 11).to(F64) * 2.0**-53 if dtype is float64 else bits >> 1 for bits in pairs]


@functools.cache
def kernel_for(dtype: DType) -> GpuKernel:
    """It writes `count` elements of a draw, from its element `first` on."""
    per_block = _BLOCK_BYTES // dtype.itemsize

    def body(
        index: Value, result: Value, first: Value, count: Value, seed: Value, draw: Value
    ) -> None:
        block = first // per_block + index
        words = philox((block & 0xFFFFFFFF, block >> 32), draw, seed)
        for i, value in enumerate(_elements(words, dtype)):
            position = block * per_block + i - first
            with when((position >= 0) & (position < count)):
                store(Pointer(value.type, result.name), position, value)

    return GpuKernel(body, [ADDRESS, I64, I64, I64, I64])


def _bind(call: Call) -> Kernel | None:
    out, first = call.out, call.attrs["first"]
    per_block = _BLOCK_BYTES // out.dtype.itemsize
    blocks = -(-(first % per_block + out.numel) // per_block)

    def kernel(seed: int, draw: int) -> Array:
        result = out.device._backend.empty(out.shape, out.dtype._numpy)
        kernel_for(out.dtype)(blocks, result, first, out.numel, seed, draw)
        return result

    return kernel if settings.jit and out.numel else None


uniform_p.register("cuda", _bind)
