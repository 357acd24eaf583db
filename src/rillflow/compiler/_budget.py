"""When a compiled function compiles, and when it does better to run eagerly.

Both follow from counts and sizes, never from a clock, so that a run repeats bit for bit.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rillflow._core.tensor import Tensor

# In nanoseconds, roughly as measured on small calls.
_SESSION, _STRETCH, _INPUT, _DEFERRED, _IMMEDIATE = 12_000, 25_000, 1_000, 1_500, 5_000
_STEPWISE, _EAGER_CALL = 12_000, 600
_NEW_SHAPES = 4
"""How many times more an uncompiled call costs if, as is likely, its shapes are new."""
_BYTES_PER_NANOSECOND = 50

_TRIAL_CALLS = 8
_TOLERATED = 1 / 400
"""The share of the eager time that trying again may cost."""
_MOST_LOSS, _CHECK_EVERY, _GROWTH, _COLD = 5e6, 1e6, 4, 4

_FREE_ROUNDS, _MOST_ROUNDS = 4, 32
_MOST_PER_CALL, _MOST_SIGHTINGS = 128, 4096


@dataclass(slots=True)
class Account:
    """What one call did."""

    stretches: int = 0
    inputs: int = 0
    deferred_calls: int = 0
    stepwise_calls: int = 0
    immediate_calls: int = 0
    eager_bytes: float = 0
    """What its compiled stretches would have read and written, kernel by kernel."""
    saved_bytes: float = 0
    launch_time: float = 0
    """What the host would have taken to launch those kernels on a GPU."""
    saved_time: float = 0
    compiled: int = 0
    """How many stretches were compiled for it."""

    @property
    def gain(self) -> float:
        cost = (
            _SESSION
            + _STRETCH * self.stretches
            + _INPUT * self.inputs
            + _DEFERRED * self.deferred_calls
            + _STEPWISE * self.stepwise_calls
            + _IMMEDIATE * self.immediate_calls
        )
        return self.saved_bytes / _BYTES_PER_NANOSECOND + self.saved_time - cost

    @property
    def eager_time(self) -> float:
        """At the least: it leaves out arithmetic."""
        calls = 1 + self.deferred_calls + self.immediate_calls
        return _EAGER_CALL * calls + self.launch_time + self.eager_bytes / _BYTES_PER_NANOSECOND

    @property
    def is_hopeless(self) -> bool:
        """Whether a long call has lost so much that its rest should run eagerly."""
        return -self.gain > _MOST_LOSS + self.eager_time / 20


class Budget:
    """A function that loses by deferring pauses: it runs eagerly for many calls, and tries again.

    A *round* is a call that compiles. After a few, a new stretch must come in ever more calls
    before it is compiled, and in the end none is.
    """

    __slots__ = (
        "__weakref__", "_balance", "_calls", "_free_rounds", "_leg", "_losses", "_pause",
        "_rounds", "_sightings", "_size", "skips",
    )  # fmt: skip

    def __init__(self, dynamic: bool | None = None) -> None:
        self._free_rounds = {None: _FREE_ROUNDS, True: 2, False: _MOST_ROUNDS}[dynamic]
        self.reset()
        all_budgets.add(self)

    def reset(self) -> None:
        self._calls = self._rounds = 0
        self._sightings: dict[int, tuple[int, int]] = {}
        """By a stretch's hash: how many calls it came in, and the last of them."""
        self.resume()

    def resume(self) -> None:
        self.skips = itertools.repeat(True, 0)
        """An item for each call that may run eagerly without asking `is_paused`."""
        self._pause = self._leg = self._size = self._losses = 0
        self._balance = 0.0

    def is_paused(self, arguments: Iterable[Any]) -> bool:
        """Much larger arguments end a pause early."""
        if self._pause <= 0 or _size_of(arguments) > _GROWTH * self._size:
            self._pause = 0
            return False
        self.skips = itertools.repeat(True, min(self._pause, self._leg) - 1)
        self._pause -= self._leg
        return True

    def allows(self, code: int, account: Account) -> bool:
        """Whether to compile a stretch that has no code yet. `code` is its hash."""
        if self._rounds >= _MOST_ROUNDS or account.compiled >= _MOST_PER_CALL:
            return False
        if self._rounds < self._free_rounds:
            return True
        if len(self._sightings) >= _MOST_SIGHTINGS:
            self._sightings.clear()
        count, last = self._sightings.get(code, (0, -1))
        self._sightings[code] = (count := count + (last != self._calls)), self._calls
        return count >= 2 ** (1 + self._rounds // 8)

    def settle(self, account: Account, arguments: Iterable[Any]) -> None:
        """After a call. An earlier gain makes up for a loss, such as that of an odd last batch."""
        self._calls += 1
        self._rounds += account.compiled > 0
        self._balance = max(self._balance, 0) / 2 + account.gain
        self._losses = self._losses + 1 if self._balance < 0 else 0
        if self._losses and self._calls >= _TRIAL_CALLS:
            pause = -self._balance / (_TOLERATED * account.eager_time)
            if account.stepwise_calls:  # It may gain once it is compiled, so it soon tries again.
                pause *= _NEW_SHAPES * 8.0 ** min(self._losses - 5, 0)
            else:  # A rare try finds the caches cold, and costs several times its estimate.
                pause *= min(max(self._losses - _TRIAL_CALLS + 1, 1), _COLD)
            self._pause, self._size = int(pause), _size_of(arguments)
            self._leg = 1 + int(_CHECK_EVERY / account.eager_time)


all_budgets: weakref.WeakSet[Budget] = weakref.WeakSet()


def _size_of(arguments: Iterable[Any]) -> int:
    return sum(x._spec.numel for x in arguments if isinstance(x, Tensor))
