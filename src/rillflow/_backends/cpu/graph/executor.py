"""Replaying a bound program, with no dispatch, and no allocation but of its outputs.

Launches lie in one table, and native code runs consecutive ones. Python only writes in the
addresses of the caller's arrays and the symbolic scalars, and runs the kernels that are NumPy's.
"""

from __future__ import annotations

import functools
import itertools
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillflow import _system
from rillflow._backends.cpu.graph.binding import CpuBinding, Launch, PythonCall
from rillflow._backends.cpu.runtime import allocator, pool
from rillflow._backends.cpu.runtime.scheduler import JOB_WORDS
from rillflow._core.device import CPU
from rillflow._core.modes import quietly
from rillflow._core.spec import Shape
from rillflow._core.symbolic import SymbolicScalar
from rillflow._graph.binding import BufferView
from rillflow._graph.executable import Executable
from rillflow._graph.interpreter import add_origin
from rillflow._graph.ir import Program
from rillflow._graph.memory import plan_memory

_BYTE = np.dtype(np.uint8)
_MOST_BINDINGS = 4
_LARGE = 2**14  # In elements. From here on a tuned copy beats NumPy's.


class Arena:
    """Memory for the intermediate values of programs that take turns."""

    def __init__(self) -> None:
        self.memory, self.lock = np.empty(0, _BYTE), _system.fork_safe_lock()
        self._users: weakref.WeakSet[_BoundProgram] = weakref.WeakSet()

    def reserve(self, bound: _BoundProgram) -> None:
        if bound.arena_bytes > self.memory.size:
            for user in self._users:
                user.forget_memory()
            self.memory = allocator.aligned(bound.arena_bytes, _BYTE)
        self._users.add(bound)

    def run(self, bound: _BoundProgram, *arguments: Any) -> list[np.ndarray]:
        return bound.run(self.memory, *arguments)


class LeasedArena(Arena):
    """Takes memory from the allocator for each run, so that eager code can use it in between."""

    def reserve(self, bound: _BoundProgram) -> None:
        pass

    def run(self, bound: _BoundProgram, *arguments: Any) -> list[np.ndarray]:
        try:
            return bound.run(allocator.empty((bound.arena_bytes,), _BYTE), *arguments)
        finally:
            bound.forget_memory()


def _array(memory: np.ndarray, offset: int, view: BufferView) -> np.ndarray:
    if not offset and (memory.shape, memory.dtype, memory.strides) == view[2:]:
        return memory
    if not all(view.shape):
        return np.empty(view.shape, view.dtype)
    return np.ndarray(view.shape, view.dtype, memory.ravel("K"), offset, view.strides)


class _PreparedCall:
    """A `PythonCall`, with the arrays that are the same in every run looked up already."""

    def __init__(self, call: PythonCall, arena: np.ndarray) -> None:
        self._kernel, self._node, self._count = call.kernel, call.node, len(call.operands)
        self._arguments: list[Any] = [*call.operands, *call.results]
        self._varying: list[tuple[int, Any]] = []
        for i, x in enumerate(self._arguments):
            if type(x) is SymbolicScalar or (type(x) is BufferView and x.buffer.slot is not None):
                self._varying.append((i, x))
            elif type(x) is BufferView:
                memory = arena if x.buffer.array is None else x.buffer.array
                self._arguments[i] = _array(memory, x.buffer.offset + x.offset, x)
        large = any(np.prod(view.shape) >= _LARGE for view in call.results)
        self._store = _store_large if large else _store

    def __call__(self, slots: Sequence[np.ndarray], numbers: Sequence[Any]) -> None:
        arguments = self._arguments.copy()
        for i, x in self._varying:
            is_symbolic = type(x) is SymbolicScalar
            arguments[i] = (
                numbers[x.index] if is_symbolic else _array(slots[x.buffer.slot], x.offset, x)
            )
        try:
            results = self._kernel(*arguments[: self._count])
        except (RuntimeError, IndexError, ValueError) as error:
            if self._node is not None:
                add_origin(error, self._node)
            raise
        if isinstance(results, tuple | list):
            for target, result in zip(arguments[self._count :], results, strict=True):
                self._store(target, result)
        else:
            self._store(arguments[-1], results)


def _store(target: np.ndarray, result: Any) -> None:
    target[...] = result


def _store_large(target: np.ndarray, result: Any) -> None:
    same = isinstance(result, np.ndarray) and result.dtype == target.dtype
    (CPU._backend.copy if same else _store)(target, result)


class _Table:
    """The words of all launches' arguments, and which of them change between runs."""

    def __init__(self, launches: Sequence[Launch], arena_slot: int) -> None:
        nbytes = sum(struct.calcsize(launch.kernel.layout) for launch in launches)
        self.words = np.zeros(nbytes // 8, np.int64)
        self._reals, self._kept = self.words.view(np.float64), list[Any]()
        self._whole_numbers: list[tuple[int, int]] = []
        arrays, reals, jobs, at = list[Any](), list[Any](), [], 0
        for kernel, tasks, arguments in launches:
            jobs.append((kernel.address(), self.words.ctypes.data + 8 * at, tasks))
            for kind, x in zip(kernel.layout.replace("q8x", "a"), arguments, strict=True):
                if type(x) is SymbolicScalar:
                    (reals if kind == "d" else self._whole_numbers).append((at, x.index))
                elif kind != "a":
                    (self._reals if kind == "d" else self.words)[at] = x
                elif type(x) is BufferView and x.buffer.array is None:
                    arrays.append((at, arena_slot if x.buffer.slot is None else x.buffer.slot))
                    self.words[at + 1] = x.buffer.offset + x.offset
                else:
                    array, offset = (x.buffer.array, x.offset) if type(x) is BufferView else (x, 0)
                    self._kept.append(array)
                    self.words[at : at + 2] = id(array), offset
                at += 1 + (kind == "a")
        self.jobs = np.array(jobs, np.int64).reshape(-1, JOB_WORDS)
        self.jobs[:, 1] -= self.jobs.ctypes.data + 8 * JOB_WORDS * np.arange(len(jobs))
        self._array_words, self._slots = np.array(arrays, np.intp).reshape(-1, 2).T.copy()
        self._real_words = np.array([word for word, _ in reals], np.intp)
        self._real_indices = [index for _, index in reals]

    def fill(self, slots: Sequence[np.ndarray], numbers: Sequence[Any]) -> None:
        addresses = np.fromiter(map(id, slots), np.int64, len(slots))
        self.words[self._array_words] = addresses[self._slots]
        if self._real_indices:
            self._reals[self._real_words] = [numbers[i] for i in self._real_indices]
        for word, index in self._whole_numbers:
            self.words[word] = numbers[index]


def _run_launches(jobs: int, count: int, slots: object, numbers: object) -> None:
    pool.run_all(jobs, count)


class _BoundProgram:
    """A program's launches and buffers, for one set of input strides."""

    def __init__(self, program: Program, input_strides: Sequence[Shape]) -> None:
        binding = CpuBinding(program, input_strides)
        buffers = [x for x in binding.buffers if x.is_in_arena]
        self.arena_bytes = plan_memory(buffers, allocator.ALIGNMENT)
        self.copied_bytes, self._actions = binding.copied_bytes, binding.actions
        self._outputs = [
            allocator.maker(*view.layout) or functools.partial(allocator.empty, *view.layout)
            for view in binding.outputs
        ]
        launches = [action for action in binding.actions if isinstance(action, Launch)]
        self._table = _Table(launches, len(program.inputs) + len(program.outputs))
        self._steps: list[Callable[..., None]] = []
        self._holds_arrays = len(launches) < len(binding.actions)

    def _prepare(self, memory: np.ndarray) -> None:
        self._steps, jobs = [], self._table.jobs.ctypes.data
        for kind, group in itertools.groupby(self._actions, type):
            actions: list[Any] = list(group)
            if kind is Launch:
                self._steps.append(functools.partial(_run_launches, jobs, len(actions)))
                jobs += 8 * JOB_WORDS * len(actions)
            else:
                self._steps += [_PreparedCall(action, memory) for action in actions]

    def run(
        self, memory: np.ndarray, inputs: Sequence[np.ndarray], numbers: Sequence[Any]
    ) -> list[np.ndarray]:
        if not self._steps:
            self._prepare(memory)
        outputs = [allocate() for allocate in self._outputs]
        slots = [*inputs, *outputs, memory]
        self._table.fill(slots, numbers)
        for step in self._steps:
            step(slots, numbers)
        return outputs

    def forget_memory(self) -> None:
        if self._holds_arrays:
            self._steps = []


class CpuExecutable(Executable):
    """Binds its program once for each set of input strides."""

    def __init__(self, program: Program, arena: Arena | None) -> None:
        super().__init__(program)
        self._arena = arena or LeasedArena()
        if arena is not None:
            allocator.release_idle()  # The arena replaces the memory that eager steps left idle.
        self._bound: dict[tuple[Shape, ...], _BoundProgram] = {}

    def _bound_for(self, inputs: Sequence[np.ndarray]) -> _BoundProgram:
        key = tuple([array.strides for array in inputs])
        if (bound := self._bound.get(key)) is None:
            if len(self._bound) >= _MOST_BINDINGS:
                del self._bound[next(iter(self._bound))]
            self._arena.reserve(bound := _BoundProgram(self.program, key))
            self._bound[key] = bound
        return bound

    def prepare(self, inputs: Sequence[np.ndarray], numbers: Sequence[Any]) -> int:
        with self._arena.lock:
            return self._bound_for(inputs).copied_bytes

    def _run(self, inputs: Sequence[np.ndarray], numbers: Sequence[Any]) -> list[np.ndarray]:
        with self._arena.lock:
            return quietly(self._arena.run, self._bound_for(inputs), inputs, numbers)
