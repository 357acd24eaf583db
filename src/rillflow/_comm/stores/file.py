"""A store in a file: a header, and then every request that changed it, in order."""

from __future__ import annotations

import contextlib
import os
import stat
import weakref
from collections.abc import Iterator
from typing import BinaryIO

from rillflow import _system
from rillflow._comm.errors import DistStoreError
from rillflow._comm.stores.store import LENGTH, Store, apply, packed, unpacked
from rillflow._core.checks import as_int

_MAGIC, _NONCE_BYTES = b"rillflow store 1\n", 16
_READS = b"get", b"check", b"keys"
_OPENED, _CLOSED = b"\0opened", b"\0closed"


class _Log:
    """One process's copy of the table. The header's nonce tells it when the file is another."""

    def __init__(self, path: str) -> None:
        self._path, self._header, self._offset = path, b"", 0
        self._table: dict[bytes, bytes] = {}
        self._lock = _system.fork_safe_lock()

    def _open(self) -> BinaryIO:
        try:
            with contextlib.suppress(FileNotFoundError):
                if not stat.S_ISREG(os.stat(self._path).st_mode):
                    raise OSError("it is not an ordinary file")
            return open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
        except OSError as error:
            raise DistStoreError(f"FileStore: cannot open {self._path}: {error}") from None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        while True:
            with self._lock, self._open() as file:  # A forked copy would keep the file locked.
                descriptor = file.fileno()
                if _system.is_anothers(descriptor):  # Its owner could pass for a rank.
                    raise DistStoreError(f"FileStore: {self._path} belongs to another user")
                _system.lock_until_closed(descriptor)
                if os.fstat(descriptor).st_nlink:  # Or it was removed while we waited.
                    self._catch_up(file)
                    yield file
                    return

    def _catch_up(self, file: BinaryIO) -> None:
        if not (header := file.read(len(_MAGIC) + _NONCE_BYTES)):
            file.write(header := _MAGIC + os.urandom(_NONCE_BYTES))
        if not header.startswith(_MAGIC):
            raise DistStoreError(
                f"FileStore: {self._path} holds something else; name a new or an empty file"
            )
        if header != self._header:
            with contextlib.suppress(OSError):  # Some file systems have no permissions.
                os.fchmod(file.fileno(), 0o600)  # The program may have made the file itself.
            self._header, self._offset, self._table = header, len(header), {}
        file.seek(self._offset)
        for record in unpacked(file.read()):
            apply(self._table, unpacked(record))
            self._offset += LENGTH.size + len(record)

    def _apply(self, file: BinaryIO, *request: bytes) -> list[bytes]:
        answer = apply(self._table, request)
        if request[0] not in _READS and (answer or request[0] != b"pop"):
            header, self._header = self._header, b""  # If the write fails, all is read again.
            file.seek(self._offset)
            file.truncate()  # A writer that was killed may have left a part of a record.
            file.write(record := packed([packed(request)]))
            file.flush()
            self._header, self._offset = header, self._offset + len(record)
        return answer

    def request(self, *request: bytes) -> list[bytes]:
        with self._opened() as file:
            answer = self._apply(file, *request)
        return (
            [x for x in answer if x not in (_OPENED, _CLOSED)] if request == (b"keys",) else answer
        )

    def close(self, users: int, process: int) -> None:
        """The last of at least `users` removes the file."""
        if os.getpid() == process and os.path.exists(self._path):
            with contextlib.suppress(OSError, DistStoreError), self._opened() as file:
                closed = int(self._apply(file, b"add", _CLOSED, b"1")[0])
                if 0 < users <= closed >= int(self._table.get(_OPENED, b"0")):
                    os.unlink(self._path)


class FileStore(Store):
    """A store in a file that all its users can lock, and that only its owner can read.

    With a `world_size`, the file is removed once that many stores have opened and dropped it.
    """

    def __init__(self, file_name: str | os.PathLike[str], world_size: int = -1) -> None:
        self._path, users = os.fspath(file_name), as_int("world_size", world_size)
        self._log = _Log(os.path.abspath(self._path))
        self._log.request(b"add", _OPENED, b"1")
        self._close = weakref.finalize(self, self._log.close, users, os.getpid())

    @property
    def path(self) -> str:
        """The file's name."""
        return self._path

    def _request(self, *request: bytes) -> list[bytes]:
        return self._log.request(*request)
