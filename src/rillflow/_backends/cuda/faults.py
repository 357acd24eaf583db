"""Bad values that a kernel finds, such as an index out of range, and that the next wait raises.

A builder passes `check(...)` to its kernel, which calls `require` and stays in bounds:

    fault = faults.check(commands, OutOfRange, "index {} is not below {}", "gather")
    commands.launch(_gather, grid, THREADS, fault, ...)

    with when(faults.require(fault, index < size, index, size)):
        ...

The first thread to fail fills in a record in pinned memory, so the earliest launch wins. The record
is claimed with the number of an epoch, which the host raises once it has read a fault. So each word
has writers on one side of the bus only, and a graph's replay needs nothing reset.
"""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rillflow._backends.cuda.buffers import Varying
from rillflow._backends.cuda.intrinsics import atomic
from rillflow._codegen.language import (
    ADDRESS,
    BOOL,
    F32,
    F64,
    I64,
    Pointer,
    Value,
    call_void,
    constant,
    emit,
    fold_lanes,
    statement,
    when,
    where,
)
from rillflow._core.callers import calling_operator
from rillflow._core.dispatch.errors import named

if TYPE_CHECKING:
    from rillflow._backends.cuda.backend import CudaBackend
    from rillflow._backends.cuda.commands import CommandList

# The record's words. The epoch has a cache line of its own.
_CLAIMED, _PUBLISHED, _SITE, _TYPE, _VALUE, _DETAILS, _EPOCH, _WORDS = 0, 1, 2, 3, 4, 5, 32, 48
_MOST_DETAILS = 4

_TYPES = {I64: int, F32: np.float32, F64: float, BOOL: bool}
_MOST_NAMES = 65536
_RECENT_CHECKS = 1024
_LATE = (
    "The GPU runs behind the program, so this was found late: results that were computed after"
    " that call may be wrong"
)


class _Check:
    """It can be found by its number while a launcher has it, or it is among the recent ones."""

    def __init__(self, error: type[Exception], message: str) -> None:
        self.error, self.message, self.number = error, message, next(_numbers)
        _checks[self.number] = self

    def site(self, operator: str) -> int:
        """The check and the name of its caller, in one word."""
        return self.number * _MOST_NAMES + _number_of(operator)

    def current_site(self, otherwise: str) -> int:
        return self.site(calling_operator(otherwise))


_numbers = itertools.count(1)
_checks: weakref.WeakValueDictionary[int, _Check] = weakref.WeakValueDictionary()
_check: Callable[..., _Check] = functools.lru_cache(_RECENT_CHECKS)(_Check)
_names = ["a kernel"]
_lock = threading.Lock()


@functools.lru_cache(_MOST_NAMES)
def _number_of(operator: str) -> int:
    with _lock:
        if len(_names) == _MOST_NAMES:
            return 0
        _names.append(operator)
        return len(_names) - 1


class _Record:
    """One GPU's fault."""

    def __init__(self, backend: CudaBackend) -> None:
        self._backend, self._process = backend, os.getpid()
        self._array = backend.pinned((_WORDS,), np.dtype("i8"), (8,), 8 * _WORDS)
        self._array[:], self._array[_EPOCH] = 0, 1
        self._words, self.address = self._array.data, self._array.ctypes.data
        backend.after_waiting.append(self._raise)
        atexit.register(self._report)

    def _raise(self) -> None:
        words = self._words
        if words[_PUBLISHED] != words[_EPOCH]:
            return
        with _lock:
            if words[_PUBLISHED] != words[_EPOCH]:  # Another thread has raised it.
                return
            copy = self._array.copy()
            words[_EPOCH] += 1
        raise _error(copy)

    def _report(self) -> None:
        if os.getpid() == self._process:
            try:
                self._backend.synchronize()
            except Exception as error:
                gpu, name = self._backend.index, type(error).__name__
                print(f"cuda:{gpu} has an error at exit. {name}: {error}", file=sys.stderr)


def _error(record: np.ndarray) -> Exception:
    number, name = divmod(int(record[_SITE]), _MOST_NAMES)
    check = _checks.get(number) or _Check(RuntimeError, "the value {} is not allowed")
    type, convert = list(_TYPES.items())[record[_TYPE]]
    value = convert((record.view("f8") if type.is_float else record)[_VALUE])
    reason = check.message.format(value, *record[_DETAILS:][:_MOST_DETAILS].tolist())
    return named(check.error(f"{reason}. {_LATE}."), _names[name], final=True)


_records: dict[CudaBackend, _Record] = {}


def check(
    commands: CommandList, error: type[Exception], message: str, operator: str
) -> tuple[int, int]:
    """The kernel's argument for `require`, which is two words.

    `message` is formatted with the value and the details. `operator` is blamed where the one that
    the user called is unknown.
    """
    backend, own = commands.backend, _check(error, message)
    if backend not in _records:
        _records.setdefault(backend, _Record(backend))
    current = functools.partial(own.current_site, operator)
    return _records[backend].address, Varying(own.site(operator), current)


def _scalar(x: Value) -> Value:
    return x.lane(0) if x.type.lanes > 1 else x


def report(fault: Sequence[Value], value: Value, *details: Value | int) -> None:
    """Record a bad scalar, with up to four integers, unless a fault is waiting to be raised."""
    assert len(details) <= _MOST_DETAILS
    address, site = map(_scalar, fault)
    record = Pointer(I64, emit(ADDRESS, f"inttoptr {address} to ptr").name)

    def read(word: int) -> Value:
        return emit(I64, f"load volatile i64, {record + word}, align 8")

    epoch = read(_EPOCH)
    # Reading first spares the bus an atomic operation for each of millions of threads.
    with when(read(_CLAIMED) < epoch), when(atomic("xchg", record, _CLAIMED, epoch) < epoch):
        type = value.type if value.type in _TYPES else I64
        record[_SITE], record[_TYPE] = site, constant(list(_TYPES).index(type), I64)
        record[_VALUE] = value.to(F64).reinterpret(I64) if type.is_float else value.to(I64)
        for word, x in enumerate(details, _DETAILS):
            record[word] = _scalar(x).to(I64) if isinstance(x, Value) else constant(x, I64)
        call_void("llvm.nvvm.membar.sys")
        statement(f"store volatile {epoch}, {record + _PUBLISHED}, align 8")


def require(fault: Sequence[Value], holds: Value, value: Value, *details: Any) -> Value:
    """`report` the value unless the condition holds, and give the condition. Both may be vectors.

    The two words of `fault` may be splat, so that they can be operands of `map_elements`.
    """
    if (lanes := holds.type.lanes) == 1:
        with when(~holds):
            report(fault, _scalar(value), *details)
        return holds
    with when(~fold_lanes(Value.__and__, holds)):
        values = value.splat(lanes)
        first = values.lane(lanes - 1)
        for lane in reversed(range(lanes - 1)):
            first = where(holds.lane(lane), first, values.lane(lane))
        report(fault, first, *details)
    return holds
