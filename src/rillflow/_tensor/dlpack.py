"""Sharing memory with other libraries through DLPack and the CUDA array interface.

NumPy makes and reads the capsules. It knows neither bfloat16 nor float8, so those pass through
it as unsigned integers of their width, and the capsule's type code is rewritten. A GPU's memory
passes as if it were main memory, which NumPy does not read, and the capsule's device is rewritten.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from rillflow import _lazy
from rillflow._backends.cuda import gpus
from rillflow._core.annotations import DeviceLike, DType, Tensor
from rillflow._core.checks import as_int, describe
from rillflow._core.dispatch.operator import FLOW, METHOD, PROPERTY, operator
from rillflow._core.dtype import (
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    from_numpy_dtype,
    uint8,
    uint16,
)
from rillflow._core.modes import modes
from rillflow._ops.creation.data import FOREIGN_ARRAYS, elements, from_numpy

_UNSIGNED = 1
_CODES = {bfloat16: 4, float8_e4m3fn: 10, float8_e5m2: 12}
_CPU, _CUDA, _MANAGED = 1, 2, 13  # Types of devices.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}  # In each kind of capsule's struct.
_DEVICE_OFFSET, _CODE_OFFSET = 8, 20  # In the tensor.
_FLAGS_OFFSET, _READ_ONLY = 24, 1  # Only the versioned kind has flags.
_NO_ORDERING = -1


def _cuda() -> Any:
    return _lazy.module("rillflow._backends.cuda.interop")


def _is_capsule(obj: object) -> bool:
    return type(obj).__name__ == "PyCapsule"


def is_dlpack(obj: object) -> bool:
    return _is_capsule(obj) or hasattr(obj, "__dlpack__")


def _contents(capsule: object) -> tuple[bytes, int]:
    """The kind of an unused capsule, and the address of its struct."""

    def ask(function: str, result: Any, name: bytes) -> Any:
        prototype = ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)
        return prototype((function, ctypes.pythonapi))(capsule, name)

    for name in _TENSOR_OFFSETS:
        if ask("PyCapsule_IsValid", ctypes.c_int, name):
            return name, ask("PyCapsule_GetPointer", ctypes.c_void_p, name)
    raise RuntimeError("the capsule is not DLPack's, or was used already; each serves once")


def _type_code(capsule: object) -> ctypes.c_uint8:
    """The field that says what kind of numbers a capsule holds."""
    kind, address = _contents(capsule)
    return ctypes.c_uint8.from_address(address + _TENSOR_OFFSETS[kind] + _CODE_OFFSET)


def _device(capsule: object) -> Any:
    """The fields that give its device's type and number."""
    kind, address = _contents(capsule)
    return (ctypes.c_int32 * 2).from_address(address + _TENSOR_OFFSETS[kind] + _DEVICE_OFFSET)


def _is_read_only(capsule: object) -> bool:
    kind, address = _contents(capsule)
    flags = ctypes.c_uint64.from_address(address + _FLAGS_OFFSET)
    return kind == b"dltensor_versioned" and bool(flags.value & _READ_ONLY)


class _Addresses:
    """A GPU's array as NumPy takes it. What is made of this must never be read, or printed."""

    def __init__(self, tensor: Tensor) -> None:
        self._owner = array = _cuda().exported_array(tensor)
        self.__array_interface__ = {
            "version": 3,
            "shape": tensor._spec.shape,
            "typestr": f"=u{array.itemsize}" if tensor.dtype in _CODES else array.dtype.str,
            "strides": tensor._spec.byte_strides,
            "data": (array.address or 1, tensor._storage.is_read_only),  # NumPy refuses a null.
        }


def _check_shareable(input: Tensor, error: type[Exception]) -> None:
    if input._spec.kind is not None or modes.tracer is not None:
        raise error("on a GPU, only a dense, local tensor outside a graph can share its memory")
    if modes.on_graph_break is not None:
        modes.on_graph_break()


def _gpu_capsule(
    input: Tensor,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """The consumer's `stream` waits for the current one."""
    _check_shareable(input, BufferError)
    if dl_device is not None and tuple(dl_device) != (_CUDA, input.device.index):
        if dl_device[0] != _CPU or copy is False:
            raise BufferError(f"a tensor on {input.device} cannot be shared on device {dl_device}")
        return __dlpack__(input.cpu(), max_version=max_version)
    if stream is not None and as_int("stream", stream) < 1 and stream != _NO_ORDERING:
        raise ValueError(f"stream must be a handle, 1 for the default one, or -1; got {stream}")
    source = _Addresses(input.clone() if copy else input)
    capsule = np.asarray(source).__dlpack__(max_version=max_version)
    _device(capsule)[:] = _CUDA, input.device.index
    if not input.numel():
        kind, address = _contents(capsule)
        ctypes.c_void_p.from_address(address + _TENSOR_OFFSETS[kind]).value = None
    if input.dtype in _CODES:
        _type_code(capsule).value = _CODES[input.dtype]
    if stream != _NO_ORDERING:
        _cuda().order_streams(_cuda().stream_number(input.device), stream or 1)
    return capsule


@operator(METHOD, planned=False)
def __dlpack__(input: Tensor, **options: Any) -> Any:
    if input.requires_grad:
        raise BufferError("a tensor that requires gradients cannot be exported; use .detach()")
    if input.is_cuda:
        return _gpu_capsule(input, **options)
    if input.dtype not in _CODES:
        return input.numpy().__dlpack__(**options)
    capsule = input.view(uint8 if input.itemsize == 1 else uint16).numpy().__dlpack__(**options)
    _type_code(capsule).value = _CODES[input.dtype]
    return capsule


@operator(METHOD)
def __dlpack_device__(input: Tensor) -> tuple[int, int]:
    if input.is_cuda:
        _check_shareable(input, BufferError)
        return _CUDA, input.get_device()
    return elements(input).__dlpack_device__()


@operator(PROPERTY, planned=False)
def __cuda_array_interface__(input: Tensor) -> dict[str, Any]:
    if not input.is_cuda:
        raise AttributeError("only a tensor on a GPU has __cuda_array_interface__")
    _check_shareable(input, AttributeError)
    if input.requires_grad:
        raise RuntimeError("a tensor that requires gradients cannot be exported; use .detach()")
    if input.dtype in _CODES:
        raise AttributeError(f"the interface has no name for {input.dtype}; use DLPack")
    return _cuda().array_interface(input)


FOREIGN_ARRAYS["__cuda_array_interface__"] = lambda source: _cuda().from_array_interface(source)


@operator(FLOW)
def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule of the tensor's memory. It can be used once, and orders no streams."""
    return __dlpack__(tensor.detach(), **({"stream": _NO_ORDERING} if tensor.is_cuda else {}))


class _Exporter:
    """A bare capsule, as the kind of object that NumPy imports."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: object) -> object:
        return self._capsule


class _Writable:
    """An imported array's memory. NumPy also forbids writes that the exporter did not."""

    def __init__(self, array: np.ndarray) -> None:
        self._owner = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def _capsule_of(source: Any) -> object:
    if _is_capsule(source):
        return source
    kind, index = source.__dlpack_device__() if hasattr(source, "__dlpack_device__") else (_CPU, 0)
    ours = {"stream": _cuda().stream_number(gpus.find(index))} if kind in (_CUDA, _MANAGED) else {}
    try:
        return source.__dlpack__(max_version=(1, 0), **ours)
    except TypeError:  # An exporter from before the protocol had versions.
        return source.__dlpack__(**ours)


def _from_gpu_capsule(capsule: object, disguised: DType | None, read_only: bool) -> Tensor:
    place = _device(capsule)
    gpu, true_place = gpus.find(place[1]), place[:]
    place[:] = _CPU, 0
    try:
        facts = _facts(np.from_dlpack(_Exporter(capsule)))  # type: ignore[arg-type]
    finally:
        place[:] = true_place
    owner, address, shape, dtype, strides = facts
    base = _cuda().Foreign(owner, read_only)
    return _cuda().shared_tensor(
        gpu, address, shape, disguised or from_numpy_dtype(dtype), strides, base
    )


def _facts(array: np.ndarray) -> tuple[Any, ...]:
    """All that is kept of NumPy's array over a GPU's memory. Its base calls the deleter."""
    return array.base, array.ctypes.data, array.shape, array.dtype, array.strides


@operator(FLOW)
def from_dlpack(
    ext_tensor: Any, *, device: DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor that shares the memory of any object, or capsule, that follows DLPack.

    On a GPU, the current stream waits for the work that the object's library has queued.

    >>> flow.from_dlpack(np.arange(2))
    tensor([0, 1])
    """
    if not is_dlpack(ext_tensor):
        raise TypeError(f"expected an object with __dlpack__, got {describe(ext_tensor)}")
    capsule = _capsule_of(ext_tensor)
    code, read_only = _type_code(capsule), _is_read_only(capsule)
    disguised = next((dtype for dtype, known in _CODES.items() if known == code.value), None)
    if disguised is not None:
        code.value = _UNSIGNED
    if _device(capsule)[0] in (_CUDA, _MANAGED):
        return _from_gpu_capsule(capsule, disguised, read_only).to(device, copy=bool(copy))
    array = np.from_dlpack(_Exporter(capsule))  # type: ignore[arg-type]
    if not (read_only or array.flags.writeable):
        array = np.asarray(_Writable(array))
    shared = from_numpy(array if disguised is None else array.view(disguised._numpy))
    return shared.to(device, copy=bool(copy))
