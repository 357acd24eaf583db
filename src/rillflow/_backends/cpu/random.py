"""The kernels of random draws: Philox, with one block to a lane, and the Mersenne Twister."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow._backends.cpu import rejection, twister
from rillflow._backends.cpu.elementwise import evaluate
from rillflow._backends.cpu.registry import WORTHWHILE, suits
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import Int, Kernel, Task
from rillflow._backends.elements import BYTES, Elements
from rillflow._codegen.language import (
    F32,
    F64,
    I32,
    I64,
    Pointer,
    Value,
    either,
    loop,
    shuffle,
    smaller,
    target,
    vector_of,
)
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import float32
from rillflow._core.spec import Spec, stride_order
from rillflow._ops.random.draws import box_muller_p, philox, twisted_p, uniform_p

_TASK_BLOCKS = 2048
_BLOCK_BYTES = 16


def _elements(words: list[Value], dtype: np.dtype) -> list[Value]:
    """A block's four words make four elements of 32 bits, or two of 64."""
    if dtype.itemsize == 4:
        return [(word >> 8).to(I32).to(F32) * 2.0**-24 for word in words]
    pairs = words[0] << 32 | words[1], words[2] << 32 | words[3]
    return [(x >> 11).to(F64) * 2.0**-53 if dtype.kind == "f" else x >> 1 for x in pairs]


def _interleaved(parts: list[Value]) -> list[Value]:
    """Two or four vectors in the order of memory, where a block's elements are neighbours."""
    count, lanes = len(parts), target().lanes
    if count == 4:
        parts = [shuffle(parts[i], parts[i + 1], range(2 * lanes)) for i in (0, 2)]
    picks = [i % count * lanes + i // count for i in range(count * lanes)]
    return [shuffle(parts[0], parts[1], picks[i : i + lanes]) for i in range(0, len(picks), lanes)]


@functools.cache
def _kernel(dtype: np.dtype) -> Kernel:
    per_block = _BLOCK_BYTES // dtype.itemsize

    def body(task: Task, result: Pointer, count: Int, seed: Int, draw: Int, skip: Int) -> None:
        lanes, first = target().lanes, task.index * _TASK_BLOCKS
        last = smaller(first + _TASK_BLOCKS, (count + per_block - 1) // per_block)
        for block in loop(first, last, lanes):
            blocks = vector_of(range(lanes), I64) + (block + skip)
            words = philox((blocks & 0xFFFFFFFF, blocks >> 32), draw, seed)
            for i, vector in enumerate(_interleaved(_elements(words, dtype))):
                at = per_block * block + i * lanes
                for whole in either(count - at >= lanes):
                    Elements.at(result, dtype).store(at, vector, None if whole else count - at)

    return Kernel(body, [BYTES, *["Int"] * 4])


def _uniform(out: Spec, skip: int, seed: int, draw: int) -> np.ndarray:
    result = replay.empty(out.shape, out.dtype._numpy)
    tasks = -(-result.nbytes // (_BLOCK_BYTES * _TASK_BLOCKS))
    _kernel(result.dtype)(tasks, result, out.numel, seed, draw, skip)
    return result


def _bind(call: Call) -> Callable[..., np.ndarray] | None:
    blocks, rest = divmod(call.attrs["first"] * call.out.dtype.itemsize, _BLOCK_BYTES)
    suitable = not rest and suits(call, WORTHWHILE)  # At any size, since NumPy takes 100 calls.
    return replay.Replayed(functools.partial(_uniform, call.out, blocks)) if suitable else None


def _box_muller(out: Spec, radius: np.ndarray, turn: np.ndarray, *into: np.ndarray) -> Any:
    formula, order = box_muller_p.formula, stride_order(out.strides)
    assert formula is not None
    return evaluate(formula, (radius, turn), out.shape, order, into=into or None)


def _bind_box_muller(call: Call) -> Callable[..., np.ndarray] | None:
    """At any size, so that a normal value does not depend on how many are drawn with it."""
    if call.out.dtype is not float32 or not suits(call, WORTHWHILE):
        return None
    return replay.Replayed(functools.partial(_box_muller, call.out))


def _bind_twisted(call: Call) -> Callable[..., np.ndarray]:
    name = call.attrs["method"]
    fill = getattr(twister.Twister, name, None)
    if hasattr(rejection, name):
        fill = functools.partial(rejection.each, draw=getattr(rejection, name))
    return twister.kernel_for(call.attrs["generator"], name, call.out, fill)


uniform_p.register("cpu", _bind)
box_muller_p.register("cpu.special", _bind_box_muller)
twisted_p.register("cpu", _bind_twisted)
