"""Drafts, the temporary files that `save` writes first, and the removal of abandoned ones.

A draft's writer holds a lock on it, which the system lifts however the process ends. Some network
file systems keep locks for each host apart, so a draft's name also tells its host.
"""

import contextlib
import os
import platform
import re
import time
import zlib
from collections.abc import Iterator
from typing import IO

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

_NAME = re.compile(r"\.[0-9a-f]{16}(-[0-9a-f]{8})?\.partial")
_STALE_SECONDS = 24 * 3600
"""Where no lock can tell, a draft that was not written to for so long has no writer."""
_ENTRIES_PER_SAVE = 100
"""A large folder is searched so seldom that a save reads this many of its names on average."""

_saves_until_sweep: dict[str, int] = {}
_open_drafts: dict[str, os.stat_result] = {}


def _ending() -> str:
    return f"-{zlib.crc32(os.fsencode(platform.node())):08x}.partial"


def _lock(descriptor: int) -> bool:
    """Lock a file. False if the system has no locks; `BlockingIOError` if it is locked already."""
    if fcntl is None:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _remove_if_abandoned(path: str) -> None:
    with contextlib.suppress(OSError):
        with open(path, "r+b", buffering=0) as file:
            if _lock(file.fileno()) and path.endswith(_ending()):
                os.unlink(path)  # Under the lock, so a writer that was about to take it notices.
                return
        if time.time() - os.path.getmtime(path) > _STALE_SECONDS:
            os.unlink(path)


def _sweep(folder: str) -> None:
    if not (wait := _saves_until_sweep.pop(folder, 0)):
        with contextlib.suppress(OSError):
            names = os.listdir(folder)
            wait = 1 + len(names) // _ENTRIES_PER_SAVE
            for name in filter(_NAME.fullmatch, names):
                _remove_if_abandoned(os.path.join(folder, name))
    if wait > 1:
        _saves_until_sweep[folder] = wait - 1


@contextlib.contextmanager
def draft_in(folder: str, private: bool) -> Iterator[IO[bytes]]:
    """A new file, which is removed after the block unless it was renamed."""
    _sweep(folder)
    owner = os.getpid()

    def create(path: str, flags: int) -> int:
        return os.open(path, flags, 0o600 if private else 0o666)

    while True:  # Another save's sweep may take a draft for abandoned before it is locked.
        path = os.path.join(folder, f".{os.urandom(8).hex()}{_ending()}")
        try:
            with open(path, "x+b", opener=create) as file:
                try:
                    _lock(file.fileno())
                except BlockingIOError:
                    continue
                if os.path.exists(path):
                    _open_drafts[path] = os.fstat(file.fileno())
                    yield file
                    return
        finally:
            _open_drafts.pop(path, None)
            if os.getpid() == owner:  # A forked child leaves its parent's draft alone.
                with contextlib.suppress(OSError):
                    os.unlink(path)


def is_draft(path: object) -> bool:
    return isinstance(path, str) and bool(_NAME.fullmatch(os.path.basename(path)))


def is_open(status: os.stat_result) -> bool:
    """Whether a file is one of this process's drafts, which stay open a moment once renamed."""
    return any(os.path.samestat(status, draft) for draft in list(_open_drafts.values()))


def rename(draft: IO[bytes], path: str) -> None:
    if fcntl is None:  # Such a system cannot rename an open file.
        draft.close()
    os.replace(draft.name, path)


def lock_for_overwrite(file: IO[bytes]) -> None:
    """Lock a file against other processes that overwrite it, until it is closed. This may wait."""
    if fcntl is not None:
        with contextlib.suppress(OSError):  # The lock is on a byte that no other program wants.
            fcntl.lockf(file, fcntl.LOCK_EX, 1, 2**62)
