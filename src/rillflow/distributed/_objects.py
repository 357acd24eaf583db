"""Collectives on Python objects. They are pickled, so the ranks must trust each other."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from rillflow._comm.communicator import Communicator
from rillflow._comm.process_group import ProcessGroup, resolved
from rillflow._core.checks import describe
from rillflow._core.dispatch.errors import reporting
from rillflow._core.dtype import uint8
from rillflow._ops.creation.data import from_numpy
from rillflow.distributed._messages import post_receive, send, unpack

__all__ = [
    "all_gather_object",
    "broadcast_object_list",
    "gather_object",
    "recv_object_list",
    "scatter_object_list",
    "send_object_list",
]


def _check_is_list(name: str, objects: Any) -> None:
    if not isinstance(objects, list):
        raise TypeError(f"{name} must be a list, not {describe(objects)}")


def _check_length(name: str, objects: Any, count: int) -> None:
    if not isinstance(objects, list) or len(objects) != count:
        raise ValueError(f"{name} must be a list with an entry for each of the {count} ranks")


@reporting
def all_gather_object(object_list: list[Any], obj: Any, group: ProcessGroup | None = None) -> None:
    """Fill a list with every rank's object."""
    _check_length("object_list", object_list, (group := resolved(group)).size())

    def job(group: Communicator) -> None:
        object_list[:] = group.all_gather_object("all_gather_object", obj)

    group._run(job)


@reporting
def gather_object(
    obj: Any,
    object_gather_list: Any = None,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    group_dst: int | None = None,
) -> None:
    """Fill the list on `dst`, by default the group's first rank, with every rank's object."""
    root = (group := resolved(group))._position_or_first("dst", dst, group_dst)
    if root == group.rank():
        _check_length("object_gather_list", object_gather_list, group.size())

    def job(group: Communicator) -> None:
        objects = group.gather_object("gather_object", obj, root)
        if root == group.position:
            object_gather_list[:] = objects

    group._run(job)


@reporting
def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: ProcessGroup | None = None,
    device: object = None,
    group_src: int | None = None,
) -> None:
    """Fill every rank's list with the objects of `src`. `device` is only a hint."""
    _check_is_list("object_list", object_list)
    root = (group := resolved(group))._position_or_first("src", src, group_src)

    def job(group: Communicator) -> None:
        objects = group.broadcast_object("broadcast_object_list", object_list, root)
        if root != group.position:
            object_list[:] = objects

    group._run(job)


@reporting
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Any = None,
    src: int | None = None,
    group: ProcessGroup | None = None,
    group_src: int | None = None,
) -> None:
    """Give each rank one object of the list on `src`, as the first entry of its own list."""
    _check_is_list("scatter_object_output_list", scatter_object_output_list)
    root = (group := resolved(group))._position_or_first("src", src, group_src)
    if root == group.rank():
        _check_length("scatter_object_input_list", scatter_object_input_list, group.size())

    def job(group: Communicator) -> None:
        own = group.scatter_object("scatter_object_list", scatter_object_input_list, root)
        scatter_object_output_list[:1] = [own]

    group._run(job)


@reporting
def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: ProcessGroup | None = None,
    device: object = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    """Send objects for `recv_object_list`. `device` and `use_batch` are only hints."""
    _check_is_list("object_list", object_list)
    data = np.frombuffer(bytearray(pickle.dumps(object_list)), np.uint8)
    send(from_numpy(data), dst, group, group_dst=group_dst)


@reporting
def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: ProcessGroup | None = None,
    device: object = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    """Fill a list with the objects that `src`, or else any rank, sends. Returns the sender."""
    _check_is_list("object_list", object_list)
    message = post_receive(None, src, group, 0, group_src).wait(cancel_on_error=True)
    if (data := unpack(message, None)).dtype is not uint8:
        raise RuntimeError(f"rank {message.source} sent a tensor, not objects")
    if len(objects := pickle.loads(data.numpy().tobytes())) != len(object_list):
        raise ValueError(f"object_list must have {len(objects)} entries, got {len(object_list)}")
    object_list[:] = objects
    return message.source
