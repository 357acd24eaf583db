"""Captured launches as a built-in function, which allocates, fills in their words and runs them.

A launch through ctypes costs more than a small kernel. So this is one function on CPython's API,
written in the kernel language. Each `builtin` is that function with a table of its own.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from array import array
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends.cpu.runtime import allocator, pool
from rillflow._backends.cpu.runtime.scheduler import JOB_WORDS
from rillflow._codegen import compiler
from rillflow._codegen.language import (
    ADDRESS,
    BOOL,
    F64,
    I8,
    I32,
    I64,
    Pointer,
    Type,
    Value,
    Variable,
    constant,
    either,
    emit,
    larger,
    loop,
    statement,
    tracing,
    when,
)
from rillflow._codegen.target import Target, host
from rillflow._core.backend import ArrayLayout


class Fill(IntEnum):
    """What a word takes from an object: its address, its integer to add, or its float."""

    ADDRESS = 0
    INTEGER = 1
    FLOAT = 2


class Patch(NamedTuple):
    """Slots count a call's arguments, and then the arrays that it allocates."""

    word: int
    fill: Fill
    slot: int


class _Header(IntEnum):
    """A table's first words. The results' slots, the patches, the jobs' words and buffers follow.

    A buffer is its rank, its shape and its strides, or else -1 if a function allocates it.
    """

    API = 0
    SCRATCH = 1
    HAS_FALLBACK = 2
    BUFFERS = 3
    JOBS = 4
    RESULTS = 5
    PATCHES = 6
    WORDS = 7
    END = 8


class _Held(IntEnum):
    """The tuple that a function holds. It ends with each buffer's dtype, or its function."""

    TABLE = 0
    RUNNER = 1
    KEPT = 2
    FALLBACK = 3
    BUFFERS = 4


_PYTHON_API = (
    "PyErr_Clear", "PyErr_NoMemory", "PyErr_Occurred", "PyFloat_AsDouble", "PyLong_AsLongLong",
    "PyLong_FromVoidPtr", "PyMem_Free", "PyMem_Malloc", "PyObject_CallNoArgs",
    "PyObject_CallOneArg", "PyObject_Vectorcall", "PyTuple_New", "Py_DecRef", "Py_IncRef",
)  # fmt: skip
_NUMPY_API = {"PyArray_Type": 2, "PyArray_NewFromDescr": 94}  # Indices that NumPy's ABI fixes.
_API = (*_PYTHON_API, *_NUMPY_API)
_TUPLE_ITEMS = tuple.__basicsize__ // 8
_BYTES_DATA = bytes.__basicsize__ - 1
_FASTCALL = 0x80
_NULL = constant(0, I64)


def _as_pointer(word: Value, element: Type = I64) -> Pointer:
    return Pointer(element, emit(ADDRESS, f"inttoptr {word} to ptr").name)


def _address(pointer: Pointer) -> Value:
    return emit(I64, f"ptrtoint {pointer} to i64")


class _Launch:
    """Traces the steps of one call. Python's objects are handled as 64-bit words.

    `frame` holds the slots, and `words` the jobs with their arguments.
    """

    def __init__(self) -> None:
        self.held, self.given = Pointer(I64, "%held") + _TUPLE_ITEMS, Value(I64, "%count")
        self.table = table = (self.held.follow(_Held.TABLE, I8) + _BYTES_DATA).cast(I64)
        self.api, self.buffers = table.follow(_Header.API, I64), table[_Header.BUFFERS]
        self.results = table + _Header.END
        self.patches = self.results + table[_Header.RESULTS]
        self.template = self.patches + 3 * table[_Header.PATCHES]
        self.memory = self.python(
            "PyMem_Malloc", 8 * (self.given + self.buffers + table[_Header.WORDS])
        )
        self.frame = _as_pointer(self.memory)
        self.words = self.frame + self.given + self.buffers
        self.succeeds = Variable(constant(True, BOOL))

    def python(self, name: str, *values: Value | Pointer, result: Type = I64) -> Value:
        callee = self.api.follow(_API.index(name), I8)
        return emit(result, f"call {result} {callee.name}({', '.join(map(str, values))})")

    def allocate(self) -> None:
        position = Variable(self.table[_Header.WORDS])
        for i in loop(0, self.given):
            self.frame[i] = Pointer(I64, "%arguments")[i]
        for i in loop(0, self.buffers):
            slot, maker = self.frame + self.given + i, self.held[i + _Held.BUFFERS]
            rank, shape = self.template[position.value], self.template + position.value + 1
            position.value += 1 + 2 * larger(rank, 0)
            slot[0] = _NULL
            with when(self.succeeds.value & (rank < 0)):
                slot[0] = self.python("PyObject_CallNoArgs", maker)
            with when(self.succeeds.value & (rank >= 0)):
                self.python("Py_IncRef", maker)  # The array takes this reference to its dtype.
                slot[0] = self.python(
                    "PyArray_NewFromDescr", self.api[_API.index("PyArray_Type")], maker,
                    rank.to(I32), shape, shape + rank, _NULL, constant(0, I32), _NULL,
                )  # fmt: skip
            self.succeeds.value = slot[0] != 0

    def fill_words(self) -> None:
        words = self.words
        for i in loop(0, self.table[_Header.WORDS]):
            words[i] = self.template[i]
        for i in loop(0, self.table[_Header.PATCHES]):
            word, fill, slot = (self.patches[3 * i + field] for field in range(3))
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
                    _as_pointer(answer.value)[i + _TUPLE_ITEMS] = result

    def release(self) -> None:
        for i in loop(0, self.buffers):
            self.python("Py_DecRef", self.frame[self.given + i])
        self.python("PyMem_Free", self.memory)

    def fall_back(self) -> Value:
        self.python("PyErr_Clear")
        arguments = Pointer(I64, "%arguments"), self.given, _NULL
        return self.python("PyObject_Vectorcall", self.held[_Held.FALLBACK], *arguments)


def source(target: Target) -> str:
    """`launch(held, arguments, count)`."""
    with tracing(target) as function:
        launch, answer = _Launch(), Variable(_NULL)
        with when(launch.memory == 0):
            launch.python("PyErr_NoMemory")
        with when(launch.memory != 0):
            launch.allocate()
            with when(launch.succeeds.value):
                launch.fill_words()
            with when(launch.succeeds.value):
                for is_brief in either(launch.table[_Header.SCRATCH] != 0):
                    (launch.run_here if is_brief else launch.run_in_pool)()
            with when(launch.succeeds.value):
                launch.collect(answer)
            launch.release()
            with when(~launch.succeeds.value & (launch.table[_Header.HAS_FALLBACK] != 0)):
                answer.value = launch.fall_back()
        statement(f"ret {_as_pointer(answer.value)}\nnever:")
        return function.module("launch", "ptr %held, ptr %arguments, i64 %count")


def _api_addresses() -> list[int | None]:
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    capsule = sys.modules["numpy._core._multiarray_umath"]._ARRAY_API
    numpy = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    python = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in _PYTHON_API]
    return [*python, *(numpy[index] for index in _NUMPY_API.values())]


class _Native(NamedTuple):
    bind: Callable[[tuple[Any, ...]], Callable[..., Any]]
    api: int
    scratch: int


@functools.cache
def _native() -> _Native:
    def words(*values: Any) -> int:
        return ctypes.addressof(compiler.immortal((ctypes.c_uint64 * len(values))(*values)))

    name = compiler.immortal(ctypes.create_string_buffer(b"launch"))
    method = words(ctypes.addressof(name), compiler.load(source(host()), "launch"), _FASTCALL, 0)
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    new = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    api = words(*_api_addresses())
    scratch = compiler.immortal(allocator.aligned(pool.SCRATCH_FLOATS, np.dtype(np.float32)))
    return _Native(lambda held: new(method, held, None), api, scratch.ctypes.data)


def has_gil() -> bool:
    """Brief jobs need it, to guard their one scratch area."""
    return getattr(sys, "_is_gil_enabled", lambda: True)()


def builtin(
    words: bytes,
    jobs: int,
    patches: Sequence[Patch],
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
    native, descriptions, makers = _native(), list[int](), list[Any]()
    for shape, dtype, strides in buffers:
        maker = allocator.maker(shape, dtype, strides)
        descriptions += [-1] if maker else [len(shape), *shape, *strides]
        makers.append(maker or dtype)
    counts = len(buffers), jobs, len(results), len(patches), len(words) // 8
    head = [native.api, native.scratch * is_brief, fallback is not None, *counts, *results]
    head += [word for patch in patches for word in patch]
    table = array("q", head).tobytes() + words + array("q", descriptions).tobytes()
    runner = functools.partial(pool.run_all, count=jobs, shared=is_shared)
    return native.bind((table, runner, kept, fallback, *makers))
