"""Reading one file of records, which is called a part. `docs/formats.md` gives the format."""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Iterator
from typing import IO

from rillflow._core.checks import describe
from rillflow.ofrecord._messages import Record, Values

LENGTH = struct.Struct("<q")
LONGEST = 2**31 - 1
"""Protobuf's limit for a message."""

_UNCHECKED = 2**20
"""A record up to this length is read without a look at its structure."""
_ENTRY_TAG = b"\n"
_OTHER_FILES = {
    b"version ": "a Git LFS pointer",
    b"<!doctyp": "a web page",
    b"<html": "a web page",
    b"\x1f\x8b\x08": "compressed with gzip",
}


def as_path(name: str, path: object) -> str:
    """Absolute, since files are opened later, when the working folder may be another."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a path, not {describe(path)}")
    return os.path.join(os.getcwd(), os.fsdecode(path))


def size_of(path: str) -> int:
    if not stat.S_ISREG((status := os.stat(path)).st_mode):
        raise RuntimeError(f"{path} must be an ordinary file")
    if not status.st_size:
        raise RuntimeError(f"{path} is truncated at byte 0: it has no records")
    return status.st_size


def _is_filled_by_entries(file: IO[bytes], length: int) -> bool:
    """Whether a record's entries end where its length says. It reads only their own lengths."""
    start = position = file.tell()
    while position < start + length:
        file.seek(position)
        head = file.read(6)
        last = next((i for i in range(1, len(head)) if head[i] < 0x80), 0)
        if head[:1] != _ENTRY_TAG or not last:
            return False
        position += 1 + last + sum((x & 0x7F) << 7 * i for i, x in enumerate(head[1 : last + 1]))
    file.seek(start)
    return position == start + length


def next_record(file: IO[bytes], size: int) -> Record:
    """The record at the position of a file of `size` bytes."""
    offset = file.tell()

    def fault(kind: str, reason: str) -> RuntimeError:
        return RuntimeError(f"{file.name} is {kind} at byte {offset}: {reason}")

    if len(head := file.read(LENGTH.size)) < LENGTH.size:
        raise fault("truncated", "it ends inside a record's length")
    (length,), left = LENGTH.unpack(head), size - offset - LENGTH.size
    if not 0 < length <= LONGEST:
        others = [kind for start, kind in _OTHER_FILES.items() if head.lower().startswith(start)]
        if others and not offset:
            raise fault("no OFRecord file", f"it is {others[0]}")
        raise fault("damaged", f"a record cannot have {length} bytes")
    if length > left:
        raise fault("truncated or damaged", f"a record has {length} bytes, but {left} are left")
    if length > _UNCHECKED and not _is_filled_by_entries(file, length):
        raise fault("damaged", f"the record's features do not add up to its {length} bytes")
    if len(data := file.read(length)) < length:
        raise fault("truncated", "it shrank while it was read")
    try:
        return Record(data, f"the record at byte {offset} of {file.name}")
    except ValueError as error:
        raise fault("damaged", str(error)) from None


def read(path: str | os.PathLike[str]) -> Iterator[dict[str, Values]]:
    """Each record of a part, as a dict. A feature is a flat NumPy array, or a list of bytes.

    A truncated or damaged part raises a `RuntimeError` with the file and the offset.
    """
    size = size_of(path := as_path("ofrecord.read: path", path))
    with open(path, "rb") as file:
        while file.tell() < size:
            record = next_record(file, size)
            yield {name: record.values(name) for name in record.names()}
