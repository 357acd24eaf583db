"""The values that PyTorch makes of a Mersenne Twister's words.

To give PyTorch's values for a seed, each method takes as many words as PyTorch's CPU operator does,
in the same order. A *conversion* turns words into values with NumPy, whose calls cost the same for
ten words as for a thousand. So a conversion that small draws repeat is applied to the next few
thousand words at once, and each draw copies its part of that *table*.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from rillflow._backends.cpu.runtime import allocator
from rillflow._backends.cpu.runtime.kernel import Bools, Int, Ints, Kernel, Task
from rillflow._backends.cpu.twister_words import next_words, skip_words
from rillflow._codegen.language import I8, loop, vectors
from rillflow._core.modes import settings
from rillflow._core.spec import Spec
from rillflow._ops.random.generator import Generator, lock, state_of
from rillflow._ops.random.snapshot import Snapshot, engine

T = TypeVar("T")

Conversion = tuple[Any, ...]
"""`(convert, width, group, *parameters)`.

`convert(words, *parameters)` gives a value for every `width` words. Those of each `group` words
depend on no other word.
"""

_CHUNK = 2**16  # Elements at once, so that temporaries stay in cache.
_SHORT_PERMUTATION, _LONG_PERMUTATION = 64, (2**32 - 1) // 20
_TABLE_WORDS, _SMALL_DRAW_WORDS, _MOST_TABLES = 8192, 2048, 32
_NO_TABLE = 0, 0, np.empty(0)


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


def _wide(words: np.ndarray) -> np.ndarray:
    return _swapped_halves(words.view(np.uint64))


def _fractions(words: np.ndarray, is_double: bool) -> np.ndarray:
    """Values in [0, 1), from the low bits of one word or of two."""
    if is_double:
        return (_wide(words) & 2**53 - 1).view(np.int64) * 2.0**-53
    return (words & 2**24 - 1).view(np.int32).astype(np.float32) * 2.0**-24


def _uniform(words: np.ndarray, dtype: np.dtype, low: float = 0.0, high: float = 1.0) -> np.ndarray:
    """A value that rounds to `high` becomes `low`."""
    real = np.float64 if dtype == np.float64 else np.float32
    start, span = float(real(low)), float(real(high) - real(low))
    values = _fractions(words, real is np.float64)
    if (start, span) != (0, 1):  # float32 rounds once, as in a fused multiply-add.
        values = (values.astype(np.float64) * span + start).astype(real)
    values = values.astype(dtype, copy=False)
    values[values == dtype.type(high)] = low
    return values


def _integers(words: np.ndarray, is_wide: bool, low: int, count: int) -> np.ndarray:
    """`count` values from `low` on."""
    bits = _wide(words) if is_wide else words
    if count < 2**64:  # NumPy divides by a scalar with vectors, but takes no remainder so.
        divisor = bits.dtype.type(count)
        bits = bits - bits // divisor * divisor + np.uint64(low % 2**64)
    return bits.view(np.int64)


def _flips(words: np.ndarray, p: float) -> np.ndarray:
    """Whether each double in [0, 1) is below `p`."""
    if len(words) < _TABLE_WORDS or not settings.jit:
        return _fractions(words, True) < p
    result = np.empty(len(words) // 2, np.bool_)
    _flip(1, result, words, len(result), math.ceil(p * 2**53))
    return result


def _normal_pairs(words: np.ndarray, mean: float, std: float) -> np.ndarray:
    """Box and Muller's method in double precision, from an angle and then a radius."""
    values = _fractions(words, True)
    angle, radius = 2 * math.pi * values[0::2], np.sqrt(-2 * np.log1p(-values[1::2]))
    values[0::2], values[1::2] = radius * np.cos(angle), radius * np.sin(angle)
    return values * std + mean


def _normal_blocks(words: np.ndarray, is_double: bool, mean: float, std: float) -> np.ndarray:
    """Box and Muller's method in blocks of 16 elements, from 8 radii and then 8 angles."""
    values = _fractions(words, is_double)
    eights = values.view(f"V{8 * values.itemsize}")  # Quicker to copy than rows.
    radius, angle = (eights[i::2].copy().view(values.dtype) for i in (0, 1))
    radius, angle = np.sqrt(-2 * np.log(1 - radius)), 2 * math.pi * angle
    for i, wave in enumerate([np.cos, np.sin]):
        eights[i::2] = (radius * wave(angle)).view(eights.dtype)
    return values * std + mean


_WORDS: Conversion = np.asarray, 1, 1
_DOUBLES: Conversion = _fractions, 2, 2, True
_NORMAL_PAIRS: Conversion = _normal_pairs, 2, 4, 0.0, 1.0


def _conversion(method: str, dtype: np.dtype, count: int) -> Conversion | None:
    """The one that gives all the values of a draw, if there is one. Its parameters are to follow.

    For normal values in pairs, it holds only while the stream has no spare one.
    """
    width = 2 if dtype.itemsize == 8 else 1
    if method == "normal" and count >= 16:
        return None if count % 16 else (_normal_blocks, width, 16 * width, width == 2)
    if method in ("normal", "normal_in_pairs"):
        return None if count % 2 else (_normal_pairs, 2, 4)
    conversions: dict[str, Conversion] = {
        "uniform": (_uniform, width, width, dtype),
        "integers": (_integers, 1, 1, False),
        "wide_integers": (_integers, 2, 2, True),
        "flips": (_flips, 2, 2),
    }
    return conversions.get(method)


class Twister:
    """A place in a stream, for the time of one draw. Methods that take `out` fill that vector."""

    __slots__ = ("snapshot", "spare", "taken")
    snapshot: Snapshot
    taken: int
    spare: float | None

    def _renew_snapshot(self, behind: int) -> None:
        """Take the engine's state, which is `behind` words behind this place, to this place."""
        skip_words(engine(), behind)
        self.snapshot = Snapshot(engine().state.tobytes(), self.taken, self.snapshot.tables)

    def _skip(self, count: int) -> None:
        engine().restore(self.snapshot)
        self.taken += count
        self._renew_snapshot(self.taken - self.snapshot.taken)

    def _words(self, count: int) -> np.ndarray:
        self._skip(0)
        words = next_words(engine(), count)
        self.taken += count
        self._renew_snapshot(0)
        return words

    def _take(self, conversion: Conversion, count: int) -> np.ndarray:
        """The next `count` values, which are whole groups. The caller must not write to them."""
        width, taken, tables = conversion[1], self.taken, self.snapshot.tables
        key, end = (conversion, taken % conversion[2]), taken + count * width
        first, last, values = tables.get(key, _NO_TABLE)
        if taken < first or end > last:
            convert, _, _, *parameters = conversion
            if end - taken > _SMALL_DRAW_WORDS:
                return convert(self._words(end - taken), *parameters)
            if key not in tables:  # Parameters may change with every draw, so wait for a second.
                if len(tables) >= _MOST_TABLES:
                    del tables[next(iter(tables))]
                tables[key] = _NO_TABLE
                return convert(self._words(end - taken), *parameters)
            self._skip(0)
            first, values = taken, convert(next_words(engine(), _TABLE_WORDS), *parameters)
            tables[key] = first, first + _TABLE_WORDS, values
        self.taken, start = end, (taken - first) // width
        return values[start : start + count]

    def fill(self, out: np.ndarray, conversion: Conversion) -> None:
        while len(out) > _CHUNK:
            out[:_CHUNK], out = self._take(conversion, _CHUNK), out[_CHUNK:]
        out[...] = self._take(conversion, len(out))

    def next_word(self) -> int:
        return self._take(_WORDS, 1).item()

    def next_fraction(self) -> float:
        return self._take(_DOUBLES, 1).item()

    def next_normal(self) -> float:
        """One element of `normal_in_pairs`."""
        if (value := self.spare) is not None:
            self.spare = None
            return value
        angle = math.tau * self.next_fraction()
        radius = math.sqrt(-2 * math.log1p(-self.next_fraction()))
        self.spare = radius * math.sin(angle)
        return radius * math.cos(angle)

    def seeds(self, out: np.ndarray, run: int) -> None:
        """Fill int64s with 64 bits each, and skip ahead as if each had been `run` such draws."""
        self.fill(out, (_integers, 2, 2, True, 0, 2**64))
        self._skip(max(2 * len(out) * (run - 1), 0))

    def normal_in_pairs(self, out: np.ndarray, mean: float, std: float) -> None:
        """Normal values, for one element after another. An odd one out is kept as `spare`."""
        if self.spare is not None and len(out):
            out[0], out, self.spare = self.spare * std + mean, out[1:], None
        while count := min(len(out), _CHUNK):
            values = self._take(_NORMAL_PAIRS, count + count % 2)
            if count % 2:
                values, self.spare = values[:count], values.item(count)
            out[:count] = values if mean == 0 and std == 1 else values * std + mean
            if count < _CHUNK:
                return
            out = out[count:]

    def normal(self, out: np.ndarray, mean: float, std: float) -> None:
        """Normal values in blocks of 16. If some are left over, one more replaces the last 16."""
        if len(out) < 16:
            return self.normal_in_pairs(out, mean, std)
        width = 2 if out.itemsize == 8 else 1
        conversion = _normal_blocks, width, 16 * width, width == 2, mean, std
        rest = len(out) % 16
        self.fill(out[: len(out) - rest], conversion)
        if rest:
            self.taken += rest * (out.itemsize // 4)  # In half precision, PyTorch drew none.
            self.fill(out[-16:], conversion)

    def permutation(self, out: np.ndarray) -> None:
        """Fisher and Yates's shuffle: each place swaps with a later one or, if long, an earlier."""
        count = len(out)
        if count < min(_SHORT_PERMUTATION, _LONG_PERMUTATION):
            order = list(range(count))
            for i, word in enumerate(self._take(_WORDS, max(count - 1, 0)).tolist()):
                partner = i + word % (count - i)
                order[i], order[partner] = order[partner], order[i]
            out[:] = order
            return
        out[:] = places = np.arange(count)
        if count < _LONG_PERMUTATION:
            partners = places[:-1] + self._take(_WORDS, count - 1) % (count - places[:-1])
        else:
            partners = (_wide(self._words(2 * count)) % (places + 1).view(np.uint64)).view(np.int64)
        if settings.jit:
            return _swap(1, out, partners, len(partners))
        order = places.tolist()
        for i, partner in enumerate(partners.tolist()):
            order[i], order[partner] = order[partner], order[i]
        out[:] = order


def draw(generator: Generator, method: Callable[..., T], *arguments: Any) -> T:
    """Call `method(twister, *arguments)` on a generator's stream. A failure takes nothing."""
    twister = Twister()
    with lock:
        seed, draws, has_twister, snapshot, twister.taken, twister.spare = generator._state
        twister.snapshot = snapshot or engine().seeded(seed)
        result = method(twister, *arguments)
        place = twister.snapshot, twister.taken, twister.spare
        generator._state = state_of((seed, draws, has_twister, *place))
    return result


def kernel_for(
    source: Callable[[], Generator], method: str, out: Spec, fill: Callable[..., None] | None
) -> Callable[..., np.ndarray]:
    """A draw's kernel. Where no one conversion serves, it calls `fill(twister, vector, ...)`."""
    shape, dtype, count = out.shape, out.dtype._numpy, out.numel
    empty = functools.partial(allocator.empty, shape, dtype, out.byte_strides if count else None)
    prefix = _conversion(method, dtype, count)

    def filling(*parameters: Any) -> np.ndarray:
        assert fill is not None
        draw(source(), fill, (result := empty()).ravel("K"), *parameters)
        return result

    if prefix is None:
        return filling
    convert, width, group, *_ = prefix
    words, is_paired, is_plain = count * width, convert is _normal_pairs, out.is_contiguous

    def converting(*parameters: Any) -> np.ndarray:
        generator, conversion = source(), prefix + parameters
        with lock:
            seed, draws, has_twister, snapshot, taken, spare = generator._state
            if is_paired and spare is not None:
                return filling(*parameters)
            if snapshot and is_plain:  # `Twister._take`, in line, for values that a table has.
                first, last, values = snapshot.tables.get((conversion, taken % group), _NO_TABLE)
                if first <= taken <= last - words:
                    start = (taken - first) // width
                    state = seed, draws, has_twister, snapshot, taken + words, spare
                    generator._state = state_of(state)
                    return values[start : start + count].reshape(shape).astype(dtype)
            draw(generator, Twister.fill, (result := empty()).ravel("K"), conversion)
        return result

    return converting
