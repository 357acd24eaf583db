"""Before each collective on GPUs, the ranks' hosts compare their calls and choose the transport.

NCCL checks nothing, and hangs or corrupts memory if calls differ. This exchange gives the errors
that collectives in main memory have, for a mismatch, a rank that ended and a timeout. It never
waits for a GPU. It also makes all ranks queue their work in one order, so groups of the same
ranks can share a communicator, which takes much of a GPU's memory.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from rillflow import _system
from rillflow._backends.cuda import runtime
from rillflow._backends.cuda.gpus import Gpu
from rillflow._comm import world
from rillflow._comm.communicator import Communicator
from rillflow._comm.nccl import library
from rillflow._comm.nccl.communicator import NcclCommunicator

_communicators: dict[tuple[Any, ...], NcclCommunicator] = {}
_locks: dict[tuple[int, ...], threading.RLock] = {}


@functools.cache
def _identity(index: int) -> str:
    """A GPU's number depends on which ones a process sees. Its place on its machine does not."""
    machine = _system.host_identity().partition(" ")[0]
    return f"{machine} {runtime.cupy().cuda.runtime.deviceGetPCIBusId(index)}"


def _offer(group: Communicator, gpu: Gpu) -> str | None:
    allowed = world.allows_nccl if group.allows_nccl is None else group.allows_nccl
    return _identity(gpu.index) if allowed and library.is_available() else None


def _communicator(group: Communicator, gpu: Gpu, name: str, offers: Sequence[Any]) -> Any:
    if None in offers or len(set(offers)) < len(offers):
        return None
    if (key := (group.ranks, *offers)) not in _communicators:
        gpu._backend.enter()
        own = group.fail_together(name, lambda: group.position or library.new_unique_id())
        unique_id, seconds = group.broadcast_object(name, own), group.timeout or world.timeout()
        if not _communicators:
            atexit.register(close_all)
        size, position = len(offers), group.position
        _communicators[key] = NcclCommunicator(gpu._backend, size, position, unique_id, seconds)
    _communicators[key].check(name)
    return _communicators[key]


@contextlib.contextmanager
def agreed(
    group: Communicator, gpu: Gpu, name: str, details: str, sizes: Any = None
) -> Iterator[NcclCommunicator | None]:
    """NCCL's communicator, if every rank has that library and a GPU of its own.

    `sizes` are the bytes that this rank sends to each and expects from each. A single rank has a
    communicator only after `connect`.
    """
    stream = gpu._backend.enter()
    if stream.handle and stream.native.is_capturing():
        raise RuntimeError(f"{name}: a CUDA graph cannot capture a collective")
    is_alone = len(group.ranks) == 1 and not _communicators
    with _locks.setdefault(group.ranks, threading.RLock()):
        own = None if is_alone else _offer(group, gpu)
        found = group.all_gather_object(name, (own, sizes), f"{details} on a GPU".lstrip())
        offers, all_sizes = zip(*found, strict=True)
        if sizes is not None:
            group._check_sizes(name, all_sizes)
        is_needless = len(offers) == 1 and (group.ranks, own) not in _communicators
        yield None if is_needless else _communicator(group, gpu, name, offers)


def connect(group: Communicator, gpu: Gpu, name: str) -> None:
    """Make the communicator now, and not in the first collective."""
    _communicator(group, gpu, name, group.all_gather_object(name, _offer(group, gpu), "on a GPU"))


def close_all() -> None:
    closing = list(_communicators.values())
    _communicators.clear()
    atexit.unregister(close_all)
    for communicator in closing:  # All first, since NCCL's ranks wait for each other.
        communicator.close()
    for communicator in closing:
        communicator.join()


world.on_leave.append(close_all)
_system.around_fork(after_in_child=_communicators.clear)
