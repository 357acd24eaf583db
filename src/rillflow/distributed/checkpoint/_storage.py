"""PyTorch's other way to name a checkpoint's folder."""

from __future__ import annotations

import os
from pathlib import Path

from rillflow._core.checks import describe


class FileSystemReader:
    """The folder for `load` to read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)


class FileSystemWriter:
    """The folder for `save` to write, which may hold a checkpoint only if `overwrite` is true.

    The other arguments are only hints.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        single_file_per_rank: bool = True,
        sync_files: bool = True,
        thread_count: int = 1,
        per_thread_copy_ahead: int = 10_000_000,
        cache_staged_state_dict: bool = False,
        overwrite: bool = True,
    ) -> None:
        self.path, self.overwrite = Path(path), overwrite


def folder_of(
    checkpoint_id: str | os.PathLike[str] | None,
    storage: FileSystemReader | FileSystemWriter | None,
    kind: type,
) -> Path:
    if storage is not None and type(storage) is not kind:
        raise NotImplementedError(f"the storage must be a {kind.__name__}, not {describe(storage)}")
    if checkpoint_id is not None:
        return Path(checkpoint_id)
    if storage is None:
        raise TypeError(f"checkpoint_id or a {kind.__name__} must name the folder")
    return storage.path
