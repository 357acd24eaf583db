"""Reading and writing many scattered records of a file, with no Python between them."""

from __future__ import annotations

import errno
import functools
import os
from pathlib import Path

import numpy as np

from rillflow._backends.cpu.runtime.kernel import Bools, Int, Ints, Kernel, Task
from rillflow._codegen.language import I32, I64, call, loop
from rillflow.one_embedding._hashing import own_range, tasks_for

_TASK_READS = 256


def damaged(path: Path, fault: str) -> RuntimeError:
    return RuntimeError(f"the stored table is damaged: {path} {fault}")


@functools.cache
def _kernel(function: str) -> Kernel:
    def body(task: Task, file: Int, memory: Bools, runs: Ints, count: Int, each: Int) -> None:
        for i in loop(*own_range(task, count, each)):
            run = runs + 4 * i
            run[3] = call(I64, function, file.to(I32), memory + run[0], run[1], run[2])

    return Kernel(body)


def _transfer(file: int, records: np.ndarray, offsets: np.ndarray, writes: bool) -> bool:
    """Move each record to or from its offset; neighbours go together. False if the file ends."""
    assert records.flags.c_contiguous and len(records) == len(offsets)
    if not len(offsets):
        return True
    memory, size = records.reshape(-1).view(np.uint8), records.nbytes // len(records)
    firsts = np.flatnonzero(np.diff(offsets, prepend=offsets[0]) != size)
    runs = np.empty((len(firsts), 4), np.int64)  # Start, length, offset, and the bytes moved.
    runs[:, 0], runs[:, 2] = firsts * size, offsets[firsts]
    runs[:, 1] = np.diff(firsts, append=len(offsets)) * size
    each = len(runs) if writes else _TASK_READS  # Writers of one file would wait for each other.
    kernel = _kernel("pwrite" if writes else "pread")
    kernel(tasks_for(len(runs), each), file, memory, runs, len(runs), each)
    # Python finishes what the kernel could not, and so raises the system's own errors.
    for start, length, offset, _ in runs[runs[:, 3] != runs[:, 1]].tolist():
        rest = memory[start : start + length].data
        while len(rest):
            moved = os.pwrite(file, rest, offset) if writes else os.preadv(file, [rest], offset)
            if not moved:
                return False
            rest, offset = rest[moved:], offset + moved
    return True


def read_records(file: int, path: Path, records: np.ndarray, offsets: np.ndarray) -> None:
    if not _transfer(file, records, offsets, writes=False):
        raise damaged(path, f"is cut short, at {os.fstat(file).st_size} bytes")


def write_records(file: int, records: np.ndarray, offsets: np.ndarray) -> None:
    if not _transfer(file, records, offsets, writes=True):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def write_synced(path: Path, text: str) -> None:
    with open(path, "wb") as file:
        file.write(os.fsencode(text))
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make a folder's new names survive a power cut, on the file systems that can."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
