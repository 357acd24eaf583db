"""Local tensors as the arrays that a communicator reads and writes, outside autograd."""

from __future__ import annotations

from typing import Any

import numpy as np

from rillflow._core.checks import describe
from rillflow._core.dispatch import mutation
from rillflow._core.modes import modes, switched
from rillflow._core.tensor import Tensor


def check_local(name: str, tensor: Any, *, written: bool = False) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {describe(tensor)}")
    if tensor._spec.kind is not None or tensor.is_meta:
        raise RuntimeError(f"{name} must be a local, dense tensor with values")
    if modes.tracer is not None:
        modes.tracer.refuse("collectives on local tensors cannot be traced; use global tensors")
    if modes.on_graph_break is not None:
        modes.on_graph_break()
    if written:
        with switched(grad=False):
            mutation.check_writable(tensor, tensor._spec, recording=False)


def check_list(name: str, tensors: Any, count: int, like: Any, *, written: bool = False) -> None:
    if not isinstance(tensors, list | tuple) or len(tensors) != count:
        got = len(tensors) if isinstance(tensors, list | tuple) else describe(tensors)
        raise ValueError(f"{name} must have a tensor for each of the {count} ranks, got {got}")
    for tensor in tensors:
        check_local(f"each of {name}", tensor, written=written)
        if tensor.dtype is not like.dtype:
            raise ValueError(f"each of {name} must be {like.dtype}, got {tensor.dtype}")
        if tensor.device is not like.device:
            raise ValueError(f"each of {name} must be on {like.device}, got {tensor.device}")


def row_major(tensor: Tensor) -> np.ndarray:
    """The elements in row-major order, in main memory: the tensor's own, if that is so."""
    array = tensor._array()
    return np.asarray(tensor.device._backend.to_host(array) if tensor.is_cuda else array, order="C")


def make_writable(tensor: Tensor) -> None:
    """Move a tensor of read-only memory to a copy, as its first write would."""
    if tensor._storage.is_read_only:
        with switched(grad=False):
            tensor._check_write(False)


def store(tensor: Tensor, data: np.ndarray) -> None:
    """Copy row-major elements, or their bytes, into a tensor, unless they are its own memory."""
    make_writable(tensor)
    array = tensor._array()
    if tensor.is_cuda:
        backend, elements = tensor.device._backend, data.reshape(-1).view(array.dtype)
        backend.copy(array, backend.from_host(elements.reshape(array.shape)))
    elif not np.may_share_memory(array, data):
        array[...] = data.reshape(-1).view(array.dtype).reshape(array.shape)
    tensor._storage.writes += 1
