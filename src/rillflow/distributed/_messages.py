"""Tensors from one rank to another. A message is a header of dtype and shape, then the elements.

They travel as one, so that receipts from anyone cannot pair a header with another's elements.
All groups share one communicator, since making one takes every member. Each has tags of its own,
and the header names the group, so that tags which happen to coincide give an error.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow._comm import world
from rillflow._comm.buffers import check_local, plain, store
from rillflow._comm.communicator import Communicator, as_bytes
from rillflow._comm.process_group import ProcessGroup, Work, resolved
from rillflow._core.checks import as_int
from rillflow._core.device import CPU
from rillflow._core.dispatch.errors import reporting
from rillflow._core.dtype import BY_NAME
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.factories import empty

__all__ = ["P2POp", "batch_isend_irecv", "irecv", "isend", "recv", "send"]

_HEADER_BYTES = 512  # Enough for the most dimensions that a tensor can have.
_LARGEST_TAG = 32767  # What every MPI offers.


def _joined(group: ProcessGroup | None) -> ProcessGroup:
    (group := resolved(group))._check_alive()
    if group.rank() < 0:
        raise ValueError(f"group must include this rank, {world.rank()}, got {group}")
    return group


def _other(name: str, rank: Any, group: ProcessGroup, group_rank: Any) -> int:
    if (other := group._group.ranks[group._position(name, rank, group_rank)]) == world.rank():
        raise ValueError(f"{name} must be another rank than this one, {other}")
    return other


def _checked_tag(tag: Any, group: Communicator) -> int:
    """MPI's tag for one of a group's."""
    if not 0 <= as_int("tag", tag) <= _LARGEST_TAG:
        raise ValueError(f"tag must be from 0 to {_LARGEST_TAG}, got {tag}")
    return world.session().tag(group.identity, int(tag))


def _packed(tensor: Tensor, group: Communicator) -> np.ndarray:
    fields = group.identity, tensor.dtype._name, tensor._spec.shape
    header = json.dumps(fields).encode().ljust(_HEADER_BYTES)
    return np.concatenate([np.frombuffer(header, np.uint8), as_bytes(plain(tensor))])


@reporting
def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work:
    """Start to `send`, and return a `Work` to wait for."""
    check_local("tensor", tensor)
    other, members = _other("dst", dst, group := _joined(group), group_dst), group._group
    tag, session = _checked_tag(tag, members), world.session()
    session.count(("sent to", other, tag))
    with session.explaining("send"):
        request = session.keep(session.messages.Isend(_packed(tensor, members), other, tag))

    def is_completed() -> bool:
        with session.explaining("send"):
            return request.Test()

    needs = [(other, "anything more", 1)]
    return Work(lambda: session.wait("send", is_completed, needs, members.timeout), is_completed)


@reporting
def send(
    tensor: Tensor,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Send a tensor to the rank that calls `recv` with the same tag."""
    isend(tensor, dst, group, tag, group_dst).wait()


class Receipt:
    """A message on its way. Without a tensor to fill, it makes one; without `source`, anyone's."""

    def __init__(
        self, tensor: Tensor | None, source: int | None, group: Communicator, tag: int
    ) -> None:
        session = self._session = world.session()
        session.check_process()
        self.tensor, self.source, self._group, self._tag = tensor, source, group, tag
        self._status, self._fits = session.mpi.Status(), True
        self._needs = [] if source is None else self._counted(source)
        origin = session.mpi.ANY_SOURCE if source is None else source
        with session.explaining("recv"):
            if tensor is None:
                arrived = functools.partial(session.messages.Iprobe, origin, tag, self._status)
                session.wait("recv", arrived, self._needs, group.timeout)
            size = self._status.count if tensor is None else _HEADER_BYTES + tensor.nbytes
            self._message = np.empty(size, np.uint8)
            self._request = session.keep(session.messages.Irecv(self._message, origin, tag))

    def _counted(self, source: int) -> list[tuple[int, Hashable, int]]:
        times = self._session.count(("received from", source, self._tag))
        return [(source, ("sent to", world.rank(), self._tag), times)]

    def is_completed(self) -> bool:
        mpi = self._session.mpi
        with self._session.explaining("recv"):
            try:
                return not self._request or self._request.Test(self._status)
            except mpi.Exception as error:
                if error.Get_error_class() != mpi.ERR_TRUNCATE:
                    raise
        self._fits = False
        return True

    def receive(self) -> Tensor:
        """`finish`, for a caller that cannot wait again. A late message goes to the next one."""
        try:
            self._session.wait("recv", self.is_completed, self._needs, self._group.timeout)
        except RuntimeError:
            if not self._request:
                raise
            self._request.Cancel()
            self._request.Wait(self._status)
            if self._status.Is_cancelled():
                self._session.counts["received from", self.source, self._tag] -= 1
                raise
        return self.finish()

    def finish(self) -> Tensor:
        self._session.wait("recv", self.is_completed, self._needs, self._group.timeout)
        if self.source is None:
            self._counted(source := self._status.source)
            self.source = source
        header, elements = np.split(self._message, [_HEADER_BYTES])
        group, name, shape = json.loads(header.tobytes()) if self._fits else ("", "", ())
        if self._fits and group != self._group.identity:
            raise RuntimeError(
                f"recv: rank {self.source} sent a message in another group, whose tag MPI cannot"
                " tell from this one; use another tag"
            )
        if (tensor := self.tensor) is None:
            tensor = empty(shape, dtype=BY_NAME[name], device=CPU)
        if (name, tuple(shape)) != (tensor.dtype._name, tensor._spec.shape):
            sent = f"{name} of shape {tuple(shape)}" if self._fits else "more than fits"
            raise RuntimeError(
                f"recv: rank {self.source} sent {sent}, but the tensor is {tensor.dtype._name} of"
                f" shape {tensor._spec.shape}"
            )
        store(tensor, elements)
        return tensor


def receipt(
    tensor: Tensor | None,
    src: int | None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Receipt:
    group, anyone = _joined(group), src is None and group_src is None
    source = None if anyone else _other("src", src, group, group_src)
    return Receipt(tensor, source, group._group, _checked_tag(tag, group._group))


@reporting
def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Work:
    """Start to `recv`. The tensor has its values once `wait` returns, or `is_completed` is true."""
    check_local("tensor", tensor, written=True)
    message = receipt(tensor, src, group, tag, group_src)
    return Work(message.finish, message.is_completed)


@reporting
def recv(
    tensor: Tensor,
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int | None:
    """Fill a tensor with what `src`, or else any rank, sends. Returns the sender's rank."""
    check_local("tensor", tensor, written=True)
    (message := receipt(tensor, src, group, tag, group_src)).receive()
    return message.source


class P2POp(NamedTuple):
    """One `isend` or `irecv`, for `batch_isend_irecv`."""

    op: Callable[..., Work]
    tensor: Tensor
    peer: int | None = None
    group: ProcessGroup | None = None
    tag: int = 0
    group_peer: int | None = None


@reporting
def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    """Start several messages at once."""
    if not all(isinstance(entry, P2POp) and entry.op in (isend, irecv) for entry in p2p_op_list):
        raise ValueError("p2p_op_list must hold P2POps of isend or irecv")
    return [entry.op(*entry[1:]) for entry in p2p_op_list]
