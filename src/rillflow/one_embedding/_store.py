"""One rank's share of a table, as a map from keys to rows; and the snapshots of all shares."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from rillflow import _system
from rillflow._backends.cpu.registry import FLOAT32
from rillflow._comm.communicator import Communicator
from rillflow._transforms.deferral.queue import holding_signals
from rillflow.one_embedding import _rows
from rillflow.one_embedding._cache import LINE_OVERHEAD, Cache, Fill
from rillflow.one_embedding._disk import Disk
from rillflow.one_embedding._folder import Folder, Sizes
from rillflow.one_embedding._hashing import Distinct
from rillflow.one_embedding._snapshots import Label, check_alike, check_name, committed

T = TypeVar("T")


class Store:
    """With a `budget` of bytes, rows beyond it go to disk. `expected` is a hint of their count."""

    def __init__(
        self, path: Path, sizes: Sizes, fill: Fill, budget: int | None, expected: int = 0
    ) -> None:
        line = sizes.row + LINE_OVERHEAD
        if budget is not None and budget < 2 * line:
            raise ValueError(f"the cache must hold two rows of {line} bytes, but has {budget}")
        self.disk = Disk(Folder(path, sizes, writes=True))
        self.cache = Cache(self.disk, fill, budget and budget // line, expected)
        self._lock = _system.fork_safe_lock()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Other threads wait, and so do signal handlers, which might save half a change."""
        with holding_signals(), self._lock:
            self.disk.folder.check_open()
            yield

    def close(self) -> None:
        with self._lock:
            if self.disk.folder.close.alive:
                self.disk.folder.close()
                del self.cache, self.disk.index

    def read(self, wanted: Distinct, width: int) -> np.ndarray:
        """The first `width` values of a row for each entry of `wanted.inverse`."""
        with self.exclusive():
            cache, (keys, tables, inverse) = self.cache, wanted
            if len(parts := cache.parts(len(keys))) == 1:
                lines = np.append(cache.fetch(keys, tables, to_change=False), -1)
                return _rows.gather(cache.rows, lines[inverse], width)
            rows = np.empty((len(keys), width), FLOAT32)
            for part in parts:
                lines = cache.fetch(keys[part], tables[part], to_change=False)
                _rows.gather(cache.rows, lines, width, rows[part])
            return _rows.gather(rows, inverse, width)

    def change(
        self,
        keys: np.ndarray,
        tables: np.ndarray,
        operands: np.ndarray,
        update: Callable[[np.ndarray, np.ndarray, np.ndarray], None],
    ) -> None:
        """Call `update(matrix, lines, operands)` on the rows of distinct keys, part by part."""
        with self.exclusive():
            for part in self.cache.parts(len(keys)):
                lines = self.cache.fetch(keys[part], tables[part], to_change=True)
                update(self.cache.rows, lines, operands[part])


class Shares:
    """The stores that this process has of one table. All ranks of `group` make the same calls."""

    def __init__(self, open_stores: Callable[[], Sequence[Store]], group: Communicator) -> None:
        self._group = group
        self.stores: Sequence[Store] = ()
        try:
            group.fail_together("one_embedding", lambda: setattr(self, "stores", open_stores()))
            self._settle("one_embedding")
            self._on_each("one_embedding", lambda store: bool(store.disk.pinned()))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for store in self.stores:
            store.close()

    def _on_each(self, caller: str, action: Callable[[Store], T]) -> list[T]:
        """The results of all ranks' stores. An error in one is raised on every rank."""

        def run(store: Store) -> T:
            with store.exclusive():
                return action(store)

        own = self._group.fail_together(caller, lambda: list(map(run, self.stores)))
        return [x for some in self._group.all_gather_object(caller, own) for x in some]

    def _settle(self, caller: str) -> None:
        decided = committed(self._on_each(caller, lambda store: store.disk.snapshots.progress()))
        self._on_each(caller, lambda store: store.disk.snapshots.settle(decided))

    @contextlib.contextmanager
    def _at_snapshot(self, caller: str, name: str) -> Iterator[None]:
        """Nothing else happens to the stores in the block, and no save is left unfinished."""
        with contextlib.ExitStack() as stack:
            self._group.fail_together(caller, lambda: check_name(name))
            self._group.barrier(caller, f"of {name!r}")
            for store in self.stores:
                stack.enter_context(store.exclusive())
            self._settle(caller)
            yield

    def names(self) -> list[str]:
        """Those of the snapshots that every rank has."""
        self._settle("list_snapshots")
        first, *others = self._on_each("list_snapshots", lambda x: x.disk.snapshots.names())
        return [name for name in first if all(name in names for names in others)]

    def save(self, name: str) -> None:
        with self._at_snapshot("save_snapshot", name):
            label = Label(self._group.broadcast_object("save_snapshot", os.urandom(16).hex()), name)
            self._on_each("save_snapshot", lambda store: store.cache.flush())
            try:
                self._on_each("save_snapshot", lambda store: store.disk.propose(label))
            except Exception:
                for store in self.stores:
                    with contextlib.suppress(OSError):  # The next call tries again.
                        store.disk.snapshots.settle(None)
                raise
            self._on_each("save_snapshot", lambda store: store.disk.snapshots.settle(label))

    def load(self, name: str) -> None:
        """Replace the contents. After an error on any rank, no store has changed."""
        (store,), group = self.stores, self._group
        with self._at_snapshot("load_snapshot", name):
            snapshot = group.fail_together("load_snapshot", lambda: store.disk.snapshots.open(name))
            check_alike(name, group.all_gather_object("load_snapshot", snapshot.generation))
            contents = group.fail_together(
                "load_snapshot", lambda: store.disk.read(snapshot, group.position, len(group.ranks))
            )
            store.disk.take(contents)
            store.cache.clear()

    def delete(self, name: str) -> None:
        with self._at_snapshot("delete_snapshot", name):
            if not any(
                self._on_each("delete_snapshot", lambda x: name in x.disk.snapshots.names())
            ):
                self.stores[0].disk.snapshots.path_of(name)
            self._on_each("delete_snapshot", lambda store: store.disk.delete(name))
