"""PyTorch's other way to name a checkpoint's folder."""

from __future__ import annotations

import os
import re
from pathlib import Path

from rillflow._core.checks import describe


def _local_path(path: str | os.PathLike[str]) -> Path:
    """`Path` would take "s3://bucket" for a folder "s3:" here, and the data would stay behind."""
    if not isinstance(path, str):
        return Path(path)
    if re.match(r"[A-Za-z][\w+.:-]+://", local := path.removeprefix("file://")):
        raise ValueError(f"a checkpoint must be a folder that this host has mounted, got {path!r}")
    return Path(local)


class FileSystemReader:
    """The folder for `load` to read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = _local_path(path)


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
        self.path, self.overwrite = _local_path(path), overwrite


def folder_of(
    checkpoint_id: str | os.PathLike[str] | None,
    storage: FileSystemReader | FileSystemWriter | None,
    kind: type,
) -> Path:
    if storage is not None and type(storage) is not kind:
        raise NotImplementedError(f"the storage must be a {kind.__name__}, not {describe(storage)}")
    if checkpoint_id is not None:
        return _local_path(checkpoint_id)
    if storage is None:
        raise TypeError(f"checkpoint_id or a {kind.__name__} must name the folder")
    return storage.path
