"""The thread pool: starts and retires native workers, and hands them jobs."""

import ctypes
import functools
import threading
from collections.abc import Callable

import numpy as np

from rillflow import _cores, _lazy, _system
from rillflow._backends.cpu.runtime import allocator, scheduler
from rillflow._backends.cpu.runtime.scheduler import Field
from rillflow._codegen import compiler
from rillflow._codegen.language import ADDRESS, I64, Value, emit, loop, tracing
from rillflow._codegen.target import host

MAX_THREADS = 1024
SCRATCH_FLOATS = 512 * 1024
"""The size of each thread's own scratch area, which a task may use as it likes."""


class _ThreadPool:
    """Worker threads and the state that they share. Its memory is never freed."""

    def __init__(self, workers: int) -> None:
        self._state = compiler.immortal(allocator.aligned(Field.END, np.dtype(np.int64)))
        self._state.fill(0)
        self.address = self._state.ctypes.data
        mutex, condition = (self._state[at:].ctypes.data for at in (Field.MUTEX, Field.CONDITION))
        self._threads = _system.NativeThreads(mutex, condition)
        self._arguments: list[np.ndarray] = compiler.immortal([])
        work = compiler.load(scheduler.worker_source(host()), "work")
        for number in range(1, workers + 1):
            scratch = allocator.aligned(SCRATCH_FLOATS, np.dtype(np.float32))
            argument = np.array([self.address, scratch.ctypes.data, number], np.int64)
            self._arguments += [argument, scratch]
            if not self._threads.start(work, argument.ctypes.data):
                break  # The system allows no more threads, and jobs finish with any number.

    def retire(self) -> None:
        self._state[Field.RETIRED] = 1
        self._threads.join()
        self._arguments.clear()


class _Caller(threading.local):
    @_lazy.attribute
    def scratch(self) -> ctypes.c_void_p:
        """The pointer holds the memory: shutdown may clear a daemon thread's locals in a kernel."""
        memory = allocator.aligned(SCRATCH_FLOATS, np.dtype(np.float32))
        return memory.ctypes.data_as(ctypes.c_void_p)


_lock = _system.fork_safe_lock()
_caller = _Caller()
_pool: _ThreadPool | None = None
_thread_count: int | None = None
_can_share = _system.has_native_threads()  # If not, the calling thread runs every task.


def _reset_in_child() -> None:
    """Threads do not survive `fork`, so the child starts its own when it first needs them."""
    global _pool
    _pool = None


_system.around_fork(after_in_child=_reset_in_child)


def thread_count() -> int:
    global _thread_count
    if _thread_count is None:
        _thread_count = min(_cores.default_thread_count(), MAX_THREADS) if _can_share else 1
    return _thread_count


def set_thread_count(count: int) -> None:
    global _pool, _thread_count
    with _lock:
        if _can_share and count != _thread_count:
            old, _pool, _thread_count = _pool, None, count
            if old is not None:
                old.retire()


def spin_longer(nanoseconds: int) -> None:
    """Keep idle workers awake for longer than usual. A virtual machine is slow to wake a core."""
    if (pool := _pool) is not None:
        pool._state[Field.LONGER_SPIN] = nanoseconds


def _start_pool() -> _ThreadPool:
    global _pool
    with _lock:
        if _pool is None:
            _pool = _ThreadPool(thread_count() - 1)
        return _pool


def _lone_caller_source() -> str:
    """`scheduler.caller_source` without a pool, and so without a call to the system."""
    with tracing(host()) as function:
        for task in loop(0, Value(I64, "%tasks")):
            emit(ADDRESS, f"call ptr %kernel(ptr %arguments, {task}, ptr %scratch)")
        parameters = "ptr %state, ptr %kernel, ptr %arguments, i64 %tasks, ptr %scratch"
        return function.module("run", parameters)


def _caller_address() -> int:
    source = scheduler.caller_source(host()) if _can_share else _lone_caller_source()
    return compiler.load(source, "run")


@functools.cache
def _native_run() -> Callable[..., None]:
    address, size = ctypes.c_void_p, ctypes.c_int64
    prototype = ctypes.CFUNCTYPE(None, address, address, ctypes.c_char_p, size, address)
    return prototype(_caller_address())


def check_tasks(tasks: int) -> None:
    if tasks > scheduler.MAX_TASKS:
        raise RuntimeError(f"a kernel can run at most {scheduler.MAX_TASKS} tasks, not {tasks}")


def run(kernel: int, arguments: bytes, tasks: int) -> None:
    """Call `kernel(arguments, task, scratch)` for each task, without holding the GIL."""
    check_tasks(tasks)
    state = (_pool or _start_pool()).address if tasks > 1 and thread_count() > 1 else None
    _native_run()(state, kernel, arguments, tasks, _caller.scratch)


@functools.cache
def _native_run_all() -> Callable[..., None]:
    address, size = ctypes.c_void_p, ctypes.c_int64
    prototype = ctypes.CFUNCTYPE(None, address, address, address, size, address)
    function = prototype(compiler.load(scheduler.sequence_source(host()), "run_all"))
    return functools.partial(function, _caller_address())


def run_all(jobs: int | bytes, count: int, shared: bool = True) -> None:
    """`run` each job in a table, with no Python in between. See `scheduler.sequence_source`."""
    state = (_pool or _start_pool()).address if shared and thread_count() > 1 else None
    _native_run_all()(state, jobs, count, _caller.scratch)
