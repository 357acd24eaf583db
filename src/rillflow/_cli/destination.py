"""The file that a run saves to. It never replaces what another run wrote."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from rillflow._cli.classifier import Checkpoint


def _numbered(path: Path) -> Iterator[Path]:
    return (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _claim(path: Path, held: contextlib.ExitStack) -> bool:
    """Lock a file name, unless another run holds it. A killed run's lock is released."""
    name = path.with_name(f".{path.name}.lock")
    try:
        held.enter_context(filelock.FileLock(name).acquire(timeout=0))
    except filelock.Timeout:
        return False
    except (OSError, NotImplementedError):  # Without locks, `save` still keeps others' files.
        pass

    @held.callback
    def remove() -> None:
        with contextlib.suppress(OSError):
            os.unlink(name)

    return True


def _free_name(path: Path, held: contextlib.ExitStack) -> Path:
    """A numbered name that no file and no run has. Its run may finish while it is claimed."""
    names = (name for name in _numbered(path) if not os.path.lexists(name))
    return next(name for name in names if _claim(name, held) and not os.path.lexists(name))


class Destination:
    """`wanted`, or a numbered name beside it if another run has that, until `held` closes."""

    def __init__(self, wanted: Path, resumed: Path | None, held: contextlib.ExitStack) -> None:
        if wanted.is_dir() or not wanted.parent.is_dir() or not os.access(wanted.parent, os.W_OK):
            raise OSError(f"the checkpoint {wanted} must be a file in a writable folder")
        self.path = wanted if _claim(wanted, held) else _free_name(wanted, held)
        self._own = _stamp(resumed) if resumed and resumed.exists() else None

    def save(self, checkpoint: Checkpoint) -> None:
        if self.path.is_file() and _stamp(self.path) != self._own:
            with contextlib.ExitStack() as held:
                aside = self.path.rename(_free_name(self.path, held))
            print(f"The earlier {self.path} is now {aside}.")
        checkpoint.save(self.path)
        self._own = _stamp(self.path)
