"""Running a function's kernel launches again without its Python.

Between large kernels the interpreter's code and data have left the caches, so the views, plans
and tables around a launch cost several times what a loop over them would suggest. A function that
only allocates (with `empty` from here), takes views and launches kernels does the same for all
operands with the same strides. So once it has had a few calls, it runs on dummy operands, which
captures its launches.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends.cpu.runtime import allocator, launcher, pool
from rillflow._backends.cpu.runtime.kernel import NUMBER_FORMATS, Kernel, capture
from rillflow._backends.cpu.runtime.launcher import Fill, Hole
from rillflow._backends.cpu.runtime.scheduler import JOB_WORDS
from rillflow._codegen.cpython import HAS_GIL
from rillflow._core.backend import ArrayLayout
from rillflow._core.modes import caches

_MOST_PROGRAMS, _MOST_CONSTANT_BYTES = 8192, 128 * 2**20
_BRIEF_BYTES = 256 * 1024
_DIRECT_CALLS = 8  # A capture costs several calls, and many shapes come only once.
_SMALL_BYTES = 64 * 1024  # Beside a larger operand it costs little, so it follows the first call.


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


Layout = ArrayLayout


def _span(array: np.ndarray | Layout) -> int:
    steps = zip(array.shape, array.strides, strict=True)
    return array.dtype.itemsize + sum((size - 1) * stride for size, stride in steps)


def _dummy(operand: Any) -> Any:
    """Memory that is never touched, for an array. For a number, an object that cannot compute."""
    if not isinstance(operand, np.ndarray | Layout):
        return None if operand is None else object()
    memory = np.empty(_span(operand), np.uint8)
    return np.ndarray(operand.shape, operand.dtype, memory, 0, operand.strides)


class _Frame:
    """The operands and then the buffers, and which of them an array is a view of."""

    def __init__(self, slots: list[Any]) -> None:
        self.slots = slots
        self._by_owner = {id(_owner(x)): slot for slot, x in enumerate(slots)}

    def place(self, array: np.ndarray) -> Pointer | None:
        if (slot := self._by_owner.get(id(_owner(array)))) is None:
            return None
        whole = self.slots[slot]
        return Pointer(slot, 0 if array is whole else array.ctypes.data - whole.ctypes.data)

    def captured(self, argument: Any) -> Any:
        if type(argument) is object:
            return Passed(self._by_owner[id(argument)])
        if not isinstance(argument, np.ndarray):
            return argument
        if place := self.place(argument):
            return place
        assert not argument.flags.writeable, "neither an operand, a buffer nor a constant"
        return argument


def _owner(value: Any) -> Any:
    while (base := getattr(value, "base", None)) is not None:
        value = base
    return value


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
            frame = _Frame([*dummies, *capture.buffers])
        finally:
            capture.launches, capture.buffers = None, []
        self.launches: list[tuple[Kernel, int, list[Any]]] = [
            (kernel, tasks, [frame.captured(x) for x in arguments])
            for kernel, tasks, arguments in launches
        ]
        self.results: list[int] = []
        for result in returned if isinstance(returned, tuple | list) else [returned]:
            slot, offset = frame.place(result) or (0, None)
            assert offset == 0 and result.nbytes == frame.slots[slot].nbytes, "not a whole buffer"
            frame.slots[slot] = result
            self.results.append(slot)
        self.buffers = [Layout(x.shape, x.dtype, x.strides) for x in frame.slots[len(operands) :]]


def make_program(
    function: Callable[..., Any],
    operands: Sequence[Any],
    fallback: Callable[..., Any] | None = None,
) -> Program:
    """A function's launches as a built-in one. With a `fallback` they must be brief."""
    captured = Capture(function, operands)
    arrays = [x for x in operands if isinstance(x, np.ndarray | Layout)]
    widths = [1 + isinstance(x, np.ndarray | Layout) for x in operands] + [1] * len(
        captured.buffers
    )
    slots = list(itertools.accumulate(widths, initial=0))
    count = len(captured.launches)
    jobs, words, holes, kept = list[int](), list[Any](), list[Hole](), list[np.ndarray]()
    for kernel, tasks, arguments in captured.launches:
        pool.check_tasks(tasks)
        jobs += kernel.address(), 8 * (JOB_WORDS * count - len(jobs) + len(words)), tasks
        for argument, kind in zip(arguments, kernel.kinds, strict=True):
            at = JOB_WORDS * count + len(words)
            if isinstance(argument, Passed):
                fill = Fill.FLOAT if NUMBER_FORMATS[kind] == "d" else Fill.INTEGER
                holes.append(Hole(at, fill, slots[argument.slot]))
                words.append(0)
            elif isinstance(argument, Pointer):
                holes.append(Hole(at, Fill.ADDRESS, slots[argument.slot]))
                if argument.slot < len(operands):
                    holes.append(Hole(at + 1, Fill.INTEGER, slots[argument.slot] + 1))
                words += 0, argument.offset
            elif isinstance(argument, np.ndarray):
                kept.append(argument)
                words += id(argument), 0
            else:
                words.append(argument)
    layout = "".join(kernel.layout for kernel, _, _ in captured.launches).replace("8x", "q")
    is_shared = any(tasks > 1 for _, tasks, _ in captured.launches)
    is_brief = not is_shared and sum(map(_span, [*arrays, *captured.buffers])) <= _BRIEF_BYTES
    run = launcher.builtin(
        struct.pack("q" * len(jobs) + layout, *jobs, *words),
        count,
        holes,
        captured.buffers,
        [slots[slot] for slot in captured.results],
        kept,
        is_shared=is_shared,
        is_brief=fallback is not None or (is_brief and HAS_GIL),
        fallback=fallback,
    )
    made = [*operands, *captured.buffers]
    strides = [made[slot].strides for slot in captured.results]
    return Program(run, strides, sum(x.nbytes for x in kept))


class Program(NamedTuple):
    run: Callable[..., Any]
    """Takes an array and an offset in bytes for each array, and any other operand as it is."""
    result_strides: list[tuple[int, ...]]
    constant_bytes: int


class _Programs(dict[tuple[Any, ...], Program]):
    """Programs are dropped when they, or the constants that they keep, grow too many."""

    constant_bytes = 0

    def add(self, key: tuple[Any, ...], program: Program) -> Program:
        if self.constant_bytes > _MOST_CONSTANT_BYTES:
            caches.clear()  # Plans hold programs too.
        elif len(self) >= _MOST_PROGRAMS:
            self.clear()
        self.constant_bytes += program.constant_bytes
        self[key] = program
        return program


_programs = _Programs()


@caches.register
def _forget_programs() -> None:
    _programs.clear()
    _programs.constant_bytes = 0


class Replayed:
    """`function`, for operands whose shapes and dtypes are the same in every call.

    It must return one whole buffer or operand, or several. `into` counts as further operands.
    """

    __slots__ = ("_calls", "function")

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self._calls = function, 0

    def program(self, operands: Sequence[Any]) -> Program:
        """For operands that are arrays or their layouts."""
        parts: list[Any] = [self.function, pool.thread_count()]
        parts += [x.strides for x in operands if type(x) in (np.ndarray, Layout)]
        key = tuple(parts)
        return _programs.get(key) or _programs.add(key, make_program(self.function, operands))

    def __call__(self, *operands: Any, into: Sequence[np.ndarray] = ()) -> Any:
        if into:
            operands = (*operands, *into)
        if self._calls < _DIRECT_CALLS or capture.launches is not None:
            is_large = any(type(x) is np.ndarray and x.nbytes > _SMALL_BYTES for x in operands)
            self._calls += _DIRECT_CALLS if is_large else 1
            made = self.function(*operands)
            return made[0] if isinstance(made, tuple | list) and len(made) == 1 else made
        words: list[Any] = []
        for x in operands:
            words += (x, 0) if isinstance(x, np.ndarray) else (x,)
        return self.program(operands).run(*words)
