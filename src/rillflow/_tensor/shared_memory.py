"""Storages that several processes map, and how `multiprocessing` sends them.

The memory is in files without names, so the system frees it with the last process that has one,
however that process ends. A file travels as a descriptor, and a process has few of those. So
storages of similar sizes are cut from one file, and the more of them are alive, the larger the next
file is. No part is used twice, since another process may still have it; parts that were never used
take no memory.

Under the "file_system" strategy a file has a name instead. Each process that holds it has a hard
link of its own, and so has each message on its way, so a sender need not outlive its message.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow import _lazy, _system
from rillflow._backends.cpu.runtime.allocator import ALIGNMENT
from rillflow._core import dialect
from rillflow._core.annotations import DType, Shape, Spec, Tensor
from rillflow._core.device import CPU
from rillflow._core.dtype import uint8
from rillflow._core.spec import make_spec
from rillflow._core.storage import Storage, moving
from rillflow._core.tensor import assemble

_SMALLEST_FILE = 2**24

_Geometry = tuple[Shape, DType, Shape]

_lock = _system.fork_safe_lock()
_folder: str | None = None
"""Where new files go, if they are to have names."""
_files: weakref.WeakValueDictionary[bytes, _File] = weakref.WeakValueDictionary()


def has_names() -> bool:
    return _folder is not None


def use_names(wanted: bool) -> None:
    """Child processes inherit `multiprocessing`'s folder, and its creator removes it."""
    from multiprocessing import util

    global _folder
    with _lock:
        if wanted != has_names():
            _folder = util.get_temp_dir() if wanted else None
            _pools.clear()


def _unlink(path: str, process: int) -> None:
    if os.getpid() == process:
        with contextlib.suppress(OSError):
            os.unlink(path)


class _File:
    """A mapped file, which owns its descriptor. Every process knows it by the same `key`."""

    def __init__(
        self, descriptor: int, size: int, key: bytes | None = None, link: str | None = None
    ) -> None:
        self.link = link
        if link is not None:
            unlink: Any = weakref.finalize(self, _unlink, link, os.getpid())
            unlink.atexit = False
        close: Any = weakref.finalize(self, os.close, descriptor)
        close.atexit = False  # Queues are flushed later than this would run.
        os.set_inheritable(descriptor, False)
        self.descriptor, self.size, self.key = descriptor, size, key or os.urandom(16)
        self.bytes = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        self.storages: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()
        _files[self.key] = self
        _register_reducers()


class _Part(ctypes.Array):
    """The base of a shared storage's array, which says where that lies."""

    _type_, _length_ = ctypes.c_char, 2**62
    file: _File
    start: int


def _array_in(file: _File, start: int, spec: Spec) -> np.ndarray:
    part: Any = _Part.from_address(file.bytes.ctypes.data + start)
    part.file, part.start = file, start
    return np.ndarray(spec.shape, spec.dtype._numpy, part, strides=spec.byte_strides)


def _new_file(size: int) -> _File:
    link = None
    try:
        if _folder is not None:
            descriptor, link = _lazy.module("tempfile").mkstemp(dir=_folder)
        else:  # Unlike /dev/shm, this is not small in Docker.
            descriptor = os.memfd_create("rillflow")
    except (AttributeError, OSError):
        with _lazy.module("tempfile").TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return _File(descriptor, size, link=link)


class _Pool:
    """Hands out room for the storages of one class of sizes."""

    def __init__(self) -> None:
        self._file: Callable[[], _File | None] = lambda: None
        self._used = 0
        self._living: weakref.WeakSet[Storage] = weakref.WeakSet()

    def place(self, storage: Storage) -> tuple[_File, int]:
        size = -(-storage.nbytes // ALIGNMENT) * ALIGNMENT
        if (file := self._file()) is None or self._used + size > file.size:
            file = _new_file(max(_SMALLEST_FILE, size * (1 + len(self._living) // 2)))
            # A small file is kept for the next storages, whose receiver may collect them all.
            is_kept = 2 * size <= file.size == _SMALLEST_FILE
            self._file, self._used = (lambda: file) if is_kept else weakref.ref(file), 0
        self._living.add(storage)
        self._used += size
        return file, self._used - size


_pools: dict[int, _Pool] = {}
_system.around_fork(after_in_child=_pools.clear)  # The rest of their files is the parent's.


def is_shared(storage: Storage) -> bool:
    return storage.exported and type(getattr(storage.array, "base", None)) is _Part


def share(storage: Storage) -> None:
    """Move a storage in main memory to a file, unless it is in one."""
    if is_shared(storage):
        return
    with moving(storage), _lock:  # A queue does this on a thread of its own.
        storage.export()  # Other processes write without telling us.
        if not is_shared(storage):
            pool = _pools.setdefault(storage.nbytes.bit_length() // 3, _Pool())
            file, start = pool.place(storage)
            np.copyto(array := _array_in(file, start, storage.spec), storage.array)
            storage.hold(array)
            file.storages[start] = storage


def mapped(path: str | os.PathLike[str], nbytes: int) -> Tensor:
    """The first bytes of a file that has a name, as a shared vector."""
    file = _File(os.open(path, os.O_RDWR), nbytes)
    geometry = (nbytes,), uint8, (1,)
    return _tensor_in(file, 0, geometry, geometry, 0)


class Elements:
    """A shared tensor's data in a pickle: for `multiprocessing` its memory, and else a copy."""

    def __init__(self, tensor: Tensor, contents: Callable[[], bytes]) -> None:
        self.tensor, self._contents = tensor, contents

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self._contents(),)


def _reduce_elements(elements: Elements) -> tuple[Any, ...]:
    tensor = elements.tensor
    if tensor.requires_grad and not tensor.is_leaf:
        raise RuntimeError(
            "multiprocessing: a shared tensor's history cannot go to another process; use .detach()"
        )
    part: Any = tensor._storage.array.base
    whole, view = ((x.shape, x.dtype, x.strides) for x in (tensor._storage.spec, tensor._spec))
    return _tensor_in, (part.file, part.start, whole, view, tensor._offset)


def _tensor_in(file: _File, start: int, whole: _Geometry, view: _Geometry, offset: int) -> Tensor:
    """Tensors that had one storage in the sender have one here, however they came."""
    outer, spec = (make_spec(shape, dtype, CPU, strides) for shape, dtype, strides in (whole, view))
    with _lock:
        if (storage := file.storages.get(start)) is None:
            array = _array_in(file, start, outer)
            storage = file.storages[start] = Storage(array, outer, exported=True)
    return assemble(spec, storage, offset, [0])


def _reduce_file(file: _File) -> tuple[Any, ...]:
    from multiprocessing import reduction

    if file.link is not None:
        link = os.path.join(os.path.dirname(file.link), os.urandom(16).hex())
        with contextlib.suppress(OSError):  # If the folder is gone, the descriptor still serves.
            os.link(file.link, link)
            return _linked_file, (link, file.size, file.key)
    if not _system.can_send_descriptors():
        raise RuntimeError("multiprocessing: this system cannot send a shared tensor; use .clone()")
    return _received_file, (reduction.DupFd(file.descriptor), file.size, file.key)


def _linked_file(link: str, size: int, key: bytes) -> _File:
    if (file := _files.get(key)) is not None:
        _unlink(link, os.getpid())
        return file
    try:
        return _File(os.open(link, os.O_RDWR), size, key, link)
    except FileNotFoundError as error:
        raise RuntimeError(
            "multiprocessing: a shared tensor's file is gone; call set_sharing_strategy in the"
            " process that starts the others"
        ) from error


def _received_file(duplicate: Any, size: int, key: bytes) -> _File:
    if (file := _files.get(key)) is not None:
        with contextlib.suppress(OSError, EOFError):  # The sender holds it until it is fetched.
            os.close(duplicate.detach())
        return file
    try:
        descriptor = duplicate.detach()
    except (ConnectionError, FileNotFoundError, EOFError) as error:
        raise RuntimeError(
            "multiprocessing: the sender of a shared tensor must live until it is received"
        ) from error
    return _File(descriptor, size, key)


@functools.cache
def _register_reducers() -> None:
    from multiprocessing.reduction import ForkingPickler  # Slow to import.

    ForkingPickler.register(Elements, _reduce_elements)
    ForkingPickler.register(_File, _reduce_file)


def _reduce_sent(tensor: Tensor) -> Any:
    is_plain = tensor.is_cpu and tensor._spec.kind is None
    if dialect.current().shares_sent_tensors and is_plain:
        tensor.share_memory_()
    return tensor.__reduce_ex__(2)


def share_when_sent(*classes: type[Tensor]) -> None:
    """Have `multiprocessing` share every tensor of these classes, in the dialects that do."""
    from multiprocessing.reduction import ForkingPickler

    _register_reducers()  # A pickler sees only those that there were when it was made.
    for cls in classes:
        ForkingPickler.register(cls, _reduce_sent)
