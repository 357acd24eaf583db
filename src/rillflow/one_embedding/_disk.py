"""The rows of one rank that are on disk.

A slot that a snapshot lists is *pinned*, and is never written. A row in such a slot moves to a free
one when it changes, and any other row is overwritten where it is. So the files grow only with the
rows that the table and its snapshots hold.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rillflow.one_embedding._files import damaged
from rillflow.one_embedding._folder import Folder
from rillflow.one_embedding._hashing import owners_of
from rillflow.one_embedding._index import Index
from rillflow.one_embedding._slots import SlotSet, lowest_free
from rillflow.one_embedding._snapshots import Label, Snapshot, Snapshots


class Contents(NamedTuple):
    keys: Index
    live: SlotSet
    """The slots of the table's rows."""


def check_owner(snapshot: Snapshot, keys: np.ndarray, rank: int, ranks: int) -> None:
    if ranks > 1 and (owners_of(keys, ranks) != rank).any():
        raise RuntimeError(
            f"{snapshot.path} has keys that do not belong to rank {rank} of {ranks}: the folders"
            " are in another order or from another number of ranks, or they are damaged"
        )


class Disk:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.snapshots = folder, Snapshots(folder)
        self._pinned: SlotSet | None = None
        """None while snapshots change. It is then read again when it is needed."""
        self.take(Contents(Index(folder.path), SlotSet()))

    def take(self, contents: Contents) -> None:
        self.index, self._live = contents
        self._first_free = 0

    def pinned(self) -> SlotSet:
        if self._pinned is None:
            pinned, pending = SlotSet(), self.snapshots.progress().pending
            stored = [(name, None) for name in self.snapshots.names()]
            for name, label in [*stored, *([(pending.name, pending)] if pending else [])]:
                try:
                    for slots in self.snapshots.open(name, label).slots():
                        pinned.add(slots)
                except RuntimeError as error:
                    advice = f"restore that, or delete the snapshot {name!r} to use the others"
                    raise RuntimeError(f"{error}; {advice}") from None
            self._pinned, self._first_free = pinned, 0
        return self._pinned

    def write(self, keys: np.ndarray, rows: np.ndarray, old: np.ndarray) -> np.ndarray:
        """Store rows that had the `old` slots, or -1, and give their slots now.

        The index is left to the caller. After an error, every row still has its old slot.
        """
        pinned = self.pinned()
        moves = (old < 0) | pinned.has(np.maximum(old, 0))
        slots = old.copy()
        slots[moves] = new = lowest_free((self._live, pinned), self._first_free, int(moves.sum()))
        self.folder.write_keys(new, keys[moves])
        self.folder.write_rows(slots, rows)
        self._live.add(new)
        self._live.remove(old[moves & (old >= 0)])
        self._first_free = int(new.max(initial=self._first_free))
        return slots

    def propose(self, label: Label) -> None:
        """Write a pending snapshot of the rows that are on disk."""
        pinned, replaces = self.pinned(), label.name in self.snapshots.names()
        self.folder.sync()
        self._pinned = None
        self.snapshots.propose(label, self._live.pieces())
        if not replaces:
            pinned.update(self._live)
            self._pinned = pinned

    def delete(self, name: str) -> None:
        self._pinned = None
        self.snapshots.delete(name)

    def read(self, snapshot: Snapshot, rank: int, ranks: int) -> Contents:
        """Check a snapshot and index its keys. Its rows stay where they are."""
        live, count = SlotSet(), 0
        for slots in snapshot.slots():  # First, so that a false length allocates nothing.
            if live.has(slots).any() or not np.diff(slots).all():
                raise damaged(snapshot.path, "lists a slot twice")
            live.add(slots)
            count += len(slots)
        index = Index(self.folder.path, count)
        for slots in live.pieces():
            check_owner(snapshot, keys := self.folder.read_keys(slots), rank, ranks)
            index.put(keys, slots)
        if len(index) != count:
            raise damaged(snapshot.path, "lists a key twice")
        self.pinned().update(live)  # It may have been copied in since the folder was opened.
        return Contents(index, live)
