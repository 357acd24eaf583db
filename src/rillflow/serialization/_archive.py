"""The zip format: a pickle, and an entry for each storage.

`zipfile` keeps the directory. The entries' data bypass it, since it would copy each piece
and use a slow checksum.
"""

from __future__ import annotations

import io
import struct
import sys
from collections.abc import Iterable, Mapping
from typing import IO, TYPE_CHECKING, cast

import numpy as np

from rillflow import _lazy
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.dtype import uint8
from rillflow._core.spec import make_spec
from rillflow.serialization._checksum import Checksum
from rillflow.serialization._format import Damaged, Unreadable
from rillflow.serialization._input import Input, in_order, read_array
from rillflow.serialization._records import Record

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

_VERSION, _NEWEST_READABLE_VERSION = 3, 10
_FOLDER = "archive"
_ALIGNMENT = 64

_SIGNATURE = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # Ends with the lengths of the name and the extra fields.
_FIELD_HEADER = struct.Struct("<2sH")
_ZIP64_FIELD_SIZE, _PADDING_FIELD = 20, b"FB"
_HAS_DESCRIPTOR, _DESCRIPTOR_SIGNATURE = 0x08, b"PK\x07\x08"  # The checksum follows the data.
_STORED, _DEFLATED = 0, 8
_MOST_EXPANSION = {_STORED: 1, _DEFLATED: 1032}


PROGRAM = "program.json"
"""The entry that marks a saved program."""
_PYTORCHS_PROGRAMS = {
    "constants.pkl": "a TorchScript program",
    "archive_format": "a .pt2 archive of torch.export",
    "serialized_exported_program.json": "a .pt2 archive of torch.export",
}
_ADVICE = (
    "Trace or export the model again under rillflow. For its weights, load it in PyTorch and save"
    " its state dict with torch.save"
)


def begins(head: bytes) -> bool:
    return head.startswith(b"PK")


def write(file: IO[bytes], description: bytes, records: Mapping[str, Record]) -> None:
    first = {"data.pkl": description, "byteorder": sys.byteorder.encode()}
    write_entries(file, first, records, {"version": f"{_VERSION}\n".encode()})


def write_entries(
    file: IO[bytes],
    first: Mapping[str, bytes],
    records: Mapping[str, Record],
    last: Mapping[str, bytes],
) -> None:
    zipfile = _lazy.module("zipfile")
    with zipfile.ZipFile(file, "w") as archive:
        file = cast(IO[bytes], archive.fp)  # It counts the bytes of a stream that cannot tell.

        def store(name: str, size: int, pieces: Iterable[bytes | memoryview]) -> None:
            entry, large = zipfile.ZipInfo(f"{_FOLDER}/{name}"), size > zipfile.ZIP64_LIMIT
            entry.flag_bits, entry.header_offset = _HAS_DESCRIPTOR, archive.start_dir
            entry.file_size = entry.compress_size = size
            # The data are aligned in the file, so that readers can map them.
            header = _LOCAL_HEADER.size + len(entry.filename.encode())
            header += large * _ZIP64_FIELD_SIZE
            padding = -(archive.start_dir + header + _FIELD_HEADER.size) % _ALIGNMENT
            entry.extra = _FIELD_HEADER.pack(_PADDING_FIELD, padding) + bytes(padding)
            file.write(before := entry.FileHeader(large))
            checksum = Checksum()
            for piece in pieces:
                checksum.add(piece)
                file.write(piece)
            entry.CRC, entry.extra = checksum.value, b""
            layout = "<4sLQQ" if large else "<4sLLL"
            file.write(after := struct.pack(layout, _DESCRIPTOR_SIGNATURE, entry.CRC, size, size))
            archive.filelist.append(entry)
            archive.start_dir += len(before) + size + len(after)

        for name, data in first.items():
            store(name, len(data), [data])
        for key, record in records.items():
            store(f"data/{key}", record.nbytes, record.pieces())
        for name, data in last.items():
            store(name, len(data), [data])


class Entries:
    """An archive's entries, by their names within its one folder."""

    def __init__(self, input: Input) -> None:
        self._input, head = input, input.head()
        zipfile = _lazy.module("zipfile")
        try:
            self._archive: ZipFile = zipfile.ZipFile(input.file)
        except zipfile.BadZipFile:
            raise Damaged("the directory at its end is missing or broken") from None
        entries = self._archive.infolist()
        if sum(entry.compress_size for entry in entries) > input.size:
            raise Damaged("its entries are larger than the file")
        self._entries = {entry.filename.split("/", 1)[-1]: entry for entry in entries}
        self._has_checksums = any(entry.CRC for entry in entries)  # PyTorch can leave them out.
        self.names = self._entries.keys()
        if PROGRAM.encode() in head and PROGRAM not in self.names:  # That of a zip within it.
            raise Damaged("the directory at its end is missing or broken")
        for mark, kind in _PYTORCHS_PROGRAMS.items():
            if mark in self._entries:
                raise Unreadable(f"it is {kind}, which only PyTorch can run. {_ADVICE}")
        self._byteorder = (self.contents("byteorder") or b"little").decode()
        if self._byteorder not in ("little", "big"):
            raise Damaged("its byte order is neither little nor big")

    def contents(self, name: str) -> bytes | None:
        if (entry := self._entries.get(name)) is None:
            return None
        spec = make_spec((entry.file_size,), uint8)
        return self._verified(entry, self._start(entry), spec).tobytes()

    def _start(self, entry: ZipInfo) -> int:
        """The offset of an entry's data, after checking that they lie within the file."""
        if entry.compress_type not in _MOST_EXPANSION:
            raise Unreadable(f"{entry.filename} is compressed, but not by deflate")
        if entry.file_size > entry.compress_size * _MOST_EXPANSION[entry.compress_type]:
            raise Damaged(f"{entry.filename} cannot hold {entry.file_size} bytes")
        self._input.check_span(entry.header_offset, _LOCAL_HEADER.size)
        self._input.file.seek(entry.header_offset)
        signature, *lengths = _LOCAL_HEADER.unpack(self._input.read(_LOCAL_HEADER.size))
        if signature != _SIGNATURE:
            raise Damaged(f"{entry.filename} is not where the directory says")
        start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        self._input.check_span(start, entry.compress_size)
        return start

    def _verified(self, entry: ZipInfo, start: int, spec: Spec) -> np.ndarray:
        checksum = Checksum()
        if entry.compress_type != _STORED:  # Another program has zipped it again.
            with self._archive.open(entry) as file:
                array = read_array(file, spec, checksum.add)
        else:
            self._input.file.seek(start)
            array = read_array(self._input.file, spec, checksum.add)
        if checksum.value != entry.CRC and self._has_checksums:
            raise Damaged(f"{entry.filename} does not match its CRC")
        return array

    def read(self, key: str, spec: Spec) -> Tensor:
        if (entry := self._entries.get(f"data/{key}")) is None:
            raise Damaged(f"record {key} is missing")
        if entry.file_size != spec.span:
            raise Damaged(f"record {key} has {entry.file_size} bytes, not {spec.span}")
        start, byteorder = self._start(entry), self._byteorder
        if entry.compress_type == _STORED and self._input.maps(start, spec, byteorder):
            return self._input.tensor(start, spec, byteorder)
        return in_order(self._verified(entry, start, spec), spec, byteorder)


class Reader(Entries):
    def __init__(self, input: Input) -> None:
        super().__init__(input)
        if PROGRAM in self.names:
            raise Unreadable("it is a saved program, which jit.load and export.load read")
        if not (description := self.contents("data.pkl")):
            raise Unreadable("it is a zip file, but not a checkpoint")
        version = int(self.contents("version") or self.contents(".data/version") or _VERSION)
        if version > _NEWEST_READABLE_VERSION:
            raise Unreadable(f"its format version, {version}, is newer than this release reads")
        self.description = Input(io.BytesIO(description))
