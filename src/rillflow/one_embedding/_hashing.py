"""Hashing keys: to ranks, and in tables that number them.

A key is an int64 that holds an id's bits, zero-extended. A hash table is an array of pairs, a key
and its number plus 1, which is probed linearly. It must stay at most half full.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rillflow._backends.cpu.runtime import allocator
from rillflow._backends.cpu.runtime.kernel import Int, Ints, Kernel, Task
from rillflow._codegen.language import (
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    repeat,
    smaller,
    when,
    where,
)

INT64 = np.dtype(np.int64)
SALT = int.from_bytes(os.urandom(8), "little", signed=True)
"""No result depends on it. It keeps a data set's ids from colliding in every run."""

_PRIMES = [
    x - (x >> 63 << 64)
    for x in (
        0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63,
        0x27D4EB2F165667C5,
    )
]  # fmt: skip
_SHARDING_SEED = 1
_TASK_KEYS = 2048
_AHEAD = 12


def _rotated(x: Value, bits: int) -> Value:
    return x << bits | x >> (64 - bits)


def xxh64(word: Value, seed: Value) -> Value:
    """XXH64 of eight bytes, in a kernel."""
    first, second, third, fourth, fifth = _PRIMES
    state = (seed + (fifth + 8)) ^ (_rotated(word * second, 31) * first)
    state = _rotated(state, 27) * first + fourth
    state = (state ^ state >> 33) * second
    state = (state ^ state >> 29) * third
    return state ^ state >> 32


def tasks_for(count: int, each: int) -> int:
    return -(-count // each)


def own_range(task: Task, count: Value, each: Value | int) -> tuple[Value, Value]:
    """The start and the end of a task's share, in a launch of `tasks_for(count, each)`."""
    return task.index * each, smaller((task.index + 1) * each, count)


def as_keys(ids: np.ndarray) -> np.ndarray:
    """Ids of four or eight bytes as a flat array of keys."""
    if ids.itemsize == 4:
        return ids.view(np.uint32).astype(np.int64, order="C").reshape(-1)
    return np.ascontiguousarray(ids).reshape(-1).view(np.int64)


def as_ids(keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return keys.astype(np.uint32).view(dtype) if dtype.itemsize == 4 else keys.view(dtype)


@Kernel
def _remainders(task: Task, result: Ints, keys: Ints, count: Int, seed: Int, size: Int) -> None:
    for i in loop(*own_range(task, count, _TASK_KEYS)):
        result[i] = xxh64(keys[i], seed) % size


def buckets_of(keys: np.ndarray, count: int, seed: int) -> np.ndarray:
    result = np.empty(len(keys), INT64)
    _remainders(tasks_for(len(keys), _TASK_KEYS), result, keys, len(keys), seed, count)
    return result


def owners_of(keys: np.ndarray, ranks: int) -> np.ndarray:
    """The rank that holds each key's row."""
    return buckets_of(keys, ranks, _SHARDING_SEED)


def _home(key: Value, size: Value, salt: Value) -> Value:
    mixed = (key ^ salt) * _PRIMES[0]
    return ((((mixed ^ mixed >> 32) * _PRIMES[1]) >> 32) * size) >> 32


def _entries(
    table: Pointer, size: Value, salt: Value, keys: Pointer, start: Value | int, stop: Value
) -> Iterator[tuple[Value, Pointer]]:
    """Loop over keys. Give each one's position, and its entry or else the empty one for it."""
    for i in loop(start, stop):
        table.prefetch(2 * _home(keys[smaller(i + _AHEAD, stop - 1)], size, salt))
        key = keys[i]
        at = Variable(_home(key, size, salt))
        with repeat() as probing:
            entry = table + 2 * at.value
            probing.stop_if((entry[1] == 0) | (entry[0] == key))
            at.value = where(at.value + 1 == size, 0, at.value + 1)
        yield i, table + 2 * at.value


@Kernel
def _find(
    task: Task, table: Ints, size: Int, salt: Int, keys: Ints, count: Int, numbers: Ints
) -> None:
    for i, entry in _entries(table, size, salt, keys, *own_range(task, count, _TASK_KEYS)):
        numbers[i] = entry[1] - 1


@Kernel
def _insert(
    task: Task, table: Ints, size: Int, salt: Int, keys: Ints, count: Int, numbers: Ints
) -> None:
    for i, entry in _entries(table, size, salt, keys, 0, count):
        entry[0], entry[1] = keys[i], numbers[i] + 1


class HashTable:
    """Keys and their numbers, in memory. `room` is how many it may hold."""

    BYTES_PER_KEY = 32

    def __init__(self, room: int) -> None:
        if room >= 2**31:
            raise MemoryError(f"a rank can hold under 2**31 rows in memory, but needs {room}")
        self.room, self._size = room, 2 * room + 1
        self._entries = np.zeros(2 * self._size, INT64)

    def clear(self) -> None:
        self._entries.fill(0)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's number, or -1."""
        numbers, tasks = np.empty(len(keys), INT64), tasks_for(len(keys), _TASK_KEYS)
        _find(tasks, self._entries, self._size, SALT, keys, len(keys), numbers)
        return numbers

    def insert(self, keys: np.ndarray, numbers: np.ndarray) -> None:
        _insert(1, self._entries, self._size, SALT, keys, len(keys), numbers)


@Kernel
def _number_keys(
    task: Task,
    table: Ints,
    size: Int,
    salt: Int,
    keys: Ints,
    tables: Ints,
    count: Int,
    period: Int,
    padding: Int,
    pads: Int,
    inverse: Ints,
    distinct: Ints,
    lowest: Ints,
    total: Ints,
) -> None:
    found, column = Variable(constant(0, I64)), Variable(constant(0, I64))
    for i, entry in _entries(table, size, salt, keys, 0, count):
        key, own = keys[i], tables[column.value]
        column.value = where(column.value + 1 == period, 0, column.value + 1)
        inverse[i] = constant(-1, I64)
        with when((key != padding) | (pads == 0)):
            with when(entry[1] == 0):
                distinct[found.value], lowest[found.value] = key, own
                found.value = found.value + 1
                entry[0], entry[1] = key, found.value
            number = inverse[i] = entry[1] - 1
            lowest[number] = smaller(lowest[number], own)
    total[0] = found.value


class Distinct(NamedTuple):
    keys: np.ndarray
    tables: np.ndarray
    """The lowest table under which each key came."""
    inverse: np.ndarray
    """Each given key's place in `keys`, or -1 for padding."""


def distinct(keys: np.ndarray, tables: np.ndarray, padding: int | None = None) -> Distinct:
    """The keys without repeats, in the order of their first uses. `tables` repeats as needed."""
    count, total = len(keys), np.zeros(1, INT64)
    table = allocator.empty((2 * count + 1, 2), INT64)
    table.fill(0)
    inverse, found, lowest = (allocator.empty((count,), INT64) for _ in range(3))
    _number_keys(
        1, table, len(table), SALT, keys, tables, count, len(tables), padding or 0,
        padding is not None, inverse, found, lowest, total,
    )  # fmt: skip
    return Distinct(found[: total[0]], lowest[: total[0]], inverse)
