"""One rank's folder of keys and rows, in OneFlow's format. See `docs/formats.md`."""

from __future__ import annotations

import gc
import itertools
import os
import re
import struct
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rillflow import _lazy
from rillflow.one_embedding._files import (
    damaged,
    read_records,
    sync_folder,
    write_records,
    write_synced,
)
from rillflow.one_embedding._hashing import as_ids, as_keys

CHUNK_BYTES = 4 * 2**30
_BLOCKS_PER_CHUNK = "NUM_LOGICAL_BLOCKS_PER_CHUNK"
_MEANINGS = {
    "KEY_SIZE": "keys of {} bytes",
    "VALUE_SIZE": "rows of {} bytes",
    "PHYSICAL_BLOCK_SIZE": "blocks of {} bytes",
}


class Sizes(NamedTuple):
    """In bytes, and in the order of `_MEANINGS`."""

    key: int
    row: int
    physical_block: int


def _set_lock(file: int, is_held: bool) -> None:
    """The lock belongs to the open file, so it keeps out a second writer in this process too.

    On Linux it is of the kind that also conflicts with OneFlow's.
    """
    fcntl = _lazy.module("fcntl")
    if hasattr(fcntl, "F_OFD_SETLK") and sys.platform == "linux":
        whole_file = struct.pack("hhqqq", fcntl.F_WRLCK if is_held else fcntl.F_UNLCK, 0, 0, 0, 0)
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, whole_file)
    else:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if is_held else fcntl.LOCK_UN)


def _try_lock(file: int) -> bool:
    try:
        _set_lock(file, True)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _unlock_and_close(files: dict[Path, int], lock: Path, process: int) -> None:
    if lock in files and os.getpid() == process:  # A forked child may still have the file open.
        _set_lock(files[lock], False)
    while files:
        os.close(files.popitem()[1])


class Folder:
    """Keys and rows by their slots. With `writes`, it is made if need be, and locked."""

    def __init__(self, path: Path, sizes: Sizes, *, writes: bool) -> None:
        if not hasattr(os, "preadv"):
            raise NotImplementedError("stored tables need a POSIX system, such as Linux or macOS")
        self.path, self.sizes, self._writes = path.absolute(), sizes, writes
        self._key_type = np.dtype(f"<u{sizes.key}")
        self._block = -(-sizes.row // sizes.physical_block) * sizes.physical_block
        self._rows_per_block = self._block // sizes.row
        self._files: dict[Path, int] = {}
        self._unsynced: set[int] = set()
        self._process = os.getpid()
        lock = self.path / "LOCK"
        self.close = weakref.finalize(self, _unlock_and_close, self._files, lock, self._process)
        self.close.atexit = False  # A program may save a snapshot as it exits.
        try:
            if writes:
                self._lock(lock)
                self._create()
            self._check_sizes()
        except BaseException:
            self.close()
            raise

    def _lock(self, lock: Path) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        file = self._files[lock] = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        if not _try_lock(file):
            gc.collect()  # The holder may be a table that is no longer in use.
            if not _try_lock(file):
                raise RuntimeError(
                    f"{self.path} already has a writer; close() that one, or choose another folder"
                )

    def _create(self) -> None:
        """The folder `values` comes last, so without it there is nothing to lose."""
        if (self.path / "values").exists() or (self.path / "snapshots").exists():
            return
        numbers = (*self.sizes, max(1, CHUNK_BYTES // self._block))
        for name, number in zip((*_MEANINGS, _BLOCKS_PER_CHUNK), numbers, strict=True):
            (self.path / name).unlink(missing_ok=True)
            write_synced(self.path / name, f"{number}\n")
        for name in ("keys", "values"):
            (self.path / name).mkdir(exist_ok=True)
            sync_folder(self.path)
        sync_folder(self.path.parent)

    def _number_in(self, name: str) -> int:
        if not (path := self.path / name).is_file():
            raise damaged(path, "is missing")
        with open(path, "rb") as file:
            text = file.read(64)
        if not re.fullmatch(rb"\s*[1-9][0-9]{0,11}\s*", text):
            raise damaged(path, f"must hold a positive number, but has {text!r}")
        return int(text)

    def _check_sizes(self) -> None:
        if not self.path.is_dir():
            raise FileNotFoundError(f"there is no stored table at {self.path}")
        for (name, meaning), size in zip(_MEANINGS.items(), self.sizes, strict=True):
            if (stored := self._number_in(name)) != size:
                raise ValueError(
                    f"the table in {self.path} has {meaning.format(stored)}, but this one has"
                    f" {meaning.format(size)}"
                )
        self.slots_per_chunk = self._number_in(_BLOCKS_PER_CHUNK) * self._rows_per_block

    def check_open(self) -> None:
        if not self.close.alive:
            raise RuntimeError(f"the table in {self.path} is closed")
        if self._writes and os.getpid() != self._process:
            raise RuntimeError(f"only the process that opened the table in {self.path} may use it")

    def _file(self, kind: str, chunk: int, creates: bool = False) -> tuple[int, Path]:
        path = self.path / f"{kind}s" / f"{kind}-{chunk:012}"
        if path not in self._files:
            if not creates and not path.is_file():
                raise damaged(path, "is missing")
            flags = os.O_RDWR | os.O_CREAT if self._writes else os.O_RDONLY
            self._files[path] = os.open(path, flags, 0o666)
        return self._files[path], path

    def _by_chunk(self, slots: np.ndarray) -> Iterator[tuple[int, slice, np.ndarray]]:
        """Each run of slots in one chunk: the chunk, the run, and the slots' numbers in there."""
        chunks = slots // self.slots_per_chunk
        bounds = [*np.flatnonzero(np.diff(chunks, prepend=-1)).tolist(), len(slots)]
        for start, stop in itertools.pairwise(bounds):
            yield int(chunks[start]), slice(start, stop), slots[start:stop] % self.slots_per_chunk

    def _offsets(self, kind: str, places: np.ndarray) -> np.ndarray:
        if kind == "key":
            return places * self.sizes.key
        blocks, rows = np.divmod(places, self._rows_per_block)
        return blocks * self._block + rows * self.sizes.row

    def _lengths(self, last: int) -> dict[str, int]:
        """How long a chunk's files must be for one of its slots. They hold whole blocks."""
        blocks = last // self._rows_per_block + 1
        return {
            "key": blocks * self._rows_per_block * self.sizes.key,
            "value": blocks * self._block,
        }

    def check_holds(self, slot: int) -> None:
        chunk, place = divmod(slot, self.slots_per_chunk)
        for kind, length in self._lengths(place).items():
            file, path = self._file(kind, chunk)
            if (found := os.fstat(file).st_size) < length:
                raise damaged(path, f"has {found} bytes, but a snapshot needs {length}")

    def _read(self, kind: str, slots: np.ndarray, records: np.ndarray) -> np.ndarray:
        for chunk, run, places in self._by_chunk(slots):
            read_records(*self._file(kind, chunk), records[run], self._offsets(kind, places))
        return records

    def read_keys(self, slots: np.ndarray) -> np.ndarray:
        """Like all that follow, this is quickest if the slots are sorted."""
        return as_keys(self._read("key", slots, np.empty(len(slots), self._key_type)))

    def read_rows(self, slots: np.ndarray) -> np.ndarray:
        return self._read("value", slots, np.empty((len(slots), self.sizes.row // 4), np.float32))

    def _write(self, kind: str, slots: np.ndarray, records: np.ndarray) -> None:
        for chunk, run, places in self._by_chunk(slots):
            file, path = self._file(kind, chunk, creates=True)
            self._unsynced.add(file)
            try:
                if os.fstat(file).st_size < (length := self._lengths(int(places.max()))[kind]):
                    os.ftruncate(file, length)
                write_records(file, records[run], self._offsets(kind, places))
            except OSError as error:
                error.filename = str(path)
                raise

    def write_keys(self, slots: np.ndarray, keys: np.ndarray) -> None:
        self._write("key", slots, as_ids(keys, self._key_type))

    def write_rows(self, slots: np.ndarray, rows: np.ndarray) -> None:
        self._write("value", slots, rows)

    def sync(self) -> None:
        for file in self._unsynced:
            os.fsync(file)
        for name in ("keys", "values") if self._unsynced else ():
            sync_folder(self.path / name)
        self._unsynced.clear()
