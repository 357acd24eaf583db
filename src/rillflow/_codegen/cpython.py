"""Built-in functions on CPython's and NumPy's C APIs, written in the kernel language.

Such a function is called as quickly as `len`. In its body an object is a 64-bit word, and a null
one is 0. It finds the API through a table, so its source is the same in every process.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import struct
import sys
from collections.abc import Callable
from typing import Any

from rillflow._codegen import compiler
from rillflow._codegen.language import (
    ADDRESS,
    I8,
    I64,
    Pointer,
    Type,
    Value,
    constant,
    emit,
    statement,
    tracing,
)
from rillflow._codegen.methods import FASTCALL, bound_method, method_definition
from rillflow._codegen.target import Target, host

_PYTHON_API = (
    "PyDict_GetItemWithError", "PyDict_Next", "PyErr_Clear", "PyErr_NoMemory", "PyErr_Occurred",
    "PyFloat_AsDouble", "PyList_GetItem", "PyLong_AsLongLong", "PyLong_FromSsize_t",
    "PyLong_FromVoidPtr", "PyMem_Free", "PyMem_Malloc", "PyObject_CallNoArgs",
    "PyObject_CallOneArg", "PyObject_Vectorcall", "PySet_Contains", "PyTuple_New", "Py_DecRef",
    "Py_IncRef",
)  # fmt: skip
_NUMPY_API = {"PyArray_Type": 2, "PyArray_NewFromDescr": 94}  # Indices that NumPy's ABI fixes.
_API = (*_PYTHON_API, *_NUMPY_API)
_HEADER_WORDS = object.__basicsize__ // 8

NULL = constant(0, I64)
HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()


def fields(word: Value, element: Type = I64) -> Pointer:
    """The memory at an address, such as an object's."""
    return Pointer(element, emit(ADDRESS, f"inttoptr {word} to ptr").name)


def type_of(value: Value) -> Value:
    return fields(value)[_HEADER_WORDS - 1]


def size_of(sequence: Value) -> Value:
    """The length of a tuple or a list."""
    return fields(sequence)[_HEADER_WORDS]


def items_of(items: Value) -> Pointer:
    """A tuple's items."""
    return fields(items) + tuple.__basicsize__ // 8


def words_of(data: Value) -> Pointer:
    """The contents of a `bytes`."""
    return (fields(data, I8) + (bytes.__basicsize__ - 1)).cast(I64)


class Frame:
    """A call of a built-in function: the objects that it has `held`, and its arguments."""

    def __init__(self) -> None:
        own = items_of(Value(I64, "%own"))
        self._api, self.held = words_of(own[0]), own + 1
        self.arguments, self.count = Pointer(I64, "%arguments"), Value(I64, "%count")

    def symbol(self, name: str) -> Value:
        return self._api[_API.index(name)]

    def call(self, name: str, *values: Value | Pointer, result: Type = I64) -> Value:
        """Call a function of the API."""
        callee = self._api.follow(_API.index(name), I8)
        return emit(result, f"call {result} {callee.name}({', '.join(map(str, values))})")


Body = Callable[[Frame], Value]
"""Gives a new reference to the result, or 0 with an exception set."""


def source(body: Body, target: Target) -> str:
    with tracing(target) as function:
        statement(f"ret {fields(body(Frame()))}\nnever:")
        return function.module("builtin", "i64 %own, ptr %arguments, i64 %count")


@functools.cache
def _api_table() -> bytes:
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    numpy = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    python = (ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in _PYTHON_API)
    return struct.pack(f"{len(_API)}P", *python, *(numpy[i] for i in _NUMPY_API.values()))


@functools.cache
def _definition(body: Body) -> int:
    address = compiler.load(source(body, host()), "builtin")
    return method_definition(body.__name__.strip("_"), address, FASTCALL)


def builtin(body: Body, *held: Any) -> Callable[..., Any]:
    """`body` as a function of positional arguments. It is compiled once, whatever it holds."""
    return bound_method(_definition(body), (_api_table(), *held), None)
