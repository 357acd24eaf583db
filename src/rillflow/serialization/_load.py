"""Reading checkpoints."""

from __future__ import annotations

import dataclasses
import io
import os
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from rillflow._core.annotations import Device
from rillflow._core.device import usable_device
from rillflow._distributed.placement import Placement
from rillflow._tensor.storage import UntypedStorage
from rillflow.serialization import (
    _archive,
    _format,
    _legacy,
    _oneflow,
    _oneflow_folders,
    _safetensors,
)
from rillflow.serialization._format import Damaged, Placer, Unreadable
from rillflow.serialization._input import Input
from rillflow.serialization._ranks import load_on
from rillflow.serialization._unpickler import Refusal, Source, Unpickler

_VARIABLES = _format.FORCE_SAFE, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
_OTHER_FOLDERS = {
    "index.pt": "a sharded checkpoint, which distributed.checkpoint.load reads",
    "model.mlir": "a graph that OneFlow compiled; save its state dict instead",
    "model.safetensors": "a model's folder; name the model.safetensors in it",
}


def _placer(map_location: Any) -> Placer:
    choose: Callable[[str], Any]
    if callable(map_location):  # Programs pass `lambda storage, location: storage` to mean the CPU.

        def choose(location: str) -> Any:
            moved = map_location(UntypedStorage(0, device="cpu"), location)
            return location if moved is None else moved.device

    elif isinstance(map_location, dict | None):

        def choose(location: str) -> Any:
            return (map_location or {}).get(location, location)

    else:
        device = usable_device(map_location)
        return lambda location: device

    def place(location: str) -> Device:
        try:
            return usable_device(choose(location))
        except Exception as error:
            raise Unreadable(f"{error}; pass map_location='cpu'") from error

    return place


def _is_trusted(weights_only: bool | None) -> bool:
    """Whether a file may run code, from `weights_only` and PyTorch's two environment variables."""
    safe, unsafe = map(_format.is_set, _VARIABLES)
    if safe and unsafe:
        raise RuntimeError(f"load: only one of {' and '.join(_VARIABLES)} may be set")
    if unsafe and weights_only is None:
        warnings.warn(f"load: the file may run code, since {_VARIABLES[1]} is set", stacklevel=4)
        return True
    return weights_only is not None and not weights_only and not safe


@dataclasses.dataclass
class _Loader:
    """Detects a checkpoint's format from its contents, and reads it."""

    place: Placer
    mapped: bool
    trusted: bool
    reads_pytorch: bool
    pickle_options: dict[str, Any]

    def read_file(self, file: IO[bytes]) -> Any:
        input = Input(file, self.mapped)
        head = input.head()
        if _safetensors.begins(head):
            return _safetensors.read(input, self.place("cpu"))
        if _archive.begins(head) or _legacy.begins(head):
            reader = _archive.Reader if _archive.begins(head) else _legacy.Reader
            return self._read_pytorch(input, reader)
        if _oneflow.begins(head):
            if self.mapped:
                raise Unreadable("it is one of OneFlow's pickles, which mmap cannot map")
            return self._read_oneflow(input, None)
        if head.startswith(pickle.PROTO) and (plain := _legacy.PlainPickle(input)).holds_tensors():
            return self._read_pytorch(input, lambda _: plain)
        _format.check_genuine("it", head)
        raise Unreadable(
            "it is not a checkpoint, or its beginning is damaged" if head else "it is empty"
        )

    def read_folder(self, folder: Path) -> Any:
        if (folder / _oneflow_folders.PICKLE).exists():
            with _oneflow_folders.opened(folder, _oneflow_folders.PICKLE) as file:
                _format.check_genuine(_oneflow_folders.PICKLE, (input := Input(file)).head())
                return self._read_oneflow(input, folder)
        if (folder / _oneflow_folders.SNAPSHOT_MARK).exists():
            return _oneflow_folders.read_snapshot(folder, self.place("cpu"), self.mapped)
        kinds = (kind for name, kind in _OTHER_FOLDERS.items() if (folder / name).exists())
        unknown = "a folder with no pickled_data or snapshot_done, so no finished checkpoint"
        raise IsADirectoryError(f"load: {folder} is {next(kinds, unknown)}")

    def _read_pytorch(self, input: Input, reader: Callable[[Input], Source]) -> Any:
        if not self.reads_pytorch:
            raise Unreadable(
                "it is in PyTorch's format, as is all that `save` writes, but"
                " support_pytorch_format is False"
            )
        if self.mapped and reader is not _archive.Reader:
            raise Unreadable("it is in the legacy format or a plain pickle, which mmap cannot map")
        return Unpickler(reader(input), self.place, self.trusted, **self.pickle_options).load()

    def _read_oneflow(self, input: Input, folder: Path | None) -> Any:
        options = self.place, self.mapped, self.trusted
        return _oneflow.Unpickler(input, folder, *options, **self.pickle_options).load()

    def read(self, name: str, reader: Callable[[Any], Any], source: Any) -> Any:
        """Call a reader, and turn its failure into an error that describes the file."""
        try:
            return reader(source)
        except Exception as error:
            of_the_system = isinstance(error, IsADirectoryError | PermissionError | MemoryError)
            if of_the_system or isinstance(error, Refusal):
                raise
            # A damaged pickle can fail in any way, but so can the code that a trusted one runs.
            damaged = isinstance(error, Damaged) or not (
                self.trusted or isinstance(error, Unreadable | OSError)
            )
            verdict = "is damaged or cut short" if damaged else "could not be read"
            is_ours = isinstance(error, Damaged | Unreadable)
            cause = error if is_ours else f"{type(error).__name__}: {error}"
            raise RuntimeError(f"load: {name} {verdict}: {cause}") from (
                error.__cause__ if is_ours else error
            )


@_format.f_also_called("path")
def load(
    f: str | os.PathLike[str] | IO[bytes],
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    global_src_rank: int | None = None,
    support_pytorch_format: bool = True,
    **pickle_load_args: Any,
) -> Any:
    """Read a checkpoint from a path or a binary file.

    The contents tell the format: that of `save` and `torch.save`, safetensors, or one of OneFlow's
    files and folders. Without `support_pytorch_format` the first of these is refused.

    By default only tensors, numbers, strings and plain containers are accepted, so a file cannot
    run code. `weights_only=False` accepts any pickle. `map_location` is a device, a dict from
    saved devices to new ones, or a function of (storage, saved device). With `mmap` the values are
    read when they are first used, so their checksums are not verified; writes stay in memory.
    `pickle_load_args` go to the unpickler. `TORCH_FORCE_WEIGHTS_ONLY_LOAD=1` overrules
    `weights_only=False`, and `TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1` makes that the default.

    With `global_src_rank` all ranks call and that one reads. The tensors are then global: on that
    rank alone, or broadcast on `map_location` if it is a placement.

    >>> import io
    >>> flow.save(flow.ones(2), file := io.BytesIO())
    >>> flow.load(io.BytesIO(file.getvalue()), map_location="meta").is_meta
    True
    """
    if type(map_location) is int:  # OneFlow's second and third arguments.
        global_src_rank, map_location = map_location, None
    if isinstance(pickle_module, str | Device | Placement):
        map_location, pickle_module = pickle_module, None
    if global_src_rank is not None or isinstance(map_location, Placement):
        placement = map_location if isinstance(map_location, Placement) else None
        options = {"weights_only": weights_only, "mmap": mmap, **pickle_load_args}
        options["support_pytorch_format"] = support_pytorch_format
        where = map_location if placement is None else "cpu"
        reader = placement._members[0] if global_src_rank is None and placement else global_src_rank
        return load_on(reader, lambda: load(f, where, pickle_module, **options), placement)
    _format.check_pickle_module("load", pickle_module or pickle)
    if unknown := pickle_load_args.keys() - {"fix_imports", "encoding", "errors", "buffers"}:
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    place, trusted = _placer(map_location), _is_trusted(weights_only)
    loader = _Loader(place, bool(mmap), trusted, support_pytorch_format, pickle_load_args)
    if isinstance(f, str | os.PathLike):
        if os.path.isdir(f):
            return loader.read(os.fspath(f), loader.read_folder, Path(f))
        with open(f, "rb") as file:
            return loader.read(os.fspath(f), loader.read_file, file)
    if isinstance(f, io.TextIOBase) or not hasattr(f, "seek"):
        raise TypeError(f"load: f must be a path or a seekable binary file, not {type(f).__name__}")
    if mmap:
        raise ValueError("load: mmap needs a path, not an open file")
    return loader.read("the file", loader.read_file, f)
