"""Noise to erase with. Each patch has a size of its own, for which `randn` would plan anew."""

from __future__ import annotations

import math

import numpy as np

from rillflow._backends.cpu.runtime.kernel import Floats, Int, Kernel, Task
from rillflow._codegen import vector_math
from rillflow._codegen.language import F32, I32, I64, target, vector_of, vectors
from rillflow._core.annotations import Shape
from rillflow._core.modes import settings
from rillflow._ops.random.draws import philox, randn
from rillflow._ops.random.generator import Generator, default_generator
from rillflow.vision.transforms._memory import scratch


@Kernel
def _normals(task: Task, result: Floats, blocks: Int, seed: Int, draw: Int) -> None:
    """Four rows of values. By Box and Muller, each block of Philox gives a column."""
    for at, count in vectors(0, blocks):
        numbers = vector_of(range(target().lanes), I64) + at
        pixels = philox((numbers & 0xFFFFFFFF, numbers >> 32), draw, seed)
        shares = [(word >> 8).to(I32).to(F32) * 2.0**-24 for word in pixels]
        for row in 0, 2:
            radius = vector_math.sqrt(-2.0 * vector_math.log(1.0 - shares[row]))
            for i, turn in enumerate([shares[row + 1], shares[row + 1] - 0.25]):
                result.store((row + i) * blocks + at, radius * vector_math.cos_turns(turn), count)


def noise(shape: Shape, generator: Generator = default_generator) -> np.ndarray:
    """Standard normal values."""
    if not settings.jit:
        return randn(shape, generator=generator, device="cpu").numpy()
    blocks = -(-(count := math.prod(shape)) // 4)
    result = scratch(4 * blocks).view(np.float32)
    _normals(1, result, blocks, *generator._next_draw())
    return result[:count].reshape(shape)
