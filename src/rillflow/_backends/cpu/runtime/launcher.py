"""Captured launches as a built-in function, which allocates, fills in their words and runs them.

A launch through ctypes costs more than a small kernel. So this is one function on CPython's API,
written in the kernel language. Each `builtin` is that function with a table of its own.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends.cpu.runtime import allocator, pool
from rillflow._backends.cpu.runtime.scheduler import JOB_WORDS
from rillflow._codegen import compiler
from rillflow._codegen.language import (
    ADDRESS,
    F64,
    I8,
    I64,
    Pointer,
    Type,
    Value,
    Variable,
    constant,
    either,
    emit,
    loop,
    statement,
    tracing,
    when,
)
from rillflow._codegen.target import Target, host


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
    """A table's first words. The results' slots, the patches and the jobs' words follow."""

    API = 0
    SCRATCH = 1
    MAKERS = 2
    JOBS = 3
    RESULTS = 4
    PATCHES = 5
    WORDS = 6
    END = 7


class _Held(IntEnum):
    """The tuple that a function holds."""

    TABLE = 0
    RUNNER = 1
    KEPT = 2
    MAKERS = 3


_API = (
    "PyErr_NoMemory", "PyErr_Occurred", "PyFloat_AsDouble", "PyLong_AsLongLong",
    "PyLong_FromVoidPtr", "PyMem_Free", "PyMem_Malloc", "PyObject_CallNoArgs",
    "PyObject_CallOneArg", "PyTuple_New", "Py_DecRef", "Py_IncRef",
)  # fmt: skip
_TUPLE_ITEMS = tuple.__basicsize__ // 8
_BYTES_DATA = bytes.__basicsize__ - 1
_FASTCALL = 0x80


def _as_pointer(word: Value, element: Type = I64) -> Pointer:
    return Pointer(element, emit(ADDRESS, f"inttoptr {word} to ptr").name)


def _run_jobs(words: Pointer, count: Value, scratch: Pointer) -> None:
    for index in loop(0, count):
        job = words + JOB_WORDS * index
        kernel, arguments = job.follow(0, I8), job.cast(I8) + job[1]
        for task in loop(0, job[2]):
            emit(ADDRESS, f"call ptr {kernel.name}({arguments}, {task}, {scratch})")


def source(target: Target) -> str:
    """`launch(held, arguments, count)`. Python's objects are handled as 64-bit words."""
    with tracing(target) as function:
        held, given = Pointer(I64, "%held") + _TUPLE_ITEMS, Value(I64, "%count")
        table = (held.follow(_Held.TABLE, I8) + _BYTES_DATA).cast(I64)
        api = table.follow(_Header.API, I64)
        makers, results = table[_Header.MAKERS], table[_Header.RESULTS]
        slots = table + _Header.END
        patches = slots + results
        template = patches + 3 * table[_Header.PATCHES]

        def python(name: str, *values: Value, result: Type = I64) -> Value:
            callee = api.follow(_API.index(name), I8)
            return emit(result, f"call {result} {callee.name}({', '.join(map(str, values))})")

        answer, zero = Variable(constant(0, I64)), constant(0, I64)
        memory = python("PyMem_Malloc", 8 * (given + makers + table[_Header.WORDS]))
        with when(memory == 0):
            python("PyErr_NoMemory")
        with when(memory != 0):
            frame = _as_pointer(memory)
            words, is_whole = frame + given + makers, Variable(zero == 0)
            for i in loop(0, given):
                frame[i] = Pointer(I64, "%arguments")[i]
            for i in loop(0, makers):
                frame[given + i] = zero
                with when(is_whole.value):
                    frame[given + i] = made = python("PyObject_CallNoArgs", held[i + _Held.MAKERS])
                    is_whole.value = made != 0
            with when(is_whole.value):
                for i in loop(0, table[_Header.WORDS]):
                    words[i] = template[i]
                for i in loop(0, table[_Header.PATCHES]):
                    word, fill, value = (
                        patches[3 * i],
                        patches[3 * i + 1],
                        frame[patches[3 * i + 2]],
                    )
                    with when(fill == Fill.ADDRESS):
                        words[word] = value
                    with when(fill == Fill.INTEGER):
                        words[word] += python("PyLong_AsLongLong", value)
                    with when(fill == Fill.FLOAT):
                        words[word] = python("PyFloat_AsDouble", value, result=F64).reinterpret(I64)
                is_whole.value = python("PyErr_Occurred") == 0
            with when(is_whole.value):
                for is_brief in either(table[_Header.SCRATCH] != 0):
                    if is_brief:
                        _run_jobs(words, table[_Header.JOBS], table.follow(_Header.SCRATCH, I8))
                        continue
                    jobs = python("PyLong_FromVoidPtr", memory + 8 * (given + makers))
                    is_whole.value = jobs != 0
                    with when(is_whole.value):
                        outcome = python("PyObject_CallOneArg", held[_Held.RUNNER], jobs)
                        is_whole.value = outcome != 0
                        python("Py_DecRef", outcome)
                        python("Py_DecRef", jobs)
            with when(is_whole.value & (results == 1)):
                answer.value = frame[slots[0]]
                python("Py_IncRef", answer.value)
            with when(is_whole.value & (results != 1)):
                answer.value = python("PyTuple_New", results)
                with when(answer.value != 0):
                    for i in loop(0, results):
                        python("Py_IncRef", frame[slots[i]])
                        _as_pointer(answer.value)[i + _TUPLE_ITEMS] = frame[slots[i]]
            for i in loop(0, makers):
                python("Py_DecRef", frame[given + i])
            python("PyMem_Free", memory)
        statement(f"ret {_as_pointer(answer.value)}\nnever:")
        return function.module("launch", "ptr %held, ptr %arguments, i64 %count")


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
    api = words(*(ctypes.cast(ctypes.pythonapi[x], ctypes.c_void_p).value for x in _API))
    scratch = compiler.immortal(allocator.aligned(pool.SCRATCH_FLOATS, np.dtype(np.float32)))
    return _Native(lambda held: new(method, held, None), api, scratch.ctypes.data)


def builtin(
    words: bytes,
    jobs: int,
    patches: Sequence[Patch],
    makers: Sequence[Callable[[], np.ndarray]],
    results: Sequence[int],
    kept: Sequence[np.ndarray],
    *,
    is_shared: bool,
    is_brief: bool,
) -> Callable[..., Any]:
    """A function that runs a table of `jobs`, and returns the slots in `results`.

    It checks nothing about its arguments. Jobs that are brief run with the GIL held, which also
    guards their one scratch area. The others go to the pool, if they are shared.
    """
    native = _native()
    is_brief = is_brief and not is_shared and getattr(sys, "_is_gil_enabled", lambda: True)()
    counts = len(makers), jobs, len(results), len(patches), len(words) // 8
    head = [native.api, native.scratch * is_brief, *counts, *results]
    head += [word for patch in patches for word in patch]
    runner = functools.partial(pool.run_all, count=jobs, shared=is_shared)
    return native.bind((struct.pack(f"{len(head)}q", *head) + words, runner, kept, *makers))
