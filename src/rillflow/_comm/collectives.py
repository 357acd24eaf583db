"""Collectives on local tensors of any device, outside autograd. A call's tensors share a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow import _lazy
from rillflow._comm.buffers import make_writable, row_major, store
from rillflow._comm.communicator import Communicator
from rillflow._comm.reduction import COMBINE
from rillflow._core.tensor import Tensor


def gpu_arrays() -> Any:
    return _lazy.module("rillflow._comm.gpu_arrays")


def _target(tensor: Tensor) -> Any:
    """The array of a tensor that is about to be written."""
    make_writable(tensor)
    tensor._storage.writes += 1
    return tensor._array()


def reduce(group: Communicator, tensor: Tensor, op: str, root: int | None, name: str) -> None:
    if tensor.is_cuda:
        gpu_arrays().reduce(group, tensor.device, [_target(tensor)], op, root, name)
    else:
        group.reduce(array := row_major(tensor), op=op, root=root, name=name)
        store(tensor, array)


def broadcast(group: Communicator, tensor: Tensor, root: int, name: str = "broadcast") -> None:
    if tensor.is_cuda:
        own = tensor._array() if root == group.position else _target(tensor)
        gpu_arrays().broadcast(group, tensor.device, own, root, name)
        return
    group.broadcast(array := row_major(tensor), root, name)
    if root != group.position:
        store(tensor, array)


def exchange(
    group: Communicator,
    name: str,
    outgoing: Sequence[Tensor | None],
    incoming: Sequence[Tensor | None],
) -> None:
    """Send each rank a tensor, and fill one from each."""
    like = next(x for x in (*outgoing, *incoming) if x is not None)
    arrays = {x: None if x is None else x._array() for x in outgoing}
    sent, details = [arrays[x] for x in outgoing], f"of {like.dtype}"
    if like.is_cuda:
        targets = [None if x is None else _target(x) for x in incoming]
        gpu_arrays().all_to_all(group, like.device, name, sent, targets, details)
        return
    parts = group.all_to_all(name, sent, [0 if x is None else x.nbytes for x in incoming], details)
    for tensor, part in zip(incoming, parts, strict=True):
        if tensor is not None:
            store(tensor, part)


def reduce_scatter(group: Communicator, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
    name, size, dtype = "reduce_scatter", len(inputs), output.dtype._numpy
    outgoing, details = [x._array() for x in inputs], f"{op} of {output.dtype}"
    if output.is_cuda:
        rooms = [output.device._backend.empty(output._spec.shape, dtype) for _ in inputs]
        gpu_arrays().all_to_all(group, output.device, name, outgoing, rooms, details)
        gpu_arrays().combine(output.device, _target(output), rooms, op)
        return
    parts = group.all_to_all(name, outgoing, [output.nbytes] * size, details)
    terms = np.stack([part.view(dtype) for part in parts])
    with np.errstate(all="ignore"):
        total = COMBINE[op].reduce(terms, dtype=np.float32 if output.dtype._is_half else dtype)
        store(output, (total / size if op == "AVG" else total).astype(dtype))
