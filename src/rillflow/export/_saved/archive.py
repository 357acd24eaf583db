"""The file of a saved program: a zip of its description, its tensors and the user's extra files."""

from __future__ import annotations

import contextlib
import io
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import IO, Any, TypeAlias, TypeVar

from rillflow._core.checks import describe
from rillflow.export._saved import migrations
from rillflow.export._saved.data import expect
from rillflow.export._saved.tensors import Reading, Writing, packed
from rillflow.serialization import _archive, _format, _legacy, _oneflow, _safetensors
from rillflow.serialization._atomic import replacing
from rillflow.serialization._format import Damaged, Unreadable
from rillflow.serialization._input import Input
from rillflow.serialization._load import _placer
from rillflow.serialization._records import Record

T = TypeVar("T")
File: TypeAlias = str | os.PathLike[str] | IO[bytes]
FORMAT = "rillflow-program"
_EXTRA = "extra/"
_CHECKPOINT = "it is a checkpoint and no saved program; read it with torch.load or flow.load"


def described(contents: dict[str, Any], writing: Writing) -> str:
    head = {"format": FORMAT, "version": migrations.VERSION, "tensors": writing.table()}
    return json.dumps(head | contents, separators=(",", ":"), allow_nan=False)


def parsed(text: str | bytes) -> dict[str, Any]:
    stored = expect(json.loads(text), dict, "its description")
    if stored.get("format") != FORMAT:
        raise Damaged(f"its format must be {FORMAT!r}")
    if (version := expect(stored["version"], int, "its version")) > migrations.VERSION:
        raise Unreadable(f"its format version, {version}, is newer than this release reads")
    if version < 1:
        raise Damaged(f"there is no format version {version}")
    return stored


@contextlib.contextmanager
def reporting(caller: str, name: str) -> Iterator[None]:
    """Turn a failure to understand a description, which can be of any type, into one error."""
    try:
        yield
    except Unreadable as error:
        raise RuntimeError(f"{caller}: {name} could not be read: {error}") from None
    except (PermissionError, MemoryError):
        raise
    except Exception as error:
        cause = f"it lacks {error}" if type(error) is KeyError else error
        raise RuntimeError(f"{caller}: {name} is damaged or cut short: {cause}") from error


def _extra_entry(caller: str, name: Any, contents: Any) -> tuple[str, bytes]:
    if not isinstance(name, str) or not isinstance(contents, str | bytes):
        raise TypeError(f"{caller}: an extra file needs a name, and text or bytes")
    if "\0" in name or "\\" in name or {"", ".", ".."} & set(name.split("/")) or len(name) > 255:
        raise ValueError(f"{caller}: an extra file's name must be a relative path, got {name!r}")
    return _EXTRA + name, contents.encode() if isinstance(contents, str) else contents


def write(
    caller: str,
    f: File,
    contents: dict[str, Any],
    writing: Writing,
    extra: Mapping[str, Any] | None,
) -> None:
    is_path = isinstance(f, str | os.PathLike)
    if not is_path and (isinstance(f, io.TextIOBase) or not hasattr(f, "write")):
        raise TypeError(f"{caller}: f must be a path or a binary file, not {describe(f)}")
    first = {_archive.PROGRAM: described(contents, writing).encode()}
    first["byteorder"] = sys.byteorder.encode()
    last = dict(_extra_entry(caller, *pair) for pair in (extra or {}).items())
    records = {str(i): Record(packed(x)._storage, x.dtype) for i, x in enumerate(writing.tensors)}
    with replacing(f) if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f) as file:
        _archive.write_entries(file, first, records, last)


def _entries(file: IO[bytes]) -> _archive.Entries:
    if not _archive.begins(head := (input := Input(file)).head()):
        _format.check_genuine("it", head)
        if any(kind.begins(head) for kind in (_legacy, _oneflow, _safetensors)):
            raise Unreadable(_CHECKPOINT)
        raise Unreadable(
            "it is no saved program, or its beginning is damaged" if head else "it is empty"
        )
    if _archive.PROGRAM not in (entries := _archive.Entries(input)).names:
        raise Unreadable(_CHECKPOINT if "data.pkl" in entries.names else "it holds no program")
    return entries


def read(
    caller: str,
    f: File,
    map_location: Any,
    decode: Callable[[dict[str, Any], Reading], T],
    extra: MutableMapping[str, bytes] | None = None,
) -> T:
    """What `decode` makes of the file. `extra` gets all of its extra files."""
    place, name = _placer(map_location), "the file"
    with contextlib.ExitStack() as stack:
        if isinstance(f, str | os.PathLike):
            name, f = os.fspath(f), stack.enter_context(open(f, "rb"))
        elif isinstance(f, io.TextIOBase) or not hasattr(f, "seek"):
            raise TypeError(
                f"{caller}: f must be a path or a seekable binary file, not {describe(f)}"
            )
        with reporting(caller, name):
            stored = parsed((entries := _entries(f)).contents(_archive.PROGRAM) or b"")
            reading = Reading(
                stored["tensors"],
                lambda i, spec: entries.read(str(i), spec),
                place,
                stored["version"],
            )
            result = decode(stored, reading)
            for key in entries.names:
                if extra is not None and key.startswith(_EXTRA):
                    extra[key.removeprefix(_EXTRA)] = entries.contents(key) or b""
            return result
