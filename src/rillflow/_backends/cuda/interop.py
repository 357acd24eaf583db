"""Sharing a GPU's memory with other libraries, which queue their work on streams of their own.

DLPack and the CUDA array interface name a stream by the driver's handle, and the default one by 1.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rillflow._backends.cuda import gpus
from rillflow._backends.cuda.memory import DeviceArray, Foreign
from rillflow._backends.cuda.runtime import cupy
from rillflow._core.annotations import DType, Shape, Tensor
from rillflow._core.dtype import from_numpy_dtype
from rillflow._core.spec import dense_strides, make_spec
from rillflow._core.storage import Storage
from rillflow._core.tensor import assemble

_DEFAULT_STREAM = 1


def stream_number(gpu: gpus.Gpu) -> int:
    """The current stream."""
    return gpu._backend.enter().handle or _DEFAULT_STREAM


@contextlib.contextmanager
def _event() -> Iterator[int]:
    runtime = cupy().cuda.runtime
    event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
    try:
        yield event
    finally:
        runtime.eventDestroy(event)  # The driver keeps it while a stream waits for it.


def order_streams(first: int, then: int) -> None:
    """Have a stream of the current GPU wait for the work that another has so far."""
    if first != then:
        first, then = (0 if x == _DEFAULT_STREAM else x for x in (first, then))
        with _event() as event:
            cupy().cuda.runtime.eventRecord(event, first)
            cupy().cuda.runtime.streamWaitEvent(then, event)


def exported_array(tensor: Tensor) -> DeviceArray:
    """Its array, at an address that lasts. A private layout is rewritten on the current stream."""
    tensor._storage.export()
    array: Any = tensor._array()
    return array


def shared_tensor(
    gpu: gpus.Gpu, address: int, shape: Shape, dtype: DType, strides: Shape, base: Foreign
) -> Tensor:
    """A tensor in another library's memory. Strides count bytes."""
    size, is_empty = dtype.itemsize, 0 in shape
    steps = [step for n, step in zip(shape, strides, strict=True) if n > 1]
    if not is_empty and (address % size or any(step < 0 or step % size for step in steps)):
        raise ValueError(
            "to be shared, an array must be aligned, with strides that are whole, non-negative"
            f" numbers of elements; got {dtype} at {address:#x} with strides {strides} in bytes"
        )
    spec = make_spec(
        shape, dtype, gpu, None if is_empty else tuple(abs(n) // size for n in strides)
    )
    whole = spec if spec.is_dense else spec.new((spec.span // size,))
    start = 0 if is_empty else address
    array: Any = DeviceArray(start, whole.shape, dtype._numpy, whole.byte_strides, base)
    return assemble(spec, Storage(array, whole, exported=True), 0, [0])


def array_interface(tensor: Tensor) -> dict[str, Any]:
    array, gpu = exported_array(tensor), gpus.find(tensor.device.index)
    return {
        "version": 3,
        "shape": tensor._spec.shape,
        "typestr": array.dtype.str,
        "strides": None if tensor._spec.is_contiguous else tensor._spec.byte_strides,
        "data": (array.address, tensor._storage.is_read_only),
        "stream": stream_number(gpu),
    }


def from_array_interface(source: Any) -> Tensor:
    described = source.__cuda_array_interface__
    (address, is_read_only), shape = described["data"], tuple(described["shape"])
    kind = np.dtype(described["typestr"])
    if described.get("mask") is not None or not kind.isnative:
        raise TypeError("an array on a GPU must have native byte order and no mask")
    dtype, gpu = from_numpy_dtype(kind), gpus.find(None)
    dense = (dtype.itemsize * n for n in dense_strides(shape, range(len(shape))))
    if 0 not in shape:
        gpu._backend.enter()
        place = cupy().cuda.runtime.pointerGetAttributes(address)
        if not place.type:
            raise ValueError(f"__cuda_array_interface__ names {address:#x}, which is on no GPU")
        gpu = gpus.find(place.device)
    if (stream := described.get("stream")) is not None:
        order_streams(stream, stream_number(gpu))
    strides = tuple(described.get("strides") or dense)
    return shared_tensor(gpu, address, shape, dtype, strides, Foreign(source, bool(is_read_only)))
