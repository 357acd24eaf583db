"""Writing checkpoints."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
from collections import OrderedDict
from types import FunctionType
from typing import IO, Any, NamedTuple

from rillflow._core.annotations import Device, DType, Layout, MemoryFormat, Size, Tensor
from rillflow._core.dialect import ModuleName
from rillflow._core.dispatch.overrides import DisableTorchFunction
from rillflow._core.dtype import uint8
from rillflow._distributed.placement import Placement
from rillflow._ops.pointwise.complex_numbers import CallablePart
from rillflow._ops.random.generator import Generator
from rillflow._tensor.pickling import state_of
from rillflow._tensor.sparse import stored_form
from rillflow._tensor.storage import TypedStorage, UntypedStorage
from rillflow.nn.parameter import Parameter
from rillflow.serialization import _archive, _format, _legacy
from rillflow.serialization._atomic import replacing
from rillflow.serialization._ranks import save_on
from rillflow.serialization._records import Record
from rillflow.serialization._version import Version


class _Global(NamedTuple):
    """A name that the pickle refers to without our importing it, such as one in PyTorch."""

    module: str
    name: str

    def __call__(self) -> None:
        """Never called; the pickler only insists that it could be."""


class _Pickler(pickle._Pickler):
    """The Python pickler, since the C one can name only globals that it can import."""

    def __init__(self, file: IO[bytes], protocol: int, zipped: bool) -> None:
        super().__init__(file, protocol)
        self.records: dict[Record, str] = {}
        self._suffix = () if zipped else (None,)  # The legacy format once had views of storages.

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if isinstance(obj, DType | MemoryFormat):
            obj = _Global("torch", repr(obj).partition(".")[2])
        elif isinstance(obj, ModuleName | Version):
            obj = str(obj)  # So that a default load takes it, here and in PyTorch.
        elif isinstance(obj, type | FunctionType) and isinstance(obj.__module__, ModuleName):
            obj = _Global(obj.__module__.own, obj.__qualname__)  # It opens in every dialect.
        if isinstance(obj, _Global):
            self.write(pickle.GLOBAL + f"{obj.module}\n{obj.name}\n".encode())  # type: ignore[attr-defined]
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc]

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, TypedStorage | UntypedStorage):
            obj = _record_of(obj._elements)
        if not isinstance(obj, Record):
            return None
        key = self.records.setdefault(obj, str(len(self.records)))
        kind = _Global("torch", _format.STORAGE_NAMES[obj.dtype])
        return "storage", kind, key, str(obj.storage.spec.device), obj.numel, *self._suffix

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Size):
            return _Global("torch", "Size"), (tuple(obj),)
        if isinstance(obj, Device) and not isinstance(obj, Placement):
            return _Global("torch", "device"), (str(obj),)
        if type(obj) is Generator and obj._has_twister():  # Then PyTorch can go on with it.
            return _Global("torch._C", "Generator"), (obj.device,), obj.__getstate__()
        if isinstance(obj, Layout):
            return _Global("torch.serialization", "_get_layout"), (f"torch.{obj.name}",)
        if isinstance(obj, Tensor) and hasattr(obj, "device_mesh") and obj.is_global:
            return NotImplemented  # A DTensor stores its shard and its layout.
        return _reduced(obj) if isinstance(obj, Tensor) else NotImplemented


def _record_of(tensor: Tensor) -> Record:
    return Record(tensor._storage, tensor.dtype if tensor.dtype in _format.STORAGE_NAMES else uint8)


def _rebuilder(name: str) -> _Global:
    return _Global("torch._utils", f"_rebuild_{name}")


def _reduced_plain(tensor: Tensor) -> tuple[_Global, tuple[Any, ...]]:
    """The call that rebuilds a tensor, apart from its class and its attributes."""
    if tensor.layout is not Layout.strided:
        return _rebuilder("sparse_tensor"), stored_form(tensor)
    if tensor._spec.kind in ("batched", "dual"):
        return _reduced_plain(tensor._spec.to_plain(tensor))
    if tensor.is_global:
        raise RuntimeError(
            "save: global tensors need global_dst_rank, and must be in dicts, lists or tuples;"
            " distributed.checkpoint.save writes them in shards"
        )
    geometry = tuple(tensor.shape), tensor.stride(), tensor.requires_grad
    if tensor.is_meta:
        return _rebuilder("meta_tensor_no_storage"), (tensor.dtype, *geometry)
    record = _record_of(tensor)
    arguments: tuple[Any, ...] = record, tensor.storage_offset(), *geometry, OrderedDict()
    if tensor.dtype in _format.STORAGE_NAMES:
        return _rebuilder("tensor_v2"), arguments
    return _rebuilder("tensor_v3"), (*arguments, tensor.dtype)


def _reduced(tensor: Tensor) -> tuple[_Global, tuple[Any, ...]]:
    tensor = tensor() if type(tensor) is CallablePart else tensor
    state = state_of(tensor) or {}
    if type(tensor) is Parameter:
        parts: tuple[Any, ...] = tensor.data, tensor.requires_grad, OrderedDict()
        if state:
            return _rebuilder("parameter_with_state"), (*parts, state)
        return _rebuilder("parameter"), parts
    with DisableTorchFunction():
        rebuild, arguments = _reduced_plain(tensor)
    if type(tensor) is Tensor and not state:
        return rebuild, arguments
    kind = _Global("torch", "Tensor") if type(tensor) is Tensor else type(tensor)
    return _Global("torch._tensor", "_rebuild_from_type_v2"), (rebuild, kind, arguments, state)


@_format.f_also_called("path_or_buffer", "path")
def save(
    obj: Any,
    f: str | os.PathLike[str] | IO[bytes],
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    *,
    global_dst_rank: int | None = None,
    save_as_external_data: bool = False,
) -> None:
    """Write any picklable object, tensors included, to a path or a binary file.

    Tensors that share memory still do when they are loaded. A path gets its new contents only once
    they are complete, so a failure leaves the old file whole. `torch.load` reads the result.
    Without `_use_new_zipfile_serialization` it is in the format of PyTorch before 1.6, with no
    checksums.

    Global tensors need `global_dst_rank`: all ranks call, and that one writes their whole values.
    OneFlow's `save_as_external_data` is refused, since a folder cannot be replaced in one step.

    >>> import io
    >>> file = io.BytesIO()
    >>> flow.save({"step": 3, "weights": flow.ones(2)}, file)
    >>> flow.load(io.BytesIO(file.getvalue()))
    {'step': 3, 'weights': tensor([1., 1.])}
    """
    if isinstance(pickle_module, int):  # OneFlow's third and fourth arguments.
        global_dst_rank, pickle_module = pickle_module, None
    if pickle_module is None:
        pickle_module = pickle
        if isinstance(pickle_protocol, bool):
            save_as_external_data, pickle_protocol = pickle_protocol, 2
    if save_as_external_data:
        raise NotImplementedError(
            "save: save_as_external_data must be False, since a folder cannot be replaced in one"
            " step. Without it `save` writes one file, which can be of any size"
        )
    if global_dst_rank is not None:
        options = pickle_module, pickle_protocol, _use_new_zipfile_serialization
        return save_on(global_dst_rank, obj, lambda local: save(local, f, *options))
    is_binary_file = hasattr(f, "write") and not isinstance(f, io.TextIOBase)
    if not isinstance(f, str | os.PathLike) and not is_binary_file:
        raise TypeError(f"save: f must be a path or a binary file, not {type(f).__name__}")
    _format.check_pickle_module("save", pickle_module)
    if pickle_protocol == 0:  # It turns a storage's id into text, which no reader takes.
        raise ValueError("save: pickle_protocol must be at least 1, got 0")
    if isinstance(f, str | os.PathLike) and not os.path.isdir(folder := os.path.dirname(f) or "."):
        raise RuntimeError(f"save: the folder {folder} does not exist")
    description = io.BytesIO()
    pickler = _Pickler(description, pickle_protocol, _use_new_zipfile_serialization)
    pickler.dump(obj)
    write = _archive.write if _use_new_zipfile_serialization else _legacy.write
    records = {key: record for record, key in pickler.records.items()}
    with replacing(f) if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f) as file:
        write(file, description.getvalue(), records)
