"""Captured launches as a built-in function, which allocates, fills in their words and runs them.

A launch through ctypes costs more than a small kernel. So `launch` is written on CPython's API.
Each `builtin` is that one function with a table of its own.
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends.cpu.runtime import allocator, pool
from rillflow._backends.cpu.runtime.scheduler import JOB_WORDS
from rillflow._codegen import compiler, cpython
from rillflow._codegen.cpython import NULL, Frame, fields, items_of, words_of
from rillflow._codegen.language import (
    ADDRESS,
    BOOL,
    F64,
    I8,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    either,
    emit,
    larger,
    loop,
    when,
)
from rillflow._core.backend import ArrayLayout


class Fill(IntEnum):
    """What a word takes from an object: its address, its integer to add, or its float."""

    ADDRESS = 0
    INTEGER = 1
    FLOAT = 2


class Hole(NamedTuple):
    """A word that each call fills in. Slots count its arguments, and then its new arrays."""

    word: int
    fill: Fill
    slot: int


class _Header(IntEnum):
    """A table's first words. The results' slots, the holes, the jobs' words and buffers follow.

    A buffer is its rank, its shape and its strides, or else -1 if a function allocates it.
    """

    SCRATCH = 0
    HAS_FALLBACK = 1
    BUFFERS = 2
    JOBS = 3
    RESULTS = 4
    HOLES = 5
    WORDS = 6
    END = 7


class _Held(IntEnum):
    """What a function holds. It ends with each buffer's dtype, or its function."""

    TABLE = 0
    RUNNER = 1
    KEPT = 2
    FALLBACK = 3
    BUFFERS = 4


def _address(pointer: Pointer) -> Value:
    return emit(I64, f"ptrtoint {pointer} to i64")


class _Launch:
    """Traces the steps of one call. Python's objects are handled as 64-bit words.

    `frame` holds the slots, and `words` the jobs with their arguments.
    """

    def __init__(self, call: Frame) -> None:
        self.call, self.python, self.held, self.given = call, call.call, call.held, call.count
        self.table = table = words_of(self.held[_Held.TABLE])
        self.buffers = table[_Header.BUFFERS]
        self.results = table + _Header.END
        self.holes = self.results + table[_Header.RESULTS]
        self.template = self.holes + 3 * table[_Header.HOLES]
        self.memory = self.python(
            "PyMem_Malloc", 8 * (self.given + self.buffers + table[_Header.WORDS])
        )
        self.frame = fields(self.memory)
        self.words = self.frame + self.given + self.buffers
        self.succeeds = Variable(constant(True, BOOL))

    def allocate(self) -> None:
        position = Variable(self.table[_Header.WORDS])
        for i in loop(0, self.given):
            self.frame[i] = self.call.arguments[i]
        for i in loop(0, self.buffers):
            slot, maker = self.frame + self.given + i, self.held[i + _Held.BUFFERS]
            rank, shape = self.template[position.value], self.template + position.value + 1
            position.value += 1 + 2 * larger(rank, 0)
            slot[0] = NULL
            with when(self.succeeds.value & (rank < 0)):
                slot[0] = self.python("PyObject_CallNoArgs", maker)
            with when(self.succeeds.value & (rank >= 0)):
                self.python("Py_IncRef", maker)  # The array takes this reference to its dtype.
                slot[0] = self.python(
                    "PyArray_NewFromDescr", self.call.symbol("PyArray_Type"), maker,
                    rank.to(I32), shape, shape + rank, NULL, constant(0, I32), NULL,
                )  # fmt: skip
            self.succeeds.value = slot[0] != 0

    def fill_words(self) -> None:
        words = self.words
        for i in loop(0, self.table[_Header.WORDS]):
            words[i] = self.template[i]
        for i in loop(0, self.table[_Header.HOLES]):
            word, fill, slot = (self.holes[3 * i + field] for field in range(3))
            value = self.frame[slot]
            with when(fill == Fill.ADDRESS):
                words[word] = value
            with when(fill == Fill.INTEGER):
                words[word] += self.python("PyLong_AsLongLong", value)
            with when(fill == Fill.FLOAT):
                words[word] = self.python("PyFloat_AsDouble", value, result=F64).reinterpret(I64)
        self.succeeds.value = self.python("PyErr_Occurred") == 0

    def run_here(self) -> None:
        scratch = self.table.follow(_Header.SCRATCH, I8)
        for index in loop(0, self.table[_Header.JOBS]):
            job = self.words + JOB_WORDS * index
            kernel, arguments = job.follow(0, I8), job.cast(I8) + job[1]
            for task in loop(0, job[2]):
                with when(self.succeeds.value):
                    call = f"call ptr {kernel.name}({arguments}, {task}, {scratch})"
                    self.succeeds.value = _address(Pointer(I8, emit(ADDRESS, call).name)) == 0

    def run_in_pool(self) -> None:
        jobs = self.python("PyLong_FromVoidPtr", self.words)
        self.succeeds.value = jobs != 0
        with when(self.succeeds.value):
            outcome = self.python("PyObject_CallOneArg", self.held[_Held.RUNNER], jobs)
            self.succeeds.value = outcome != 0
            self.python("Py_DecRef", outcome)
            self.python("Py_DecRef", jobs)

    def collect(self, answer: Variable) -> None:
        count = self.table[_Header.RESULTS]
        with when(count == 1):
            answer.value = self.frame[self.results[0]]
            self.python("Py_IncRef", answer.value)
        with when(count != 1):
            answer.value = self.python("PyTuple_New", count)
            with when(answer.value != 0):
                for i in loop(0, count):
                    self.python("Py_IncRef", result := self.frame[self.results[i]])
                    items_of(answer.value)[i] = result

    def release(self) -> None:
        for i in loop(0, self.buffers):
            self.python("Py_DecRef", self.frame[self.given + i])
        self.python("PyMem_Free", self.memory)

    def fall_back(self) -> Value:
        self.python("PyErr_Clear")
        arguments = self.call.arguments, self.given, NULL
        return self.python("PyObject_Vectorcall", self.held[_Held.FALLBACK], *arguments)


def launch(call: Frame) -> Value:
    steps, answer = _Launch(call), Variable(NULL)
    with when(steps.memory == 0):
        call.call("PyErr_NoMemory")
    with when(steps.memory != 0):
        steps.allocate()
        is_allocated = steps.succeeds.value  # An allocation may run Python, and meet Ctrl-C.
        with when(steps.succeeds.value):
            steps.fill_words()
        with when(steps.succeeds.value):
            for is_brief in either(steps.table[_Header.SCRATCH] != 0):
                (steps.run_here if is_brief else steps.run_in_pool)()
        with when(steps.succeeds.value):
            steps.collect(answer)
        steps.release()
        has_fallback = steps.table[_Header.HAS_FALLBACK] != 0
        with when(is_allocated & ~steps.succeeds.value & has_fallback):
            answer.value = steps.fall_back()
    return answer.value


@functools.cache
def _scratch() -> int:
    """That of all brief jobs, which the GIL guards."""
    floats = allocator.aligned(pool.SCRATCH_FLOATS, np.dtype(np.float32))
    return compiler.immortal(floats).ctypes.data


def builtin(
    words: bytes,
    jobs: int,
    holes: Sequence[Hole],
    buffers: Sequence[ArrayLayout],
    results: Sequence[int],
    kept: Sequence[np.ndarray],
    *,
    is_shared: bool,
    is_brief: bool,
    fallback: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """A function that runs a table of `jobs`, and returns the slots in `results`.

    It checks nothing about its arguments. Brief jobs run with the GIL held, and the others go to
    the pool, if they are shared. `fallback` gets the call if a number does not fit its word, or if
    a brief job declines.
    """
    descriptions, makers = list[int](), list[Any]()
    for shape, dtype, strides in buffers:
        maker = allocator.maker(shape, dtype, strides)
        descriptions += [-1] if maker else [len(shape), *shape, *strides]
        makers.append(maker or dtype)
    counts = len(buffers), jobs, len(results), len(holes), len(words) // 8
    head = [_scratch() if is_brief else 0, fallback is not None, *counts, *results]
    head += [word for hole in holes for word in hole]
    table = array("q", head).tobytes() + words + array("q", descriptions).tobytes()
    runner = functools.partial(pool.run_all, count=jobs, shared=is_shared)
    return cpython.builtin(launch, table, runner, kept, fallback, *makers)
