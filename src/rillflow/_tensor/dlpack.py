"""Sharing memory with other libraries through DLPack.

NumPy makes and reads the capsules. It knows neither bfloat16 nor float8, so those pass through
it as unsigned integers of their width, and the capsule's type code is rewritten.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from rillflow._core.annotations import DeviceLike, Tensor
from rillflow._core.checks import describe
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dtype import bfloat16, float8_e4m3fn, float8_e5m2, uint8, uint16
from rillflow._ops.creation.data import elements, from_numpy

_UNSIGNED = 1
_CODES = {bfloat16: 4, float8_e4m3fn: 10, float8_e5m2: 12}
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # In each kind of capsule's struct.
_FLAGS_OFFSET, _READ_ONLY = 24, 1  # Only the versioned kind has flags.


def _is_capsule(obj: object) -> bool:
    return type(obj).__name__ == "PyCapsule"


def is_dlpack(obj: object) -> bool:
    return _is_capsule(obj) or hasattr(obj, "__dlpack__")


def _contents(capsule: object) -> tuple[bytes, int]:
    """The kind of an unused capsule, and the address of its struct."""

    def ask(function: str, result: Any, name: bytes) -> Any:
        prototype = ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)
        return prototype((function, ctypes.pythonapi))(capsule, name)

    for name in _CODE_OFFSETS:
        if ask("PyCapsule_IsValid", ctypes.c_int, name):
            return name, ask("PyCapsule_GetPointer", ctypes.c_void_p, name)
    raise RuntimeError("the capsule is not DLPack's, or was used already; each serves once")


def _type_code(capsule: object) -> ctypes.c_uint8:
    """The field that says what kind of numbers a capsule holds."""
    kind, address = _contents(capsule)
    return ctypes.c_uint8.from_address(address + _CODE_OFFSETS[kind])


def _is_read_only(capsule: object) -> bool:
    kind, address = _contents(capsule)
    flags = ctypes.c_uint64.from_address(address + _FLAGS_OFFSET)
    return kind == b"dltensor_versioned" and bool(flags.value & _READ_ONLY)


@operator(METHOD)
def __dlpack__(input: Tensor, **options: Any) -> Any:
    if input.requires_grad:
        raise BufferError("a tensor that requires gradients cannot be exported; use .detach()")
    if input.device._backend.has_device_memory:
        raise BufferError(f"a tensor on {input.device} cannot be exported; use .cpu()")
    if input.dtype not in _CODES:
        return input.numpy().__dlpack__(**options)
    capsule = input.view(uint8 if input.itemsize == 1 else uint16).numpy().__dlpack__(**options)
    _type_code(capsule).value = _CODES[input.dtype]
    return capsule


@operator(METHOD)
def __dlpack_device__(input: Tensor) -> tuple[int, int]:
    if input.device._backend.has_device_memory:
        return 2, input.device.index
    return elements(input).__dlpack_device__()


@operator(FLOW)
def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule of the tensor's memory. It can be used once."""
    return __dlpack__(tensor.detach())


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
    try:
        return source.__dlpack__(max_version=(1, 0))
    except TypeError:  # An exporter from before the protocol had versions.
        return source.__dlpack__()


@operator(FLOW)
def from_dlpack(
    ext_tensor: Any, *, device: DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor that shares the memory of any object, or capsule, that follows DLPack.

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
    array = np.from_dlpack(_Exporter(capsule))  # type: ignore[arg-type]
    if not (read_only or array.flags.writeable):
        array = np.asarray(_Writable(array))
    shared = from_numpy(array if disguised is None else array.view(disguised._numpy))
    return shared.to(device, copy=bool(copy))
