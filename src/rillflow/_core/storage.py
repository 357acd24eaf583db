"""The memory behind tensors, whose physical layout may differ from the one they report.

A storage is born from one dense array, and remembers the spec that was reported for it. If the
array's strides differ from the spec's, the layout is *private*: a kernel found another order
faster, such as channels-last. Views are translated into the private order where that is
possible. Otherwise, or when the memory is exported, it is rewritten in the reported order.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rillflow import _system
from rillflow._core.spec import Shape, Spec, stride_order

layout_lock = _system.fork_safe_lock()
"""Held to rewrite a storage, and to write to one that may be rewritten, or the write is lost."""

_writers: set[int] = set()
"""The threads that are writing without that lock."""
_movers: list[Storage] = []

_system.around_fork(after_in_child=_writers.clear)


class _UnlockedWrite:
    """Guards a write to a storage in the reported order, and lets other such writes go on."""

    def __enter__(self) -> None:
        _writers.add(thread := threading.get_ident())
        if _movers:
            _writers.discard(thread)
            with layout_lock:
                _writers.add(thread)

    def __exit__(self, *exception: object) -> None:
        _writers.discard(threading.get_ident())


unlocked_write = _UnlockedWrite()


@contextlib.contextmanager
def locked_midway() -> Iterator[None]:
    """`layout_lock`, for a thread that may be in an `unlocked_write`, which a mover waits for."""
    is_writing = (thread := threading.get_ident()) in _writers
    _writers.discard(thread)
    with layout_lock:
        if is_writing:
            _writers.add(thread)
        yield


@contextlib.contextmanager
def moving(storage: Storage) -> Iterator[None]:
    """Hold off other threads' writes, while a storage of any layout gets other memory."""
    with layout_lock:
        _movers.append(storage)
        try:
            while _writers - {threading.get_ident()}:
                time.sleep(1e-5)
            yield
        finally:
            _movers.pop()


def empty_array(spec: Spec) -> np.ndarray:
    """Fresh memory in a dense spec's own order."""
    return spec.device._backend.empty(spec.shape, spec.dtype._numpy, spec.byte_strides)


class PrivateLayout(NamedTuple):
    """How a storage lies, if not with the strides that it reports."""

    spec: Spec
    strides: Shape


UNDECIDED: Any = object()
"""The layout of a storage whose kernel is deferred."""


class Storage:
    """A block of memory. `array` is None on the meta device."""

    __slots__ = ("__weakref__", "array", "exported", "layout", "spec", "writes")

    is_traced = False

    def __init__(self, array: np.ndarray, spec: Spec, exported: bool = False) -> None:
        self.spec, self.exported, self.writes = spec, exported, 0
        self.hold(array)

    def hold(self, array: np.ndarray) -> None:
        """Take an array. No other thread runs between the two assignments."""
        is_reported = array is None or array.strides == self.spec.byte_strides
        self.layout = None if is_reported else PrivateLayout(self.spec, array.strides)
        self.array = array

    @property
    def memory(self) -> Storage:
        """The storage with the elements, if this one only wraps it."""
        return self

    @property
    def is_read_only(self) -> bool:
        return self.exported and not self.spec.device._backend.is_writable(self.array)

    @property
    def nbytes(self) -> int:
        return self.spec.numel * self.spec.dtype.itemsize

    @property
    def stamp(self) -> object:
        """Equal between two readings only if nothing was written in between."""
        return object() if self.exported else self.writes

    @property
    def is_private(self) -> bool:
        return (layout := self.layout) is not None and len(_runs(*layout)) > 1

    def window(self, spec: Spec, offset: int) -> np.ndarray:
        """The array of a tensor that lies `offset` reported bytes into this storage."""
        array, strides = self.array, spec.byte_strides
        if not spec.numel:
            return self.spec.device._backend.empty(spec.shape, spec.dtype._numpy)
        if array.strides != self.spec.byte_strides:
            place = translate(self.spec, array.strides, spec, offset)
            if place is None:
                self.rewrite()
                return self.window(spec, offset)
            offset, strides = place
        backend = self.spec.device._backend
        return backend.window(array, spec.shape, spec.dtype._numpy, offset, strides)

    def admit(self, spec: Spec, offset: int) -> None:
        """Make sure of a new view now, so that no rewrite happens during a kernel call."""
        if (layout := self.layout) and spec.numel and translate(*layout, spec, offset) is None:
            self.rewrite()

    def rewrite(self) -> None:
        """Move to the reported order. Kernels that are still reading keep the old array."""
        with layout_lock:
            if self.layout is None:  # Another thread came first.
                return
            self.hold(self.spec.device._backend.relocated(self.array, self.spec.byte_strides))

    def leave_read_only_memory(self) -> None:
        """Move to a copy that can be written. Views follow, since they share this storage."""
        with layout_lock:
            if self.is_read_only:  # Another thread may have come first.
                array = empty_array(self.spec)
                self.spec.device._backend.copy(array, self.array)
                self.hold(array)

    def copy(self) -> Storage:
        """The same elements, lying alike in memory of their own."""
        if self.array is None:
            return Storage(self.array, self.spec)
        return Storage(self.spec.device._backend.clone(self.array), self.spec)

    def export(self) -> None:
        """Fix the layout for good, since others are about to see the memory."""
        if self.is_private:
            self.rewrite()
        self.exported = True


@functools.lru_cache(maxsize=4096)
def _runs(spec: Spec, physical: Shape) -> list[tuple[int, int, int]]:
    """(size, reported stride, physical stride) of each run of dimensions that both orders share."""
    runs: list[tuple[int, int, int]] = []
    for dim in stride_order(spec.strides) if spec.numel else ():
        size = spec.shape[dim]
        if size > 1:
            merges = runs and runs[-1][2] == size * physical[dim]
            runs.append(
                (size * (runs.pop()[0] if merges else 1), spec.byte_strides[dim], physical[dim])
            )
    return runs


def has_several_runs(whole: Spec, physical: Shape) -> bool:
    """If so, `translate` is right even for strides that leave gaps."""
    return len(_runs(whole, physical)) > 1


@functools.lru_cache(maxsize=4096)
def translate(whole: Spec, physical: Shape, view: Spec, offset: int) -> tuple[int, Shape] | None:
    """A view's physical offset and strides, if it has any.

    A reported position is a number whose digits are the runs. The view is affine in physical
    memory too if stepping through it never carries from one digit into the next.
    """
    runs = _runs(whole, physical)
    if len(runs) <= 1:
        return offset, view.byte_strides
    if view.dtype.itemsize != whole.dtype.itemsize:
        return None

    def digits(position: int) -> np.ndarray:
        return np.array([position // reported % size for size, reported, _ in runs])

    steps = [digits(stride) for stride in view.byte_strides]
    last = digits(offset) + sum((n - 1) * step for n, step in zip(view.shape, steps, strict=True))
    sizes, _, weights = np.array(runs).T
    if (last >= sizes).any():
        return None
    return int(digits(offset) @ weights), tuple(int(step @ weights) for step in steps)


@functools.lru_cache(maxsize=4096)
def is_dense(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether an array's elements fill a block of memory, each once."""
    step = itemsize
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != step:
            return False
        step *= size
    return True
