"""Compiled kernels on disk. A damaged, foreign or unwritable cache only costs time.

An entry is named by the hash of all that determines its code. It holds the SHA-256 of its name
and its object file, then the object file.
"""

import contextlib
import hashlib
import os
from pathlib import Path

from rillflow import _lazy, _system

_DIGEST_SIZE = hashlib.sha256().digest_size


def directory() -> Path:
    """`RILLFLOW_CACHE_DIR`, or `rillflow` in the user's cache folder."""
    if chosen := os.environ.get("RILLFLOW_CACHE_DIR"):
        return Path(chosen, "kernels")
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "rillflow", "kernels")


def private_directory() -> Path:
    """The cache holds code that we will run, so nobody else may be able to write to it."""
    folder = directory()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _system.is_private(folder):
        raise PermissionError(f"{folder} is not private")
    return folder


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        entry = (private_directory() / key).read_bytes()
    except OSError:
        return None
    checksum, code = entry[:_DIGEST_SIZE], entry[_DIGEST_SIZE:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = private_directory()
        descriptor, draft = _lazy.module("tempfile").mkstemp(dir=folder, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(draft, folder / key)
        finally:
            Path(draft).unlink(missing_ok=True)
