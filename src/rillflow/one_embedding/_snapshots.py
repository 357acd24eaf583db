"""A folder's snapshots, each a list of slots, and how all ranks replace one in a single step.

Each rank writes the new one as `draft`, and renames that to `pending`. It counts from the moment
that every rank has done so, which its random *generation* shows. Then each moves it into
`snapshots`. After a kill, the next writer finishes those moves or drops what is pending.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rillflow._core.checks import describe
from rillflow.one_embedding._files import damaged, sync_folder, write_synced
from rillflow.one_embedding._folder import Folder

SLOTS_AT_ONCE = 65536
_LONGEST_LIST = 2**20
_RECORD = re.compile(r"([0-9a-f]{32})\r?\n(.*?)\r?\n([0-9]{1,19})\s*")


def _is_name(name: str) -> bool:
    return name not in (".", "..") and bool(re.fullmatch(r"[^/\\\x00-\x1f\ud800-\udfff]+", name))


def check_name(name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a snapshot's name must be a string, not {describe(name)}")
    if not _is_name(name) or len(name.encode()) > 255:
        raise ValueError(f"a snapshot's name must be a plain file name, got {name[:300]!r}")


class Label(NamedTuple):
    generation: str
    name: str


def _record_of(snapshot: Path) -> tuple[Label | None, int | None]:
    """A snapshot's label and its count of rows, from a file that OneFlow's snapshots lack."""
    if not (path := snapshot / "GENERATION").is_file():
        return None, None
    with open(path, "rb") as file:
        found = _RECORD.fullmatch(os.fsdecode(file.read(512)))
    if not found or not _is_name(found[2]):
        raise damaged(path, "must hold a generation, a snapshot's name and a count of rows")
    return Label(found[1], found[2]), int(found[3])


def _label_of(snapshot: Path) -> Label | None:
    return _record_of(snapshot)[0]


class Snapshot:
    """One stored snapshot of a rank. A writer that replaces it does not go unnoticed."""

    def __init__(self, folder: Folder, path: Path) -> None:
        self._folder, self.path = folder, path
        self._directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._directory)
        self._list = self._open("LIST")
        weakref.finalize(self, self._list.close)
        label, saved = _record_of(path)
        self.generation = label.generation if label else None
        lines = self._list.read(_LONGEST_LIST).split()
        for line in lines:
            if not re.fullmatch(rb"index-[0-9]{12}", line):
                raise damaged(path / "LIST", f"must name index files, but has {line[:40]!r}")
        if len(set(lines)) < len(lines):
            raise damaged(path / "LIST", "names a file twice")
        self._counts = {name: self._count(name) for name in map(bytes.decode, lines)}
        if saved not in (None, count := sum(self._counts.values())):
            raise damaged(path, f"has {count} rows, but was saved with {saved}")

    def _open(self, name: str) -> Any:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_NONBLOCK, dir_fd=self._directory)

        try:
            return open(name, "rb", opener=opener)
        except (FileNotFoundError, IsADirectoryError):
            if name != "LIST":
                self.check_unchanged()
            raise damaged(self.path / name, "is missing") from None

    def _count(self, name: str) -> int:
        with self._open(name) as file:
            if (size := os.fstat(file.fileno()).st_size) % 8 or not size:
                raise damaged(self.path / name, f"must hold numbers of 8 bytes, but has {size}")
        return size // 8

    def check_unchanged(self) -> None:
        """A snapshot's slots are reused only once it is deleted, so ask this after reading them."""
        if not os.fstat(self._list.fileno()).st_nlink:
            raise RuntimeError(f"the snapshot {self.path} was replaced while it was being read")

    def slots(self) -> Iterator[np.ndarray]:
        """Sorted pieces of its slots, all of which the folder's files hold."""
        per_chunk = self._folder.slots_per_chunk
        for name in self._counts:
            first = int(name.removeprefix("index-")) * per_chunk
            with self._open(name) as file:
                while len(piece := file.read(8 * SLOTS_AT_ONCE)):
                    slots = np.sort(np.frombuffer(piece, "<i8"))
                    for slot in (int(slots[0]), int(slots[-1])):
                        if not first <= slot < first + per_chunk:
                            raise damaged(self.path / name, f"has slot {slot} of another chunk")
                    self._folder.check_holds(int(slots[-1]))
                    yield slots


class Progress(NamedTuple):
    """What a rank knows about an unfinished replacement."""

    pending: Label | None
    generations: list[str]
    """Those that the rank has, whether pending or not."""


def committed(ranks: Sequence[Progress]) -> Label | None:
    """The pending snapshot, if every rank has written it."""
    for label in (rank.pending for rank in ranks if rank.pending):
        if all(label.generation in rank.generations for rank in ranks):
            return label
    return None


def check_alike(name: str, generations: Iterable[str | None]) -> None:
    if len(set(generations)) > 1:
        raise RuntimeError(f"the ranks' snapshots named {name!r} come from different saves")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class Snapshots:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._home, self._draft, self._pending, self._trash = (
            folder.path / name for name in ("snapshots", "draft", "pending", "trash")
        )
        if self._home.is_symlink():
            raise damaged(self._home, "must be a folder, but is a link")

    def names(self) -> list[str]:
        entries = self._home.iterdir() if self._home.is_dir() else ()
        return sorted(entry.name for entry in entries if entry.is_dir())

    def progress(self) -> Progress:
        labels = [pending := _label_of(self._pending)]
        for name in self.names():
            with contextlib.suppress(RuntimeError):  # Its damage does not concern the others.
                labels.append(_label_of(self._home / name))
        return Progress(pending, [label.generation for label in labels if label])

    def path_of(self, name: str) -> Path:
        if not (path := self._home / name).is_dir():
            known = self.names()
            listed = ", ".join(map(repr, known[-5:])) + " and others" * (len(known) > 5)
            raise FileNotFoundError(
                f"{self._folder.path} has no snapshot named {name!r}; it has {listed or 'none'}"
            )
        return path

    def open(self, name: str, unfinished: Label | None = None) -> Snapshot:
        """`unfinished` is a committed snapshot that may still be pending."""
        if unfinished and unfinished.name == name and _label_of(self._pending) == unfinished:
            return Snapshot(self._folder, self._pending)
        return Snapshot(self._folder, self.path_of(name))

    def propose(self, label: Label, pieces: Iterable[np.ndarray]) -> None:
        """Write a pending snapshot, from sorted pieces of slots whose rows are synced."""
        self._draft.mkdir()
        names, count = dict[str, None](), 0
        for slots in pieces:
            count += len(slots)
            for chunk in np.unique(chunks := slots // self._folder.slots_per_chunk).tolist():
                names[name := f"index-{chunk:012}"] = None
                with open(self._draft / name, "ab") as file:
                    file.write(slots[chunks == chunk].astype("<u8").tobytes())
        for name in names:
            with open(self._draft / name, "ab") as file:
                os.fsync(file.fileno())
        write_synced(self._draft / "LIST", "".join(f"{name}\n" for name in names))
        write_synced(self._draft / "GENERATION", f"{label.generation}\n{label.name}\n{count}\n")
        sync_folder(self._draft)
        self._home.mkdir(exist_ok=True)
        os.rename(self._draft, self._pending)
        sync_folder(self._folder.path)

    def settle(self, decided: Label | None) -> None:
        """Move what is pending into its place if it is `decided`, and drop all that is left."""
        if decided and _label_of(self._pending) == decided:
            self.delete(decided.name)
            os.rename(self._pending, self._home / decided.name)
            sync_folder(self._home)
        self._discard(self._pending)
        _remove(self._draft)

    def delete(self, name: str) -> None:
        self._discard(self._home / name)

    def _discard(self, path: Path) -> None:
        """It leaves its place in one step, so that no half of it is ever taken for a snapshot."""
        _remove(self._trash)
        with contextlib.suppress(FileNotFoundError):
            os.rename(path, self._trash)
            sync_folder(path.parent)
            _remove(self._trash)
