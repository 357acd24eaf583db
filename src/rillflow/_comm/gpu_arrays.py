"""Collectives on a GPU's arrays, in any layout, as work of the current stream.

They go over NCCL where the ranks agree on that, and otherwise through main memory.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from rillflow._backends.cuda.gpus import Gpu
from rillflow._backends.cuda.memory import DeviceArray
from rillflow._comm import world
from rillflow._comm.communicator import Communicator, describe_array
from rillflow._comm.nccl import library
from rillflow._comm.nccl.agreement import agreed
from rillflow._comm.nccl.communicator import NcclCommunicator
from rillflow._comm.nccl.library import functions as nccl
from rillflow._core.dispatch.operator import FLOW, NAMESPACES
from rillflow._core.dtype import from_numpy_dtype
from rillflow._core.modes import switched
from rillflow._core.spec import dense_strides, make_spec
from rillflow._core.tensor import Tensor, adopt

Array: TypeAlias = Any

_TYPES = {
    "int8": library.ncclInt8, "uint8": library.ncclUint8, "bool": library.ncclUint8,
    "int32": library.ncclInt32, "uint32": library.ncclUint32, "int64": library.ncclInt64,
    "uint64": library.ncclUint64, "float16": library.ncclFloat16, "bfloat16": library.ncclBfloat16,
    "float32": library.ncclFloat32, "float64": library.ncclFloat64,
    "complex64": library.ncclFloat32, "complex128": library.ncclFloat64,
}  # fmt: skip
_SUMS = {"SUM": library.ncclSum, "AVG": library.ncclAvg}
_ORDER = {"MAX": library.ncclMax, "MIN": library.ncclMin}
_INTEGRAL = {"SUM": library.ncclSum, "PROD": library.ncclProd, **_ORDER}
_OPS = {
    "b": {"SUM": library.ncclMax, "PROD": library.ncclMin, **_ORDER},
    "i": _INTEGRAL,
    "u": _INTEGRAL,
    "c": _SUMS,
}
_FLOAT_OPS = {**_SUMS, "PROD": library.ncclProd}  # NCCL's extremes may drop a NaN.
_COMBINE = {
    "SUM": "add", "AVG": "add", "PROD": "mul", "MIN": "minimum", "MAX": "maximum",
    "BAND": "bitwise_and", "BOR": "bitwise_or", "BXOR": "bitwise_xor",
}  # fmt: skip


def _seconds(group: Communicator) -> float:
    return group.timeout or world.timeout()


def _is_row_major(array: Array) -> bool:
    steps = zip(array.shape, array.strides, dense_strides(array.shape, range(len(array.shape))))  # noqa: B905
    return not array.nbytes or all(n == 1 or a == b * array.itemsize for n, a, b in steps)


def _room(gpu: Gpu, array: Array) -> DeviceArray:
    """The array if it is row-major, or else new memory that is."""
    return array if _is_row_major(array) else gpu._backend.empty(array.shape, array.dtype)


def _put(gpu: Gpu, target: Array, source: Array) -> Array:
    if target is not source:
        gpu._backend.copy(target, source)
    return target


def _packed(gpu: Gpu, array: Array) -> DeviceArray:
    return _put(gpu, _room(gpu, array), array)


def _download(gpu: Gpu, array: Array) -> np.ndarray:
    return np.asarray(gpu._backend.to_host(_packed(gpu, array)), order="C")


def _upload(gpu: Gpu, target: Array, data: np.ndarray) -> None:
    elements = data.reshape(-1).view(target.dtype).reshape(target.shape)
    gpu._backend.copy(target, gpu._backend.from_host(elements))


def tensor_of(gpu: Gpu, array: Array) -> Tensor:
    """For reading only."""
    return adopt(array, make_spec(array.shape, from_numpy_dtype(array.dtype), gpu))


def combine(gpu: Gpu, target: Array, terms: Sequence[Array], op: str) -> None:
    """Reduce the ranks' terms in their order. Half precision is rounded once."""
    with switched(tracer=None, queue=None):
        first, *others = (tensor_of(gpu, x) for x in terms)
        total = functools.reduce(NAMESPACES[FLOW][_COMBINE[op]], others, first._upcast())
        total = total / len(terms) if op == "AVG" else total
        gpu._backend.copy(target, total.to(first.dtype)._array())


def _swap(
    communicator: NcclCommunicator,
    group: Communicator,
    name: str,
    outgoing: Sequence[Array | None],
    incoming: Sequence[Array | None],
) -> None:
    """All arrays are row-major, and none that is read overlaps one that is written."""
    with communicator.queuing(name, _seconds(group)) as stream:
        for peer, pair in enumerate(zip(outgoing, incoming, strict=True)):
            for call, x in zip((nccl.ncclSend, nccl.ncclRecv), pair, strict=True):
                if x is not None and x.nbytes:
                    call(x.address, x.nbytes, library.ncclUint8, peer, communicator.handle, stream)


def _codes(dtype: np.dtype, op: str) -> tuple[int, int] | None:
    codes: Any = _TYPES.get(dtype.name), _OPS.get(dtype.kind, _FLOAT_OPS).get(op)
    return None if None in codes else codes


def reduce(
    group: Communicator,
    gpu: Gpu,
    arrays: Sequence[Array],
    op: str,
    root: int | None,
    name: str,
) -> None:
    """Reduce arrays of one dtype in place, on all ranks if `root` is None."""
    where = "" if root is None else f" to {group.ranks[root]}"
    details = f"{op} of {', '.join(map(describe_array, arrays))}{where}"
    receives = root in (None, group.position)
    with agreed(group, gpu, name, details) as communicator:
        if communicator is None and len(group.ranks) > 1:
            copies = [_download(gpu, x) for x in arrays]
            group.reduce(*copies, op=op, root=root, name=name)
            for array, copy in zip(arrays, copies, strict=True) if receives else ():
                _upload(gpu, array, copy)
        if communicator is None:
            return
        packed = [_packed(gpu, x) for x in arrays]
        if (codes := _codes(arrays[0].dtype, op)) is None:
            for x in packed:
                _gather_and_combine(communicator, group, gpu, x, op, root, name)
        else:
            call, to = (nccl.ncclAllReduce, ()) if root is None else (nccl.ncclReduce, (root,))
            with communicator.queuing(name, _seconds(group)) as stream:
                for x in (x for x in packed if x.nbytes):
                    count = x.nbytes // x.itemsize * (1 + (x.dtype.kind == "c"))
                    call(x.address, x.address, count, *codes, *to, communicator.handle, stream)
        for array, x in zip(arrays, packed, strict=True) if receives else ():
            _put(gpu, array, x)


def _gather_and_combine(
    communicator: NcclCommunicator,
    group: Communicator,
    gpu: Gpu,
    array: Array,
    op: str,
    root: int | None,
    name: str,
) -> None:
    """For the reductions that NCCL lacks."""
    positions, receives = range(len(group.ranks)), root in (None, group.position)
    terms = [gpu._backend.empty(array.shape, array.dtype) if receives else None for _ in positions]
    outgoing = [array if root in (None, i) else None for i in positions]
    _swap(communicator, group, name, outgoing, terms)
    if receives:
        combine(gpu, array, terms, op)


def broadcast(group: Communicator, gpu: Gpu, array: Array, root: int, name: str) -> None:
    details, sends = f"of {describe_array(array)} from {group.ranks[root]}", root == group.position
    with agreed(group, gpu, name, details) as communicator:
        if communicator is None and len(group.ranks) > 1:
            copy = _download(gpu, array) if sends else np.empty(array.shape, array.dtype)
            group.broadcast(copy, root, name)
            if not sends:
                _upload(gpu, array, copy)
        elif communicator is not None and array.nbytes:
            x = _packed(gpu, array) if sends else _room(gpu, array)
            elements = x.address, x.address, x.nbytes, library.ncclUint8
            with communicator.queuing(name, _seconds(group)) as stream:
                nccl.ncclBroadcast(*elements, root, communicator.handle, stream)
            if not sends:
                _put(gpu, array, x)


def all_to_all(
    group: Communicator,
    gpu: Gpu,
    name: str,
    outgoing: Sequence[Array | None],
    incoming: Sequence[Array | None],
    details: str,
) -> None:
    """Send each rank an array, and fill one from each. They may overlap."""
    backend = gpu._backend
    sizes = [[0 if x is None else x.nbytes for x in arrays] for arrays in (outgoing, incoming)]
    distinct = {id(x): x for x in outgoing if x is not None}
    with agreed(group, gpu, name, details, sizes) as communicator:
        if communicator is None and len(group.ranks) > 1:
            copies = {key: _download(gpu, x) for key, x in distinct.items()}
            sent = [copies.get(id(x)) for x in outgoing]
            parts = group.all_to_all(name, sent, sizes[1], details, compares_sizes=False)
            for target, part in zip(incoming, parts, strict=True):
                if target is not None:
                    _upload(gpu, target, part)
            return
        rooms = [None if x is None else _room(gpu, x) for x in incoming]
        for key, x in distinct.items():
            is_spoiled = any(y is not None and backend.may_overlap(x, y) for y in rooms)
            copy = backend.empty(x.shape, x.dtype) if is_spoiled else _room(gpu, x)
            distinct[key] = _put(gpu, copy, x)
        sources = [distinct.get(id(x)) for x in outgoing]
        if communicator is not None:
            _swap(communicator, group, name, sources, rooms)
        elif (own := rooms[0]) is not None and own.nbytes:
            backend.copy(own, backend.window(sources[0], own.shape, own.dtype, 0, own.strides))
        for target, room in zip(incoming, rooms, strict=True):
            _put(gpu, target, room)
