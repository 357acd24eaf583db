"""Writing a file so that a failure leaves the old one whole.

The new contents go to a draft, which then takes the file's name. Where that is impossible, or would
cut the file off from those who hold it, the finished draft is copied over it instead.
"""

import contextlib
import errno
import os
import stat
import zlib
from collections.abc import Iterator
from typing import IO

from rillflow import _lazy, _system
from rillflow._core import dialect
from rillflow.serialization import _drafts
from rillflow.serialization._format import PIECE_SIZE

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)
_MOUNTED = (errno.EBUSY, errno.EXDEV)

_overwriting = _system.fork_safe_lock()


def _sync_folder(folder: str) -> None:
    """Make a new name survive a power cut, on the systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _is_open_for_writing(status: os.stat_result) -> bool:
    """Whether this process or its parent has the file open for writing, as a temporary file is.

    One who only reads is better served by the old contents, whole.
    """
    for folder in "/dev/fd", f"/proc/{os.getppid()}/fd":
        with contextlib.suppress(OSError):
            for link in [os.path.join(folder, name) for name in os.listdir(folder)]:
                with contextlib.suppress(OSError):
                    is_same = os.path.samestat(os.stat(link), status)
                    if is_same and os.lstat(link).st_mode & stat.S_IWUSR:
                        return True
    return False


def _is_mapped(path: str) -> bool:
    """Whether this process has the file memory-mapped, under any of its names."""
    for file in set(_system.mapped_files(os.getpid(), r"/.*")):
        with contextlib.suppress(OSError):
            if file.samefile(path):
                return True
    return False


def _is_held(path: str, old: os.stat_result) -> bool:
    """Whether the file must be overwritten in place, since a rename would hide the new contents.

    An empty one was made to be filled, by a process that we may not see.
    """
    if _drafts.is_open(old):
        return False
    has_name = old.st_nlink or os.path.exists(os.path.realpath(path))  # It may just be replaced.
    if not old.st_size or not has_name or _is_open_for_writing(old):
        return True
    return old.st_nlink > 1 and dialect.current().saves_through_links and not _is_mapped(path)


def _inherit_access(draft: str, target: str, old: os.stat_result) -> bool:
    """Give the draft the old file's owner and permissions. False if it cannot have that owner."""
    if ((new := os.stat(draft)).st_uid, new.st_gid) != (old.st_uid, old.st_gid):
        try:
            os.chown(draft, old.st_uid, old.st_gid)
        except OSError:
            return False
    with contextlib.suppress(OSError, AttributeError):  # Access lists are extended attributes.
        for name in os.listxattr(target):
            with contextlib.suppress(OSError):
                os.setxattr(draft, name, os.getxattr(target, name))
    with contextlib.suppress(OSError):  # Some file systems have one mode for all files.
        os.chmod(draft, stat.S_IMODE(old.st_mode))
    return True


def _spare(folder: str, target: str) -> str:
    """Where the new contents are kept during an overwrite. Removal of drafts skips this name."""
    name = f"{os.path.basename(target)[:50]}.{zlib.crc32(os.fsencode(target)):08x}.new"
    return os.path.join(folder, name)


def _discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _copy(source: IO[bytes], file: IO[bytes], start: int) -> None:
    source.seek(start)
    file.seek(start)
    while piece := memoryview(source.read(PIECE_SIZE)):
        while piece:
            piece = piece[file.write(piece) :]
    file.truncate()
    os.fsync(file.fileno())


def _opened_as_it_is(path: str, flags: int) -> int:
    return os.open(path, flags & ~(os.O_TRUNC | os.O_CREAT))


def _overwrite(path: str, draft: IO[bytes], spare: str) -> None:
    """Copy a finished draft over a file."""
    if _is_mapped(path):
        raise RuntimeError(
            f"save: {path} must be overwritten in place, which would change the tensors that are"
            " mapped from it; load it without mmap, or save under another name"
        )
    with _overwriting, open(path, "wb", buffering=0, opener=_opened_as_it_is) as file:
        _drafts.lock_for_overwrite(file)
        size = os.path.getsize(draft.name)
        _drafts.rename(draft, spare)
        with open(spare, "rb") if draft.closed else contextlib.nullcontext(draft) as source:
            old_size = file.seek(0, os.SEEK_END)
            try:  # The part that needs more room comes first, since it can be taken back.
                if old_size < size:
                    _copy(source, file, old_size)
            except BaseException:
                file.truncate(old_size)
                _discard(spare)
                raise
            try:
                _copy(source, file, 0)
            except OSError as error:
                error.add_note(f"{path} is damaged, but its new contents are whole in {spare}")
                raise
            except BaseException:  # After a Ctrl-C, the only whole file is the new one.
                _copy(source, file, 0)
                _discard(spare)
                raise
        _discard(spare)


def _take_name(draft: IO[bytes], target: str) -> bool:
    """Rename the draft over the old file. Returns False if the system does not allow that."""
    try:
        _drafts.rename(draft, target)
    except OSError as error:
        if error.errno in _NOT_ALLOWED + _MOUNTED and os.path.isfile(target):
            return False
        raise
    _discard(_spare(os.path.dirname(target), target))
    _sync_folder(os.path.dirname(target))
    return True


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file whose contents become those of `path` only once they are complete and on disk."""
    path, target = os.fspath(path), os.path.realpath(path)
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    if old and not stat.S_ISREG(old.st_mode):  # A pipe or a device stays in place.
        with open(path, "wb") as file:
            yield file
        return
    if old and not os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    folder, renames = os.path.dirname(target), not (old and _is_held(path, old))
    try:
        with contextlib.ExitStack() as stack:
            try:
                draft = stack.enter_context(_drafts.draft_in(folder, private=bool(old)))
            except OSError as error:
                if not old or error.errno not in _NOT_ALLOWED:
                    raise
                folder, renames = _lazy.module("tempfile").gettempdir(), False
                draft = stack.enter_context(_drafts.draft_in(folder, private=True))
            if old and renames:
                renames = _inherit_access(draft.name, target, old)
            yield draft
            draft.flush()
            os.fsync(draft.fileno())
            if not (renames and _take_name(draft, target)):
                _overwrite(path, draft, _spare(folder, target))
    except OSError as error:
        # Name the caller's path in the error, which would have the draft's or none.
        if _drafts.is_draft(error.filename) or error.errno in _NO_ROOM:
            error.filename = path
        raise


@contextlib.contextmanager
def renaming(path: str) -> Iterator[IO[bytes]]:
    """`replacing`, which never copies: for a format in which half a file looks like a whole one."""
    target = os.path.realpath(path)
    if exists := os.path.exists(target):
        if not os.path.isfile(target):
            raise OSError(errno.EINVAL, "Not an ordinary file", path)
        if not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    try:
        with _drafts.draft_in(os.path.dirname(target), private=exists) as draft:
            if exists and not _inherit_access(draft.name, target, old := os.stat(target)):
                os.chmod(draft.name, stat.S_IMODE(old.st_mode))
            yield draft
            draft.flush()
            os.fsync(draft.fileno())
            _drafts.rename(draft, target)
    except OSError as error:
        if _drafts.is_draft(error.filename) or error.errno in _NO_ROOM:
            error.filename = path
        raise
    _sync_folder(os.path.dirname(target))
