"""Writing a part. The format has no end mark, so only a whole part may have a part's name."""

from __future__ import annotations

import os
import warnings
from collections.abc import Generator, Mapping
from types import TracebackType
from typing import Any, Self

from rillflow import _system
from rillflow._core.dispatch.errors import reporting
from rillflow.ofrecord._messages import message_type, serialized
from rillflow.ofrecord._parts import LENGTH, LONGEST, as_path
from rillflow.serialization._atomic import renaming


def _draft(path: str) -> Generator[None, bytes | None, None]:
    """Writes what it is sent, and renames the file at None. Any other end removes the file."""
    with renaming(path) as file:
        while (data := (yield)) is not None:
            file.write(data)
            file.flush()  # A forked child would write the buffer's contents again.


class Writer:
    """Writes one part of an OFRecord dataset. The file appears, whole, when the writer is closed.

    An exception in the `with` block, a full disk or a kill leaves `path` as it was.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with flow.ofrecord.Writer(f"{folder}/part-0") as writer:
    ...         writer.write({"label": 3, "name": "cat"})
    ...     list(flow.ofrecord.read(f"{folder}/part-0"))
    [{'label': array([3]), 'name': [b'cat']}]
    """

    _is_open = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        message_type()
        self._path, self._owner = as_path("ofrecord.Writer: path", path), os.getpid()
        self._lock, self._draft = _system.fork_safe_lock(), _draft(self._path)
        next(self._draft)
        self._is_open, self._is_whole, self._is_empty = True, False, True

    def _send(self, data: bytes | None) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError(f"{self._path} is written by the process that made its writer")
        if not self._is_open:
            raise ValueError(f"{self._path} {'is closed' if self._is_whole else 'has failed'}")
        self._is_open = False  # It stays so if the write fails or is interrupted.
        try:
            self._draft.send(data)
        except StopIteration:
            self._is_whole = True
        else:
            self._is_open, self._is_empty = True, False

    @reporting(name="ofrecord.Writer")
    def write(self, features: Mapping[str, Any]) -> None:
        """Add a record. A feature is bytes, text, a number, a list of those, an array or a tensor.

        Shapes are not stored. Python's numbers are stored as int64 and double, and other dtypes
        as the narrowest of int32, int64, float and double that holds them.
        """
        if len(data := serialized(features)) > LONGEST:
            raise ValueError(f"a record must be smaller than 2 GiB, got {len(data)} bytes")
        with self._lock:
            self._send(LENGTH.pack(len(data)) + data)

    @reporting(name="ofrecord.Writer")
    def close(self) -> None:
        """Put the part on disk, under its name. It must have a record."""
        with self._lock:
            if self._is_open and self._is_empty:
                self._discard()
                raise ValueError(f"a part must have a record, so {self._path} was not written")
            if not self._is_whole:
                self._send(None)

    def _discard(self) -> None:
        with self._lock:
            self._is_open = False
            self._draft.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._discard()

    def __del__(self) -> None:
        if self._is_open and os.getpid() == self._owner:
            message = f"ofrecord.Writer: {self._path} was not written, for want of close()"
            warnings.warn(message, stacklevel=2)
