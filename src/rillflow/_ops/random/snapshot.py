"""The state of a Mersenne Twister (Matsumoto and Nishimura, 1998), and NumPy's engine for it."""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np

KEY_WORDS = 624


class Snapshot(NamedTuple):
    """A twister's state, at one place in its stream of 32-bit words."""

    data: bytes
    """The key and then the position in it, as uint32s."""
    taken: int
    """The place: how many words had been taken since the stream was seeded or loaded."""
    tables: dict[Any, Any]
    """Values that the back end has computed ahead. All snapshots of a stream share them."""


class Engine:
    """NumPy's MT19937, with its state as an array."""

    def __init__(self) -> None:
        self.bits = np.random.MT19937(0)
        self._seeder = np.random.RandomState(self.bits)
        # The `state` property takes longer than ten thousand words do.
        memory = (ctypes.c_uint32 * (KEY_WORDS + 1)).from_address(self.bits.ctypes.state_address)
        self.state = np.frombuffer(memoryview(memory), np.uint32)

    def seeded(self, seed: int) -> Snapshot:
        self._seeder.seed(seed % 2**32)
        return Snapshot(self.state.tobytes(), 0, {})

    def restore(self, snapshot: Snapshot) -> None:
        self.state[:] = np.frombuffer(snapshot.data, np.uint32)

    def state_after(self, snapshot: Snapshot, taken: int) -> bytes:
        """The `data` of a snapshot at a later place."""
        self.restore(snapshot)
        self.bits.random_raw(taken - snapshot.taken, output=False)
        return self.state.tobytes()


engine = functools.cache(Engine)
"""The process's engine. Whoever uses it holds the generators' lock."""
