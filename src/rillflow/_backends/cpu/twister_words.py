"""A Mersenne Twister's words. NumPy's engine supplies short runs, and a vector kernel long ones."""

from __future__ import annotations

import numpy as np

from rillflow._backends.cpu.runtime.kernel import Int, Kernel, Task, Words
from rillflow._codegen.language import I32, loop, stack, target, when
from rillflow._core.modes import settings
from rillflow._ops.random.snapshot import KEY_WORDS, Engine

_LAG = 397
_WORTH_A_KERNEL = 2**12
_NO_WORDS = np.empty(0, np.uint32)


@Kernel
def _twist(task: Task, key: Words, result: Words, rounds: Int, is_wanted: Int) -> None:
    """Renew the key `rounds` times. If they are wanted, each round's words go to `result`.

    A new word depends on three of the last 624. A second copy of the key, behind the first, lets
    vectors read those without wrapping round.
    """
    lanes, twice = target().lanes, stack(I32, 2 * KEY_WORDS)
    for i in loop(0, KEY_WORDS, lanes):
        twice.store(i, key.load(i))
    for turn in loop(0, rounds):
        for i in loop(0, KEY_WORDS, lanes):
            joined = twice.load(i) & -(2**31) | twice.load(i + 1) & 2**31 - 1
            word = twice.load(i + _LAG) ^ joined >> 1 ^ -(joined & 1) & 0x9908B0DF - 2**32
            twice.store(i, word)
            twice.store(i + KEY_WORDS, word)
            with when(is_wanted != 0):
                word ^= word >> 11
                word ^= word << 7 & 0x9D2C5680 - 2**32
                word ^= word << 15 & 0xEFC60000 - 2**32
                result.store(turn * KEY_WORDS + i, word ^ word >> 18)
    for i in loop(0, KEY_WORDS, lanes):
        key.store(i, twice.load(i))


def _cut(engine: Engine, count: int) -> tuple[int, int, int]:
    """The words that are left in the key, the whole rounds after them, and the rest."""
    head = KEY_WORDS - int(engine.state[KEY_WORDS])
    return head, *divmod(count - head, KEY_WORDS)


def next_words(engine: Engine, count: int) -> np.ndarray:
    if count < _WORTH_A_KERNEL or not settings.jit:
        return engine.bits.random_raw(count).astype(np.uint32)
    result, (head, rounds, tail) = np.empty(count, np.uint32), _cut(engine, count)
    result[:head] = engine.bits.random_raw(head)
    _twist(1, engine.state, result[head:], rounds, 1)
    result[count - tail :] = engine.bits.random_raw(tail)
    return result


def skip_words(engine: Engine, count: int) -> None:
    if count >= _WORTH_A_KERNEL and settings.jit:
        head, rounds, count = _cut(engine, count)
        engine.bits.random_raw(head, output=False)
        _twist(1, engine.state, _NO_WORDS, rounds, 0)
    for start in range(0, count, 2**16):  # In parts, so that Ctrl-C is heard.
        engine.bits.random_raw(min(count - start, 2**16), output=False)
