"""A traced function as something that Python can launch on arrays."""

import inspect
import itertools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from rillflow._backends.cpu.runtime import pool
from rillflow._codegen import compiler
from rillflow._codegen.language import (
    BOOL,
    F32,
    F64,
    I8,
    I32,
    I64,
    Pointer,
    Type,
    Value,
    emit,
    statement,
    tracing,
    when,
    where,
)
from rillflow._codegen.target import Target, host

# A kernel's annotations say what each argument is: an array of some element, or a number.
Floats: TypeAlias = Pointer
Doubles: TypeAlias = Pointer
Ints: TypeAlias = Pointer
Words: TypeAlias = Pointer
Bools: TypeAlias = Pointer
Float: TypeAlias = Value
Double: TypeAlias = Value
Int: TypeAlias = Value

_ARRAYS: dict[str, Type] = {"Floats": F32, "Doubles": F64, "Ints": I64, "Words": I32, "Bools": I8}
NUMBER_FORMATS = {"Float": "d", "Double": "d", "Int": "q"}
"""How `struct` packs each kind of number."""

# An ndarray's data pointer follows its object header, as NumPy's C ABI guarantees. Reading it
# there, in the kernel, saves the microsecond that `ndarray.ctypes` takes for each argument.
_DATA_OFFSET = object.__basicsize__


class Task:
    """Which of a launch's tasks this is, and the running thread's scratch area."""

    def __init__(self, index: Value, scratch: Pointer) -> None:
        self.index, self.scratch = index, scratch

    def from_the_middle(self, tasks: Value) -> Value:
        """The index, reordered to start with the data that the last kernel left in cache.

        The pool hands out tasks from both ends, so that kernel finished in the middle.
        """
        half = tasks // 2
        return where(self.index < half, half, tasks + half) - 1 - self.index


class _Capture(threading.local):
    """While `launches` is a list, launches are appended to it and do not run. See `replay`."""

    launches: list[tuple["Kernel", int, Sequence[Any]]] | None = None
    buffers: list[np.ndarray]


capture = _Capture()


class Kernel:
    """`body(task, *arguments)`, compiled at its first launch.

    `kinds` names the kind of each argument. It defaults to the body's annotations, which must be
    unevaluated (`from __future__ import annotations`), and then `more` for its `*arguments`. A
    number is passed as one word, and an array as two: an ndarray, and an offset in bytes from its
    first element.
    """

    def __init__(
        self,
        body: Callable[..., None],
        kinds: Sequence[str] | None = None,
        more: Sequence[str] = (),
        interleaved: bool = False,
    ) -> None:
        if kinds is None:
            _, *parameters = inspect.signature(body).parameters.values()
            kinds = [*(p.annotation for p in parameters if p.kind is not p.VAR_POSITIONAL), *more]
        self._body, self.kinds, self._interleaved = body, kinds, interleaved
        self.layout = "".join(NUMBER_FORMATS.get(kind, "q8x") for kind in kinds)
        self._pack = struct.Struct(self.layout).pack
        self._address = 0

    def source(self, target: Target) -> str:
        with tracing(target.interleaved() if self._interleaved else target) as function:
            words = (Pointer(I64, "%arguments") + i for i in itertools.count())
            arguments = [_unpack(words, kind) for kind in self.kinds]
            self._body(Task(Value(I64, "%task"), Pointer(F32, "%scratch")), *arguments)
            return function.module("kernel", "ptr %arguments, i64 %task, ptr noalias %scratch")

    def address(self) -> int:
        if not self._address:
            self._address = compiler.load(self.source(host()), "kernel")
        return self._address

    def __call__(self, tasks: int, *arguments: Any) -> None:
        """Run `tasks` tasks on the pool. An array stands for the address of its first element."""
        if capture.launches is not None:
            capture.launches.append((self, tasks, arguments))
            return
        words = [id(x) if isinstance(x, np.ndarray) else x for x in arguments]
        try:
            packed = self._pack(*words)
        except struct.error as error:
            raise OverflowError("a number is too large to convert") from error
        pool.run(self._address or self.address(), packed, tasks)


def _unpack(words: Iterator[Pointer], kind: str) -> Value | Pointer:
    word = next(words)
    if kind in _ARRAYS:
        data = word.follow(0, I8).follow(_DATA_OFFSET, I8)
        return (data + next(words)[0]).cast(_ARRAYS[kind])
    return word[0] if kind == "Int" else word.cast(F64)[0].to(F32 if kind == "Float" else F64)


def is_same(a: Pointer, b: Pointer) -> Value:
    return emit(BOOL, f"icmp eq {a}, {b.name}")


def decline_if(condition: Value) -> None:
    """In an exact kernel that has written no operand yet: leave the call to the array kernel."""
    with when(condition):
        statement("ret ptr inttoptr (i64 1 to ptr)")
