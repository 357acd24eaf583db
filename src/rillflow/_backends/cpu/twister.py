"""The Mersenne Twister (Matsumoto and Nishimura, 1998), and the values that PyTorch makes of it.

To give PyTorch's values for a seed, each method takes as many words as PyTorch's CPU operator does,
in the same order. NumPy's MT19937 supplies short runs of words, and a vector kernel long ones.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rillflow._backends.cpu.runtime.kernel import Bools, Int, Ints, Kernel, Task, Words
from rillflow._codegen.language import I8, I32, loop, stack, target, vectors, when
from rillflow._core.modes import settings
from rillflow._ops.random.generator import KEY_WORDS, Generator, State, lock

_LAG = 397
_CHUNK = 2**16  # Elements at once, so that temporaries stay in cache.
_WORTH_A_KERNEL = 2**14
_LONG_PERMUTATION = (2**32 - 1) // 20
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


def _swapped_halves(pairs: Any) -> Any:
    """The first word of each two is the high half. Works on arrays and on a kernel's vectors."""
    return pairs << 32 | pairs >> 32


@Kernel
def _flip(task: Task, result: Bools, pairs: Ints, length: Int, bound: Int) -> None:
    for i, count in vectors(0, length):
        is_below = _swapped_halves(pairs.load(i, count)) & 2**53 - 1 < bound
        result.store(i, is_below.to(I8), count)


@Kernel
def _swap(task: Task, order: Ints, partners: Ints, count: Int) -> None:
    for i in loop(0, count):
        partner = partners[i]
        order[i], order[partner] = order[partner], order[i]


def _chunks(out: np.ndarray) -> Iterator[np.ndarray]:
    return (out[start : start + _CHUNK] for start in range(0, len(out), _CHUNK))


class Twister:
    """An engine that runs one stream at a time. Methods that take `out` fill that vector."""

    def __init__(self) -> None:
        self._bits = np.random.MT19937(0)
        self._seeder = np.random.RandomState(self._bits)
        # The `state` property takes longer than ten thousand words do.
        memory = (ctypes.c_uint32 * (KEY_WORDS + 1)).from_address(self._bits.ctypes.state_address)
        self._state = np.frombuffer(memoryview(memory), np.uint32)
        self.spare: float | None = None
        """The unused half of the last pair of normal values."""

    def seed(self, seed: int) -> None:
        self._seeder.seed(seed % 2**32)

    def restore(self, snapshot: bytes) -> None:
        self._state[:] = np.frombuffer(snapshot, np.uint32)

    def snapshot(self) -> bytes:
        return self._state.tobytes()

    def _cut(self, count: int) -> tuple[int, int, int]:
        """The words that are left in the key, the whole rounds after them, and the rest."""
        head = KEY_WORDS - int(self._state[KEY_WORDS])
        return head, *divmod(count - head, KEY_WORDS)

    def words(self, count: int) -> np.ndarray:
        if count < _WORTH_A_KERNEL or not settings.jit:
            return self._bits.random_raw(count).astype(np.uint32)
        result, (head, rounds, tail) = np.empty(count, np.uint32), self._cut(count)
        result[:head] = self._bits.random_raw(head)
        _twist(1, self._state, result[head:], rounds, 1)
        result[count - tail :] = self._bits.random_raw(tail)
        return result

    def skip(self, count: int) -> None:
        if count >= _WORTH_A_KERNEL and settings.jit:
            head, rounds, count = self._cut(count)
            self._bits.random_raw(head, output=False)
            _twist(1, self._state, _NO_WORDS, rounds, 0)
        for start in range(0, count, _CHUNK):
            self._bits.random_raw(min(count - start, _CHUNK), output=False)

    def next_word(self) -> int:
        return int(self._bits.random_raw())

    def next_fraction(self) -> float:
        return ((self.next_word() << 32 | self.next_word()) & 2**53 - 1) * 2.0**-53

    def next_normal(self) -> float:
        """One element of `normal_in_pairs`."""
        if (value := self.spare) is not None:
            self.spare = None
            return value
        angle = math.tau * self.next_fraction()
        radius = math.sqrt(-2 * math.log1p(-self.next_fraction()))
        self.spare = radius * math.sin(angle)
        return radius * math.cos(angle)

    def _wide_words(self, count: int) -> np.ndarray:
        return _swapped_halves(self.words(2 * count).view(np.uint64))

    def _fractions(self, count: int, is_double: bool) -> np.ndarray:
        """Values in [0, 1), from the low bits of one word or of two."""
        if is_double:
            return (self._wide_words(count) & 2**53 - 1).view(np.int64) * 2.0**-53
        return (self.words(count) & 2**24 - 1).view(np.int32).astype(np.float32) * 2.0**-24

    def uniform(self, out: np.ndarray, low: float = 0.0, high: float = 1.0) -> None:
        """A value that rounds to `high` becomes `low`."""
        is_double = out.dtype == np.float64
        real = np.float64 if is_double else np.float32
        start, span, top = float(real(low)), float(real(high) - real(low)), out.dtype.type(high)
        for part in _chunks(out):
            values = self._fractions(len(part), is_double)
            if (start, span) != (0, 1):  # float32 rounds once, as in a fused multiply-add.
                values = (values.astype(np.float64) * span + start).astype(real)
            part[:] = values
            part[part == top] = low

    def integers(self, out: np.ndarray, low: int, count: int, is_wide: bool) -> None:
        """Fill int64s with `count` values from `low` on."""
        for part in _chunks(out.view(np.uint64)):
            words = self._wide_words(len(part)) if is_wide else self.words(len(part))
            if count == 2**64:
                part[:] = words
            else:  # NumPy divides by a scalar with vectors, but takes no remainder so.
                divisor = words.dtype.type(count)
                part[:] = words - words // divisor * divisor
                part += np.uint64(low % 2**64)

    def seeds(self, out: np.ndarray, run: int) -> None:
        """Fill int64s with 64 bits each, and skip ahead as if each had been `run` such draws."""
        self.integers(out, 0, 2**64, True)
        self.skip(2 * len(out) * (run - 1))

    def flips(self, out: np.ndarray, p: float) -> None:
        """Whether each double in [0, 1) is below `p`."""
        for part in _chunks(out):
            if 2 * len(part) >= _WORTH_A_KERNEL and settings.jit:
                _flip(1, part, self.words(2 * len(part)), len(part), math.ceil(p * 2**53))
            else:
                part[:] = self._fractions(len(part), True) < p

    def normal_in_pairs(self, out: np.ndarray, mean: float, std: float) -> None:
        """Box and Muller's method in double precision, for one element after another."""
        if self.spare is not None and len(out):
            out[0], out, self.spare = self.spare * std + mean, out[1:], None
        for part in _chunks(out):
            fractions = self._fractions(len(part) + len(part) % 2, True)
            angle, radius = 2 * math.pi * fractions[0::2], np.sqrt(-2 * np.log1p(-fractions[1::2]))
            fractions[0::2], fractions[1::2] = radius * np.cos(angle), radius * np.sin(angle)
            part[:] = fractions[: len(part)] * std + mean
            self.spare = float(fractions[-1]) if len(part) % 2 else None

    def normal(self, out: np.ndarray, mean: float, std: float) -> None:
        """Box and Muller's method in blocks of 16 elements, from 8 radii and then 8 angles.

        If elements are left over, one more block replaces the last 16.
        """
        if len(out) < 16:
            return self.normal_in_pairs(out, mean, std)
        is_double, rest = out.dtype == np.float64, len(out) % 16
        for part in _chunks(out[: len(out) - rest]):
            fractions = self._fractions(len(part), is_double)
            eights = fractions.view(f"V{8 * fractions.itemsize}")  # Quicker to copy than rows.
            radius, angle = (eights[i::2].copy().view(fractions.dtype) for i in (0, 1))
            radius, angle = np.sqrt(-2 * np.log(1 - radius)), 2 * math.pi * angle
            for i, wave in enumerate([np.cos, np.sin]):
                eights[i::2] = (radius * wave(angle)).view(eights.dtype)
            part[:] = fractions * std + mean
        if rest:
            self.skip(rest * (out.itemsize // 4))  # In half precision, PyTorch drew none for these.
            self.normal(out[-16:], mean, std)

    def permutation(self, out: np.ndarray) -> None:
        """Fisher and Yates's shuffle: each place swaps with a later one or, if long, an earlier."""
        out[:] = places = np.arange(count := len(out))
        if count < _LONG_PERMUTATION:
            partners = places[:-1] + self.words(max(count - 1, 0)) % (count - places[:-1])
        else:
            partners = (self._wide_words(count) % (places + 1).view(np.uint64)).view(np.int64)
        if count >= _WORTH_A_KERNEL and settings.jit:
            return _swap(1, out, partners, len(partners))
        order = places.tolist()
        for i, partner in enumerate(partners.tolist()):
            order[i], order[partner] = order[partner], order[i]
        out[:] = order


engine = functools.cache(Twister)
"""The process's engine. Whoever uses it holds the generators' lock."""


def draw(generator: Generator, method: Callable[..., Any], *arguments: Any) -> Any:
    """Call `method(twister, *arguments)` on a generator's stream. A failure takes nothing."""
    with lock:
        twister, state = engine(), generator._state
        if state.snapshot is None:
            twister.seed(state.seed)
        else:
            twister.restore(state.snapshot)
        twister.spare = state.spare
        result = method(twister, *arguments)
        generator._state = State(*state[:3], twister.snapshot(), twister.spare)
    return result
