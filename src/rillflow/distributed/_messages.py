"""Tensors from one rank to another. A message is a header that describes one, then its elements.

They travel as one, so that a receive from any rank cannot pair a header with other elements.
A GPU's elements pass through main memory: NCCL has no tags, no receive from any rank, and no send
that ends before its receive has started.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow._comm import world
from rillflow._comm.buffers import check_local, row_major, store
from rillflow._comm.communicator import Message, Receive, Work, as_bytes
from rillflow._comm.process_group import ProcessGroup, resolved
from rillflow._core.annotations import DeviceLike
from rillflow._core.checks import as_int
from rillflow._core.dispatch.errors import reporting
from rillflow._core.dtype import BY_NAME
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.factories import empty

__all__ = ["P2POp", "batch_isend_irecv", "irecv", "isend", "recv", "send"]

_HEADER_BYTES = 512  # Enough for the most dimensions that a tensor can have.
_LARGEST_TAG = 32767  # What every MPI offers.


def _member_of(group: ProcessGroup | None) -> ProcessGroup:
    (group := resolved(group))._check_alive()
    if group.rank() < 0:
        raise ValueError(f"group must include this rank, {world.rank()}, got {group}")
    return group


def _peer(name: str, rank: Any, group: ProcessGroup, group_rank: Any) -> int:
    if (
        other := group._communicator.ranks[group._position(name, rank, group_rank)]
    ) == world.rank():
        raise ValueError(f"{name} must be another rank than this one, {other}")
    return other


def _checked_tag(tag: Any) -> int:
    if not 0 <= as_int("tag", tag) <= _LARGEST_TAG:
        raise ValueError(f"tag must be from 0 to {_LARGEST_TAG}, got {tag}")
    return int(tag)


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
    destination = _peer("dst", dst, group := _member_of(group), group_dst)
    facts = tensor.dtype._name, tensor._spec.shape, tensor.device.type
    header = json.dumps(facts).encode().ljust(_HEADER_BYTES)
    parts = np.frombuffer(header, np.uint8), as_bytes(row_major(tensor))
    return group._communicator.isend(parts, destination, _checked_tag(tag))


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


def post_receive(
    tensor: Tensor | None,
    src: int | None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Receive:
    """Start to receive a message that fits `tensor`, or any message if that is None."""
    group, anyone = _member_of(group), src is None and group_src is None
    source = None if anyone else _peer("src", src, group, group_src)
    nbytes = None if tensor is None else _HEADER_BYTES + tensor.nbytes
    return group._communicator.irecv(nbytes, source, _checked_tag(tag))


def unpack(message: Message, tensor: Tensor | None, device: DeviceLike | None = None) -> Tensor:
    """Copy a message's elements into `tensor`, or a new one on `device` or the sender's kind."""
    sent = "more than fits"
    if message.data is not None:
        header, elements = np.split(message.data, [_HEADER_BYTES])
        name, shape, kind = json.loads(header.tobytes())
        if tensor is None:
            tensor = empty(shape, dtype=BY_NAME[name], device=kind if device is None else device)
        if (name, tuple(shape)) == (tensor.dtype._name, tensor._spec.shape):
            store(tensor, elements)
            return tensor
        sent = f"{name} of shape {tuple(shape)}"
    assert tensor is not None
    raise RuntimeError(
        f"recv: rank {message.source} sent {sent}, but the tensor is {tensor.dtype._name} of"
        f" shape {tensor._spec.shape}"
    )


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
    receive = post_receive(tensor, src, group, tag, group_src)
    return Work(lambda: unpack(receive.wait(cancel_on_error=False), tensor), receive.is_completed)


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
    message = post_receive(tensor, src, group, tag, group_src).wait(cancel_on_error=True)
    unpack(message, tensor)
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
