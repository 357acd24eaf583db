"""Running a function's kernel launches again without its Python.

Between large kernels the interpreter's code and data have left the caches, so the views, plans
and tables around a launch cost several times what a loop over them would suggest. A function that
only allocates (with `empty` from here), takes views and launches kernels does the same for all
operands with the same strides. So it runs once, on dummy operands, which captures them.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends.cpu.runtime import allocator, pool
from rillflow._backends.cpu.runtime.kernel import Kernel, capture
from rillflow._backends.cpu.runtime.scheduler import JOB_WORDS

_MOST_PROGRAMS, _MOST_CONSTANT_BYTES = 8192, 128 * 2**20


def empty(
    shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] | None = None
) -> np.ndarray:
    """`allocator.empty`, for functions that may be replayed."""
    if capture.launches is None:
        return allocator.empty(shape, dtype, strides)
    capture.buffers.append(np.ndarray(shape, dtype, strides=strides))
    return capture.buffers[-1]


def constant(array: np.ndarray) -> np.ndarray:
    """Mark an array that depends on metadata alone, so that a replay may keep it."""
    array.flags.writeable = False
    return array


class Layout(NamedTuple):
    """An array without its memory."""

    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]


def _span(array: np.ndarray | Layout) -> int:
    steps = zip(array.shape, array.strides, strict=True)
    return array.dtype.itemsize + sum((size - 1) * stride for size, stride in steps)


def _dummy(operand: Any) -> Any:
    """Memory that is never touched, for an array. For a number, an object that cannot compute."""
    if not isinstance(operand, np.ndarray | Layout):
        return None if operand is None else object()
    memory = np.empty(_span(operand), np.uint8)
    return np.ndarray(operand.shape, operand.dtype, memory, 0, operand.strides)


def _place(array: np.ndarray, frame: Sequence[Any]) -> tuple[int, int] | None:
    """Which operand or buffer an array is a view of, and how many bytes in it starts."""
    for slot, whole in enumerate(frame):
        if isinstance(whole, np.ndarray):
            offset = array.ctypes.data - whole.ctypes.data
            if 0 <= offset < _span(whole):
                return slot, offset
    return None


class Pointer(NamedTuple):
    """An argument that points into an operand or, counting on from those, a buffer."""

    slot: int
    offset: int


class Passed(NamedTuple):
    """An argument that is an operand, a number."""

    slot: int


class Capture:
    """What a function launches and allocates. Any other argument of a launch is a constant."""

    def __init__(self, function: Callable[..., Any], operands: Sequence[Any]) -> None:
        dummies, launches = [_dummy(x) for x in operands], list[Any]()
        capture.launches, capture.buffers = launches, []
        try:
            returned = function(*dummies)
            frame = [*dummies, *capture.buffers]
        finally:
            capture.launches, capture.buffers = None, []
        self.launches: list[tuple[Kernel, int, list[Any]]] = [
            (kernel, tasks, [_captured(x, frame) for x in arguments])
            for kernel, tasks, arguments in launches
        ]
        self.results: list[int] = []
        for result in returned if isinstance(returned, tuple | list) else [returned]:
            slot, offset = _place(result, frame) or (0, None)
            assert offset == 0 and result.nbytes == frame[slot].nbytes, "not a whole buffer"
            frame[slot] = result
            self.results.append(slot)
        self.buffers = [Layout(x.shape, x.dtype, x.strides) for x in frame[len(operands) :]]


def _captured(argument: Any, frame: Sequence[Any]) -> Any:
    if type(argument) is object:
        return Passed([id(x) for x in frame].index(id(argument)))
    if not isinstance(argument, np.ndarray):
        return argument
    if place := _place(argument, frame):
        return Pointer(*place)
    assert not argument.flags.writeable, "neither an operand, a buffer nor a constant"
    return argument


class _Program:
    """A table of jobs and then their arguments, whose words are picked anew for each call.

    They are picked from the ids of the operands and buffers, the operands, and constants.
    """

    __slots__ = ("_constants", "_count", "_makers", "_pack", "_pick", "_results", "_shared", "kept")

    def __init__(self, function: Callable[..., Any], operands: Sequence[Any]) -> None:
        captured = Capture(function, operands)
        self.kept: list[np.ndarray] = []
        self._constants: list[Any] = []
        self._makers = [allocator.maker(*buffer) for buffer in captured.buffers]
        self._results, self._count = itemgetter(*captured.results), len(captured.launches)
        self._shared = any(tasks > 1 for _, tasks, _ in captured.launches)
        arrays, jobs, picks = len(operands) + len(captured.buffers), list[int](), list[int]()

        def fixed(word: Any) -> int:
            self._constants.append(word)
            return arrays + len(operands) + len(self._constants) - 1

        for kernel, tasks, arguments in captured.launches:
            pool.check_tasks(tasks)
            distance = 8 * (JOB_WORDS * self._count - len(jobs) + len(picks))
            jobs += map(fixed, (kernel.address(), distance, tasks))
            for argument in arguments:
                if isinstance(argument, Passed):
                    picks.append(arrays + argument.slot)
                elif isinstance(argument, Pointer):
                    picks += [argument.slot, fixed(argument.offset)]
                elif isinstance(argument, np.ndarray):
                    self.kept.append(argument)
                    picks += [fixed(id(argument)), fixed(0)]
                else:
                    picks.append(fixed(argument))
        layout = "".join(kernel.layout for kernel, _, _ in captured.launches).replace("8x", "q")
        self._pack = struct.Struct("q" * len(jobs) + layout).pack
        self._pick = itemgetter(*jobs, *picks) if jobs else itemgetter(slice(0))

    def run(self, operands: Sequence[Any]) -> Any:
        frame = [*operands]
        for make in self._makers:
            frame.append(make())
        words = self._pick([*map(id, frame), *operands, *self._constants])
        pool.run_all(self._pack(*words), self._count, self._shared)
        return self._results(frame)


class _Programs(dict[tuple[Any, ...], _Program]):
    """Programs are dropped when they, or the constants that they keep, grow too many."""

    constant_bytes = 0

    def add(self, key: tuple[Any, ...], program: _Program) -> _Program:
        if len(self) >= _MOST_PROGRAMS or self.constant_bytes > _MOST_CONSTANT_BYTES:
            self.clear()
            self.constant_bytes = 0
        self.constant_bytes += sum(array.nbytes for array in program.kept)
        self[key] = program
        return program


_programs = _Programs()


class Replayed:
    """`function`, for operands whose shapes and dtypes are the same in every call.

    It must return one whole buffer or operand, or several. `into` counts as further operands.
    """

    __slots__ = ("function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *operands: Any, into: Sequence[np.ndarray] = ()) -> Any:
        if into:
            operands = (*operands, *into)
        parts: list[Any] = [self.function, pool.thread_count()]
        for operand in operands:
            if type(operand) is np.ndarray:
                parts.append(operand.strides)
        if (program := _programs.get(key := tuple(parts))) is None:
            program = _programs.add(key, _Program(self.function, operands))
        return program.run(operands)
