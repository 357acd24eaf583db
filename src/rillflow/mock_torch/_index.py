"""The index of PyTorch's modules and names, which `scripts/pytorch_index.py` writes.

After a line with PyTorch's version, the file has one for each namespace: its path, its role
(`package`, `module` or `object`) and its entries. An entry is `name=`, a `Kind`, and any paths.
The file is read when a name is first missed, and a line is parsed when it is first needed.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).with_name("_index.txt.gz")


class Kind(Enum):
    CLASS = "c"  # Or an alias of a type.
    FUNCTION = "f"
    VALUE = "v"
    EXCEPTION = "e"
    WARNING = "w"
    TYPE_VARIABLE = "t"
    NONE = "n"
    FALSE = "0"
    SAME = "="  # Another name for the entry at its path.
    MODULE = "m"  # Another name for the module at its path.
    FOREIGN = "x"  # Imported from another library. Its path is `module:name`.


class Entry(NamedTuple):
    kind: Kind
    home: str  # Where it is defined.
    paths: tuple[str, ...]  # Where it is offered, with the best known first.


@cache
def _lines() -> dict[str, bytes]:
    lines = zlib.decompress(FILE.read_bytes(), wbits=31).split(b"\n")[1:]
    return {line[: line.index(b" ")].decode(): line for line in lines}


def _role(path: str) -> bytes | None:
    return line.split(b" ", 2)[1] if (line := _lines().get(path)) else None


def is_module(path: str) -> bool:
    return _role(path) in (b"module", b"package")


def is_package(path: str) -> bool:
    return _role(path) == b"package"


def modules_under(package: str) -> Iterator[str]:
    """A module, and all that are below it."""
    return (x for x in _lines() if f"{x}.".startswith(f"{package}.") and is_module(x))


@cache
def names_in(path: str) -> Mapping[str, str]:
    """A namespace's entries as they are written. Its submodules are not among them."""
    entries = _lines().get(path, b"").decode().split()[2:]
    return {name: text for name, _, text in (entry.partition("=") for entry in entries)}


def find(path: str) -> Entry | None:
    parent, _, name = path.rpartition(".")
    if (text := names_in(parent).get(name)) is None:
        return None
    kind, paths = Kind(text[0]), text[1:] or path
    return find(paths) if kind is Kind.SAME else Entry(kind, path, tuple(paths.split(",")))
