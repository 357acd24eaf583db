"""The format of PyTorch before 1.6, in which many published weights still are.

Five pickles follow each other: a magic number, a version, facts about the writer, the object, and
its storages' keys. Then comes each storage, as a count and the elements, all little-endian.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from rillflow._core.annotations import Spec, Tensor
from rillflow.serialization._format import Damaged, Unreadable, check_counts
from rillflow.serialization._input import BoundedUnpickler, Input
from rillflow.serialization._rebuilders import TENSOR_GLOBALS
from rillflow.serialization._records import Record

_MAGIC, _VERSION = 0x1950A86A20F9469CFC6C, 1001
_COUNT_SIZE = 8
EMBEDDED = "torch.storage._load_from_bytes"
"""In a plain pickle, the function that reads a storage from bytes in this format."""
_SWAPPED = sys.byteorder != "little"


def begins(head: bytes) -> bool:
    """Whether a file starts in this format. A later magic number is an embedded storage's."""
    return head.startswith(pickle.PROTO) and _MAGIC.to_bytes(10, "little") in head[:24]


def write(file: IO[bytes], description: bytes, records: Mapping[str, Record]) -> None:
    sizes = {"short": 2, "int": 4, "long": 4}
    writer = {"protocol_version": _VERSION, "little_endian": True, "type_sizes": sizes}
    for value in (_MAGIC, _VERSION, writer):
        pickle.dump(value, file, 2)
    file.write(description)
    pickle.dump(list(records), file, 2)
    for record in records.values():
        file.write(record.numel.to_bytes(_COUNT_SIZE, "little"))
        for piece in record.pieces():
            swapped = _SWAPPED and np.frombuffer(piece, record.dtype._numpy).byteswap().tobytes()
            file.write(swapped or piece)


class _Dummy:
    """A dummy for any class or function, on which all of a pickle's operations do nothing."""

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Scanner(BoundedUnpickler):
    """Scans a pickle without running its code, and records each storage's size in bytes."""

    def __init__(self, input: Input, sizes: dict[str, int]) -> None:
        super().__init__(input, encoding="latin1")
        self._sizes, self.names = sizes, set[str]()

    def find_class(self, module: str, name: str) -> Any:
        self.names.add(f"{module}.{name}")
        return type(name, (_Dummy,), {"meaning": TENSOR_GLOBALS.get(f"{module}.{name}")})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] != "storage":
            return identity[1]
        _, kind, key, _, count = identity[:5]
        check_counts("the sizes of storages", [count])
        self._sizes[key] = count * kind.meaning.itemsize
        return None


class PlainPickle:
    """A file that `pickle.dump` wrote, whose storages are inside it."""

    def __init__(self, input: Input) -> None:
        self.description = input

    def holds_tensors(self) -> bool:
        """Whether it has a storage. If not, it is no checkpoint, or a damaged legacy one."""
        start, scanner = self.description.file.tell(), _Scanner(self.description, {})
        with contextlib.suppress(Exception):  # If it has tensors, reading it says what is wrong.
            scanner.load()
        self.description.file.seek(start)
        return EMBEDDED in scanner.names

    def read(self, key: str, spec: Spec) -> Tensor:
        raise Damaged(f"record {key} is missing")


class Reader:
    def __init__(self, input: Input) -> None:
        file, sizes = input.file, dict[str, int]()
        _, version, _ = (_Scanner(input, sizes).load() for _ in range(3))
        if version != _VERSION:
            raise Unreadable(f"its format version, {version}, is unknown")
        start = file.tell()
        _Scanner(input, sizes).load()
        length, keys = file.tell() - start, _Scanner(input, sizes).load()
        if sorted(keys) != sorted(sizes):
            raise Damaged("its records are not those that its tensors need")
        self._input, self._starts, self._end = input, {}, file.tell()
        for key in keys:
            self._starts[key] = self._end + _COUNT_SIZE
            self._end += _COUNT_SIZE + sizes[key]
        if self._end > input.size:
            raise Damaged("a tensor's values are missing")
        file.seek(start)
        self.description = Input(io.BytesIO(input.read(length)))
        file.seek(self._end)  # Where the next checkpoint in the same file would start.

    def read(self, key: str, spec: Spec) -> Tensor:
        self._input.file.seek(self._starts[key] - _COUNT_SIZE)
        if (count := int.from_bytes(self._input.read(_COUNT_SIZE), "little")) != spec.numel:
            raise Damaged(f"record {key} has {count} elements, not {spec.numel}")
        tensor = self._input.tensor(self._starts[key], spec)
        self._input.file.seek(self._end)
        return tensor
