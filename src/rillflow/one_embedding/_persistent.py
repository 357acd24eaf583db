"""Reading and writing all ranks' stored rows in one process, as NumPy arrays."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from rillflow._comm import world
from rillflow._comm.communicator import LocalCommunicator
from rillflow._core.checks import describe
from rillflow._core.dtype import DType
from rillflow.one_embedding._cache import LINE_OVERHEAD
from rillflow.one_embedding._folder import Folder, Sizes
from rillflow.one_embedding._hashing import as_ids, as_keys, owners_of
from rillflow.one_embedding._options import Paths, checked_path, checked_sizes
from rillflow.one_embedding._snapshots import Snapshots, check_alike, check_name, committed
from rillflow.one_embedding._store import Shares, Store

_WRITER_BYTES = 64 * 2**20


def _folders(paths: Any) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(listed, list | tuple) or not listed:
        raise TypeError(f"paths must list each rank's folder, got {describe(paths)}")
    return [Path(checked_path("paths", path)) for path in listed]


class PersistentTableReader:
    """Iterates once over a snapshot, as pairs of keys and rows."""

    def __init__(self, paths: list[Path], name: str, sizes: Sizes, key_type: DType) -> None:
        check_name(name)
        self._folders = [Folder(path, sizes, writes=False) for path in paths]
        shares = list(map(Snapshots, self._folders))
        unfinished = committed([share.progress() for share in shares])
        self._snapshots = [share.open(name, unfinished) for share in shares]
        check_alike(name, (snapshot.generation for snapshot in self._snapshots))
        self._batches = self._read(key_type._numpy)

    def _read(self, key_type: np.dtype) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for folder, snapshot in zip(self._folders, self._snapshots, strict=True):
            for slots in snapshot.slots():
                keys, rows = folder.read_keys(slots), folder.read_rows(slots)
                snapshot.check_unchanged()
                yield as_ids(keys, key_type), rows

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[np.ndarray, np.ndarray]:
        self._folders[0].check_open()
        return next(self._batches)

    def close(self) -> None:
        """Close its files."""
        self._batches, self._snapshots = iter(()), []
        for folder in self._folders:
            folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _assign(matrix: np.ndarray, lines: np.ndarray, rows: np.ndarray) -> None:
    matrix[lines] = rows


class PersistentTableWriter:
    """Collects rows, which become a snapshot when it is closed."""

    def __init__(self, paths: list[Path], name: str, sizes: Sizes, key_type: DType) -> None:
        check_name(name)
        self._name, self._key_type, self._width = name, key_type._numpy, sizes.row // 4
        budget = max(_WRITER_BYTES // len(paths), 2 * (sizes.row + LINE_OVERHEAD))
        self._shares = Shares(
            lambda: [Store(path, sizes, lambda *new_rows: None, budget) for path in paths],
            LocalCommunicator((world.rank(),)),
        )
        self._is_open = True

    def write(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Add one row of float32 for each key. Of a key's several rows, the last counts."""
        keys, values, stores = np.asarray(keys), np.asarray(values), self._shares.stores
        if keys.dtype != self._key_type or values.dtype != np.float32:
            raise TypeError(
                f"write: keys must be {self._key_type} and values float32, got {keys.dtype} and"
                f" {values.dtype}"
            )
        if keys.ndim != 1 or values.shape != (len(keys), self._width):
            raise ValueError(
                f"write: keys and values must have shapes (n,) and (n, {self._width}), got"
                f" {keys.shape} and {values.shape}"
            )
        found, from_end = np.unique(as_keys(keys)[::-1], return_index=True)
        owners = owners_of(found, len(stores))
        for rank, store in enumerate(stores):
            own, rows = found[owners == rank], values[::-1][from_end[owners == rank]]
            store.change(own, np.zeros_like(own), rows, _assign)

    def close(self) -> None:
        """Save the snapshot, and unlock the folders. After an error it may be called again."""
        if self._is_open:
            self._shares.save(self._name)
            self._unlock()

    def _unlock(self) -> None:
        self._is_open = False
        self._shares.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        try:
            if kind is None:
                self.close()
        finally:
            self._unlock()


def make_persistent_table_reader(
    paths: Paths,
    snapshot_name: str,
    key_type: DType,
    value_type: DType,
    storage_dim: int,
    physical_block_size: int = 4096,
) -> PersistentTableReader:
    """Iterate over a snapshot in some ranks' folders, as arrays of at most 65,536 keys and rows.

    It takes no lock, so training may go on. It raises if the snapshot is replaced meanwhile.
    """
    sizes = checked_sizes(key_type, value_type, storage_dim, physical_block_size)
    return PersistentTableReader(_folders(paths), snapshot_name, sizes, key_type)


def make_persistent_table_writer(
    paths: Paths,
    snapshot_name: str,
    key_type: DType,
    value_type: DType,
    storage_dim: int,
    physical_block_size: int = 4096,
) -> PersistentTableWriter:
    """Make a snapshot from arrays, for as many ranks as there are folders in `paths`.

    Call `write(keys, values)` in a `with` block. If the block raises, no snapshot is saved.
    """
    sizes = checked_sizes(key_type, value_type, storage_dim, physical_block_size)
    return PersistentTableWriter(_folders(paths), snapshot_name, sizes, key_type)
