"""The native half of the thread pool, written in the kernel language.

One job runs at a time. Its unclaimed tasks are a range packed into one word, and a thread claims
a task by shrinking that range atomically. Even threads take from the front and odd ones from the
back, so each tends to meet the memory that it touched in the previous kernel.

The caller works too, and waits for tasks, not for workers: a job never depends on a worker
waking up. Workers spin for a while after a job, since the next usually follows at once, and then
sleep on a condition variable.
"""

import time
from enum import IntEnum

from rillflow._codegen.language import (
    ADDRESS,
    BOOL,
    I8,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    call,
    call_void,
    constant,
    either,
    emit,
    loop,
    repeat,
    stack,
    statement,
    target,
    tracing,
    when,
    where,
)
from rillflow._codegen.target import Target

JOB_WORDS = 3
MAX_TASKS = 2**31 - 1
_SPIN_NANOSECONDS = 2_000_000
_PAUSES_PER_YIELD = 32


class Field(IntEnum):
    """Where the pool's state lies, in 8-byte words. Contended fields have their own cache line."""

    UNCLAIMED = 0
    UNFINISHED = 16
    BUSY = 32
    KERNEL = 33
    ARGUMENTS = 34
    SLEEPERS = 48
    RETIRED = 49
    LONGER_SPIN = 50
    MUTEX = 64
    CONDITION = 80
    END = 96


def _read(at: Pointer) -> Value:
    return emit(I64, f"load atomic i64, {at} seq_cst, align 8")


def _write(at: Pointer, value: Value) -> None:
    statement(f"store atomic {value}, {at} seq_cst, align 8")


def _add(at: Pointer, amount: int) -> None:
    emit(I64, f"atomicrmw add {at}, i64 {amount} seq_cst")


def _replace(at: Pointer, old: Value, new: Value) -> Value:
    """Compare and swap; true on success."""
    pair = emit(I64, f"cmpxchg {at}, {old}, {new} seq_cst seq_cst")
    return emit(BOOL, f"extractvalue {{i64, i1}} {pair.name}, 1")


def _nanoseconds() -> Value:
    clock = stack(I64, 2)
    call(I32, "clock_gettime", constant(time.CLOCK_MONOTONIC, I32), clock)
    return clock[0] * 10**9 + clock[1]


def _pause() -> None:
    if target().is_x86:
        call_void("llvm.x86.sse2.pause")
    elif target().triple.startswith(("aarch64", "arm64")):
        call_void("llvm.aarch64.hint", constant(1, I32))


def _halves(unclaimed: Value) -> tuple[Value, Value]:
    return unclaimed >> 32, unclaimed & 0xFFFFFFFF


def _has_work(state: Pointer) -> Value:
    first, stop = _halves(_read(state + Field.UNCLAIMED))
    return first < stop


def _run_task(kernel: Pointer, arguments: Pointer, task: Value, scratch: Pointer) -> None:
    emit(ADDRESS, f"call ptr {kernel.name}({arguments}, {task}, {scratch})")


def _drain(state: Pointer, from_back: Value, scratch: Pointer) -> None:
    """Claim and run tasks until none is left.

    The job is read only after a claim succeeds: it cannot end while we hold one of its tasks.
    """
    with repeat() as claiming:
        unclaimed = _read(state + Field.UNCLAIMED)
        first, stop = _halves(unclaimed)
        claiming.stop_if(first >= stop)
        rest = where(from_back, unclaimed - 1, unclaimed + (1 << 32))
        with when(_replace(state + Field.UNCLAIMED, unclaimed, rest)):
            kernel, arguments = state.follow(Field.KERNEL, I8), state.follow(Field.ARGUMENTS, I8)
            _run_task(kernel, arguments, where(from_back, stop - 1, first), scratch)
            _add(state + Field.UNFINISHED, -1)


def _wake_sleepers(state: Pointer) -> None:
    with when(_read(state + Field.SLEEPERS) > 0):
        call(I32, "pthread_mutex_lock", state + Field.MUTEX)
        call(I32, "pthread_mutex_unlock", state + Field.MUTEX)
        call(I32, "pthread_cond_broadcast", state + Field.CONDITION)


def _sleep(state: Pointer) -> None:
    call(I32, "pthread_mutex_lock", state + Field.MUTEX)
    _add(state + Field.SLEEPERS, 1)
    with when(~_has_work(state) & (_read(state + Field.RETIRED) == 0)):
        call(I32, "pthread_cond_wait", state + Field.CONDITION, state + Field.MUTEX)
    _add(state + Field.SLEEPERS, -1)
    call(I32, "pthread_mutex_unlock", state + Field.MUTEX)


def worker_source(target: Target) -> str:
    """`work(worker)`, a thread's loop. `worker` holds the state, a scratch area and a number."""
    with tracing(target) as function:
        worker = Pointer(I64, "%worker")
        state, scratch, from_back = worker.follow(0, I64), worker.follow(1, I8), worker[2] % 2 == 1
        idle_since = Variable(_nanoseconds())
        with repeat() as life:
            life.stop_if(_read(state + Field.RETIRED) != 0)
            for _ in loop(0, _PAUSES_PER_YIELD):
                with when(_has_work(state)):
                    _drain(state, from_back, scratch)
                    idle_since.value = _nanoseconds()
                _pause()
            call(I32, "sched_yield")
            spin = _read(state + Field.LONGER_SPIN) + _SPIN_NANOSECONDS
            with when(_nanoseconds() - idle_since.value > spin):
                _sleep(state)
                idle_since.value = _nanoseconds()
        return function.module("work", "ptr %worker")


def sequence_source(target: Target) -> str:
    """`run_all(run, state, jobs, count, scratch)`.

    A job is three words: a kernel, how many bytes past the job its arguments lie, and its tasks.
    """
    with tracing(target) as function:
        jobs = Pointer(I64, "%jobs")
        for index in loop(0, Value(I64, "%count")):
            job = jobs + JOB_WORDS * index
            launch = f"{job.follow(0, I8)}, {job.cast(I8) + job[1]}, {job[2]}"
            emit(ADDRESS, f"call ptr %run(ptr %state, {launch}, ptr %scratch)")
        parameters = "ptr %run, ptr %state, ptr %jobs, i64 %count, ptr %scratch"
        return function.module("run_all", parameters)


def caller_source(target: Target) -> str:
    """`run(state, kernel, arguments, tasks, scratch)`, which returns when all tasks are done.

    With no state, or while another thread's job has the pool, the caller runs the tasks alone.
    """
    with tracing(target) as function:
        state, tasks = Pointer(I64, "%state"), Value(I64, "%tasks")
        kernel, arguments, scratch = (
            Pointer(I8, f"%{n}") for n in ("kernel", "arguments", "scratch")
        )
        zero, one = constant(0, I64), constant(1, I64)
        acquired = Variable(constant(0, BOOL))
        with when((tasks > 1) & emit(BOOL, f"icmp ne {state}, null")):
            acquired.value = _replace(state + Field.BUSY, zero, one)
        for shared in either(acquired.value):
            if not shared:
                for task in loop(0, tasks):
                    _run_task(kernel, arguments, task, scratch)
                continue
            state[Field.KERNEL] = Value(ADDRESS, kernel.name)
            state[Field.ARGUMENTS] = Value(ADDRESS, arguments.name)
            _write(state + Field.UNFINISHED, tasks)
            _write(state + Field.UNCLAIMED, tasks)
            _wake_sleepers(state)
            _drain(state, constant(0, BOOL), scratch)
            spins = Variable(zero)
            with repeat() as waiting:
                waiting.stop_if(_read(state + Field.UNFINISHED) == 0)
                _pause()
                spins.value += 1
                with when(spins.value % _PAUSES_PER_YIELD == 0):
                    call(I32, "sched_yield")
            _write(state + Field.BUSY, zero)
        parameters = "ptr %state, ptr %kernel, ptr %arguments, i64 %tasks, ptr %scratch"
        return function.module("run", parameters)
