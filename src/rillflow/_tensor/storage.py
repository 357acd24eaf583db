"""A tensor's memory as such, for loaders and for checks of sharing; and tensors over buffers."""

from __future__ import annotations

import os
import sys
from typing import Any, Self

import numpy as np

from rillflow._core.annotations import Device, DeviceLike, DType, Ints, Layout, Number, Tensor
from rillflow._core.checks import as_int, as_ints, check_choice, describe
from rillflow._core.dialect import qualified
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dtype import as_dtype, uint8
from rillflow._core.modes import modes, settings
from rillflow._core.spec import make_spec
from rillflow._core.tensor import assemble
from rillflow._ops.creation.data import as_tensor, from_numpy, tensor
from rillflow._ops.creation.factories import empty
from rillflow._ops.shape.views import checked_window
from rillflow._tensor import shared_memory
from rillflow._tensor.dlpack import from_dlpack, is_dlpack

_BYTE_ORDERS = ("native", "little", "big")


def _whole_memory(input: Tensor, dtype: DType) -> Tensor:
    """A vector over all of the storage that a tensor lies in."""
    spec = make_spec((input._storage.nbytes // dtype.itemsize,), dtype, input.device)
    input._storage.admit(spec, 0)
    return assemble(spec, input._storage, 0, input._versions)


class _Memory:
    """A storage as users see it: a handle on a vector that covers it."""

    _elements: Tensor

    @classmethod
    def _over(cls, elements: Tensor) -> Self:
        storage = object.__new__(cls)
        storage._elements = elements
        return storage

    @property
    def device(self) -> Device:
        """Where the memory is."""
        return self._elements.device

    def size(self) -> int:
        """The number of elements."""
        return self._elements.numel()

    __len__ = size

    def __sizeof__(self) -> int:
        return super().__sizeof__() + self.nbytes()

    def nbytes(self) -> int:
        """The number of bytes."""
        return self._elements.nbytes

    def element_size(self) -> int:
        """The bytes in one element."""
        return self._elements.itemsize

    def data_ptr(self) -> int:
        """The address of the first byte."""
        return self._elements.data_ptr()

    def tolist(self) -> list[Any]:
        """The elements as Python numbers."""
        return self._elements.tolist()

    def untyped(self) -> UntypedStorage:
        """The same memory as bytes."""
        return untyped_storage(self._elements)

    def cpu(self) -> Self:
        """This storage in main memory."""
        return self if self.device.type == "cpu" else self._over(self._elements.cpu())

    def cuda(self, device: Any = None, non_blocking: bool = False) -> Self:
        """This storage on a GPU."""
        return self._over(self._elements.cuda(device, non_blocking))

    def clone(self) -> Self:
        """A copy in memory of its own."""
        return self._over(self._elements.clone())

    def share_memory_(self) -> Self:
        """See `Tensor.share_memory_`."""
        share_memory_(self._elements)
        return self

    def is_shared(self) -> bool:
        """See `Tensor.is_shared`."""
        return is_shared(self._elements)

    def fill_(self, value: Number) -> Self:
        """Set every element to one value."""
        self._elements.fill_(value)
        return self

    def copy_(self, source: _Memory, non_blocking: bool = False) -> Self:
        """Overwrite the elements with another storage's. `non_blocking` is only a hint."""
        if len(source) != len(self):
            raise RuntimeError(f"copy_: source must have size {len(self)}, got {len(source)}")
        self._elements.copy_(source._elements)
        return self

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self._elements[index].item()
        if index.step not in (None, 1):
            raise RuntimeError(f"storage: a slice's step must be 1, got {index.step}")
        part = self._elements[index]
        if part.device._backend.has_device_memory:
            raise NotImplementedError(f"storage: one on {part.device} cannot be sliced")
        if part.is_meta or not part.numel():
            return self._over(part.clone())
        return self._over(_whole_memory(from_numpy(part.view(uint8).numpy()), part.dtype))

    def __setitem__(self, index: int | slice, value: Number) -> None:
        self._elements[index] = value

    def __repr__(self) -> str:
        return f"<{qualified(type(self).__name__)} of {self.nbytes()} bytes on {self.device}>"


class UntypedStorage(_Memory):
    """A run of bytes that tensors can lie in: so many uninitialised ones, or the ones given.

    >>> flow.zeros(3).untyped_storage().nbytes()
    12
    """

    __module__ = "rillflow"

    def __init__(self, source: int | Any = 0, *, device: DeviceLike | None = None) -> None:
        make = empty if isinstance(source, int) else tensor
        self._elements = make(source, dtype=uint8, device=device)

    @classmethod
    def from_file(
        cls, filename: str | os.PathLike[str], shared: bool = False, nbytes: int = 0
    ) -> UntypedStorage:
        """Map the first `nbytes` of a file. Writes reach the file only if it is `shared`."""
        if shared:
            with open(filename, "ab") as file:
                file.truncate(max(nbytes, file.tell()))
        if not 0 <= nbytes <= (size := os.path.getsize(filename)):
            raise RuntimeError(
                f"from_file: nbytes must be from 0 to the file's {size}, got {nbytes}"
            )
        if not nbytes:
            return cls()
        if shared:
            return cls._over(shared_memory.mapped(filename, nbytes))
        return cls._over(from_numpy(np.memmap(filename, np.uint8, "c", shape=nbytes)))

    @classmethod
    def from_buffer(
        cls,
        buffer: Any,
        byte_order: str | None = None,
        count: int = -1,
        offset: int = 0,
        *,
        dtype: DType = uint8,
    ) -> UntypedStorage:
        """A copy of a buffer of `dtype`, in "native", "little" or "big" `byte_order`."""
        if byte_order is not None or dtype.itemsize > 1:
            check_choice("from_buffer: byte_order", byte_order, _BYTE_ORDERS, RuntimeError)
        if _is_buffer(buffer) and (count == 0 or offset == memoryview(buffer).nbytes):
            return cls()
        source = frombuffer(buffer, dtype=dtype, count=count, offset=offset).view(uint8)
        if byte_order not in (None, "native", sys.byteorder):
            source = source.view(-1, dtype.to_real().itemsize).flip(1).view(-1)
        return cls._over(source.clone())


class TypedStorage(_Memory):
    """A storage whose elements have a dtype, as older programs expect from `Tensor.storage`."""

    __module__ = "rillflow"

    def __init__(
        self, source: int | Any = 0, *, dtype: DType | None = None, device: DeviceLike | None = None
    ) -> None:
        make = empty if isinstance(source, int) else tensor
        self._elements = make(source, dtype=dtype or settings.default_dtype, device=device)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._elements.dtype


class StorageType(type):
    """The class of `FloatStorage` and its kin, which make and recognise storages of a dtype."""

    dtype: DType

    def __call__(cls, source: int | Any = 0) -> TypedStorage:
        return TypedStorage(source, dtype=cls.dtype)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, TypedStorage) and instance.dtype is cls.dtype

    def from_buffer(
        cls, buffer: Any, byte_order: str | None = None, count: int = -1, offset: int = 0
    ) -> TypedStorage:
        """See `UntypedStorage.from_buffer`."""
        raw = UntypedStorage.from_buffer(buffer, byte_order, count, offset, dtype=cls.dtype)
        return TypedStorage._over(_whole_memory(raw._elements, cls.dtype))


@operator(METHOD)
def untyped_storage(input: Tensor) -> UntypedStorage:
    """All of the memory that the tensor lies in."""
    return UntypedStorage._over(_whole_memory(input, uint8))


@operator(METHOD)
def storage(input: Tensor) -> TypedStorage:
    """All of the memory that the tensor lies in, as elements of its dtype."""
    return TypedStorage._over(_whole_memory(input, input.dtype))


@operator(FLOW)
def is_storage(obj: object) -> bool:
    """Whether an object is a storage."""
    return isinstance(obj, _Memory)


@operator(METHOD)
def share_memory_(input: Tensor) -> Tensor:
    """Move the tensor's storage to memory that other processes can share with this one.

    Those are the processes that are forked from now on, and those that `multiprocessing` sends the
    tensor or a view of it to. A GPU's tensor stays as it is.
    """
    if input.is_meta:
        raise RuntimeError("a meta tensor has no memory to share")
    if input._storage.nbytes and not input.device._backend.has_device_memory:
        shared_memory.share(input._storage)
    return input


@operator(METHOD)
def is_shared(input: Tensor) -> bool:
    """Whether `share_memory_` has moved the tensor's storage, or it is a file's shared mapping."""
    return shared_memory.is_shared(input._storage)


@operator(METHOD)
def is_set_to(input: Tensor, tensor: Tensor) -> bool:
    """Whether two tensors are the very same window on one storage."""
    ours, theirs = ((x._storage, x._offset, x.shape, x.stride()) for x in (input, tensor))
    return ours == theirs


@operator(METHOD)
def set_(
    input: Tensor,
    source: Tensor | UntypedStorage | TypedStorage | None = None,
    storage_offset: int = 0,
    size: Ints | None = None,
    stride: Ints | None = None,
) -> Tensor:
    """Make the tensor a window on other memory: another tensor's, a storage's, or none."""
    if modes.grad and input.requires_grad:
        raise RuntimeError("the tensor requires gradients; give it other memory under no_grad()")
    source = input.new_empty(0) if source is None else source
    if not isinstance(source, Tensor | _Memory):
        raise TypeError(f"source must be a tensor or a storage, not {describe(source)}")
    if not isinstance(source, UntypedStorage) and source.dtype is not input.dtype:
        raise RuntimeError(f"source must be {input.dtype}, got {source.dtype}")
    if isinstance(source, Tensor) and size is None:
        input.data = source
        return input
    data = source if isinstance(source, Tensor) else source._elements
    memory = _whole_memory(data, input.dtype)
    start = as_int("storage_offset", storage_offset) + data._offset // input.itemsize
    like = memory._spec.new((len(memory) - start,) if size is None else as_ints("size", size))
    spec = checked_window(like, memory.nbytes, like.shape, stride or like.strides, start)
    input.data = memory.as_strided(spec.shape, spec.strides, start)
    return input


@operator(FLOW)
def frombuffer(
    buffer: Any, *, dtype: DType, count: int = -1, offset: int = 0, requires_grad: bool = False
) -> Tensor:
    """A vector that shares the memory of a Python buffer, from `offset` bytes on.

    >>> flow.frombuffer(bytearray([1, 2, 3]), dtype=flow.uint8, offset=1)
    tensor([2, 3], dtype=rillflow.uint8)
    """
    if not _is_buffer(buffer):
        raise ValueError(f"buffer must follow the buffer protocol, got {describe(buffer)}")
    dtype, count, offset = as_dtype(dtype), as_int("count", count), as_int("offset", offset)
    if not 0 <= offset < (length := memoryview(buffer).nbytes):
        raise ValueError(f"offset must lie within the buffer's {length} bytes, got {offset}")
    available, spare = divmod(length - offset, dtype.itemsize)
    if count < 0 and spare:
        raise ValueError(f"{length - offset} bytes are no whole number of {dtype} elements")
    if count == 0 or count > available:
        raise ValueError(f"count must be -1 or from 1 to {available}, got {count}")
    array = np.frombuffer(buffer, dtype._numpy, max(count, -1), offset)
    return from_numpy(array).requires_grad_(requires_grad)


def _is_buffer(obj: Any) -> bool:
    try:
        memoryview(obj)
    except TypeError:
        return False
    return True


@operator(FLOW)
def from_file(
    filename: str | os.PathLike[str],
    shared: bool | None = None,
    size: int = 0,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool | None = False,
) -> Tensor:
    """A vector of `size` elements mapped from a file, which sees its writes if it is `shared`."""
    vector = empty(0, dtype=dtype, layout=layout, device=device or "cpu")
    if pin_memory or vector.device.type != "cpu" or vector.layout is not Layout.strided:
        raise RuntimeError("a file can only be mapped as a dense, unpinned tensor on the CPU")
    nbytes = as_int("size", size) * vector.itemsize
    mapped = set_(vector, UntypedStorage.from_file(filename, bool(shared), nbytes))
    return mapped.requires_grad_(requires_grad)


@operator(FLOW)
def asarray(
    obj: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike | None = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """Like `as_tensor`, and for storages, buffers and DLPack. `copy` demands or forbids a copy."""
    if isinstance(obj, Tensor | np.ndarray):
        source = as_tensor(obj)
    elif isinstance(obj, _Memory):
        source = obj._elements.view(dtype or obj._elements.dtype)
    elif is_dlpack(obj):
        source = from_dlpack(obj)
    elif hasattr(obj, "__cuda_array_interface__"):
        source = as_tensor(obj)
    elif _is_buffer(obj) and not isinstance(obj, np.generic):
        source = frombuffer(obj, dtype=dtype or settings.default_dtype)
    elif copy is False:
        raise ValueError(f"copy is False, but {describe(obj)} has no memory to share")
    else:
        source, copy = tensor(obj, dtype=dtype, device=device), None
    result = source.to(device, dtype, copy=bool(copy))
    if copy is False and result is not source:
        raise ValueError(
            f"copy is False, but {source.dtype} on '{source.device}' must be converted"
        )
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.requires_grad_() if requires_grad else result.detach()
