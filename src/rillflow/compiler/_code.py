"""The compiled code of stretches, and its cache, which all compiled functions share."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from rillflow._backends.cpu.runtime import pool
from rillflow._core.modes import default_modes
from rillflow._graph.executable import executable_for
from rillflow._graph.ir import Program
from rillflow._graph.optimization import optimize
from rillflow._graph.windows import update_p, window_p
from rillflow._transforms.deferral.queue import Run
from rillflow._transforms.deferral.stretch import Stretch
from rillflow.compiler._weights import Preparation, weights_of

_MOST_STEPS = 2**16
"""Of all stretches in the cache. The least recently used go first."""
_SPARE_OUTPUTS = 1 / 8
_TOLERATED_COPIES = 1 / 32


def _traffic(program: Program) -> int:
    """The bytes that its kernels read and write."""
    return sum(
        min(x.spec.span, x.spec.numel * x.spec.dtype.itemsize)
        for node in program.nodes
        if node.primitive not in (window_p, update_p)
        for x in {*node.values, *node.results}
    )


class Code:
    """A stretch, compiled to compute some of its results.

    With `hoists`, what depends on the weights alone is computed only when they have changed. Its
    counts of bytes are those that would take as long in main memory.
    """

    def __init__(
        self, stretch: Stretch, outputs: Sequence[int], arrays: list[np.ndarray], hoists: bool
    ) -> None:
        with default_modes():
            self.program = program = stretch.trace(outputs)
            self.eager_bytes: float = _traffic(program)
            self._sizes = {
                number: x.spec.numel for number, x in zip(outputs, program.outputs, strict=True)
            }
            inputs = list(program.inputs)
            hoisted = optimize(program, weights_of(program) if hoists else ())
            self.preparation = Preparation(hoisted, inputs) if hoisted.outputs else None
            self._executable = executable_for(program, None)
            prepared = self.preparation.arrays(stretch, arrays) if self.preparation else []
            copied = self._executable.prepare(arrays + prepared, stretch.numbers)
        spared = 2 * sum(array.nbytes for array in prepared)  # Each run would lay them out anew.
        self.saved_bytes: float = self.eager_bytes - _traffic(program) - 2 * copied + spared
        bandwidth, launch, run = program.device._backend.costs
        self.eager_bytes /= bandwidth
        self.saved_bytes /= bandwidth
        self.launch_time = launch * stretch.calls
        self.saved_time = self.launch_time - run

    @property
    def is_worse(self) -> bool:
        """Whether it copies so much, as for writes to views, that eager kernels are quicker."""
        return self.saved_bytes < -max(_TOLERATED_COPIES * self.eager_bytes, 2**16)

    def serves(self, outputs: Collection[int]) -> bool:
        """Whether it computes these, and little else."""
        sizes = self._sizes
        if outputs == sizes.keys():
            return True
        spare = sum(size for number, size in sizes.items() if number not in outputs)
        return all(x in sizes for x in outputs) and spare <= _SPARE_OUTPUTS * sum(sizes.values())

    def bound(self, stretch: Stretch, outputs: Collection[int], arrays: list[np.ndarray]) -> Run:
        if self.preparation is not None:
            arrays = arrays + self.preparation.arrays(stretch, arrays)
        run = functools.partial(self._executable, arrays, stretch.numbers)
        if len(outputs) == len(self._sizes):
            return run
        return lambda: [
            x for number, x in zip(self._sizes, run(), strict=True) if number in outputs
        ]


class _Key:
    """A stretch's steps and the layouts of its inputs, hashed once."""

    __slots__ = ("_hash", "_parts", "size")

    def __init__(self, stretch: Stretch, arrays: Sequence[np.ndarray]) -> None:
        strides = tuple([array.strides for array in arrays])
        self._parts = tuple(stretch.words), strides, stretch.is_inference, pool.thread_count()
        self._hash, self.size = hash(self._parts), stretch.calls

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return self._parts == other._parts


class Entry:
    """A stretch's versions, which differ in the results that outlive it."""

    def __init__(self, key: _Key) -> None:
        self.key, self.versions = key, list[Code]()
        self.hoists, self.has_failed = True, False

    def find(self, outputs: Collection[int]) -> Code | None:
        for code in self.versions:
            if code.preparation is not None and code.preparation.is_wasted:
                self.versions, self.hoists = [], False
                return None
            if code.serves(outputs):
                return code
        return None


class Cache:
    """Only a flush uses it, which holds the queue's lock."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, Entry] = collections.OrderedDict()
        self._size = 0

    def entry(self, stretch: Stretch, arrays: Sequence[np.ndarray]) -> Entry:
        """The stretch's entry, or a new one that is not stored."""
        if (entry := self._entries.get(key := _Key(stretch, arrays))) is None:
            return Entry(key)
        self._entries.move_to_end(entry.key)
        return entry

    def store(self, entry: Entry) -> None:
        self._size += 0 if entry.key in self._entries else entry.key.size
        self._entries[entry.key] = entry
        while self._size > _MOST_STEPS:
            self._size -= self._entries.popitem(last=False)[1].key.size

    def clear(self) -> None:
        self._entries.clear()
        self._size = 0


cache = Cache()
