"""The functions that rebuild tensors, under the names that PyTorch's checkpoints use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from rillflow._core import dtype as dtypes
from rillflow._core.annotations import (
    Device,
    DType,
    Layout,
    MemoryFormat,
    Shape,
    Size,
    Spec,
    Tensor,
)
from rillflow._core.device import META
from rillflow._core.spec import make_spec
from rillflow._core.tensor import assemble, make_leaf, shape_only
from rillflow._distributed.placement import Placement
from rillflow._ops.shape.views import check_strides, checked_window
from rillflow._tensor.pickling import set_state
from rillflow._tensor.sparse import from_stored_form
from rillflow._tensor.storage import TypedStorage
from rillflow.nn.parameter import Parameter
from rillflow.serialization._format import STORAGE_NAMES, Damaged, Unreadable, check_counts


@functools.lru_cache(maxsize=256)  # A model repeats a few shapes many times.
def _window(whole: Spec, dtype: DType | None, size: Shape, stride: Shape, offset: int) -> Spec:
    like = make_spec((), dtypes.as_dtype(dtype or whole.dtype), whole.device)
    return checked_window(like, whole.numel * whole.dtype.itemsize, size, stride, offset)


def _tensor(
    storage: TypedStorage,
    offset: int,
    size: Any,
    stride: Any,
    requires_grad: bool = False,
    hooks: Any = None,
    metadata: Any = None,
    dtype: DType | None = None,
) -> Tensor:
    if not isinstance(storage, TypedStorage):
        raise Damaged(f"a tensor lies in a {type(storage).__name__}, not in a storage")
    check_counts("a tensor's offset, sizes and strides", [offset, *size, *stride])
    whole, pending = storage._elements, metadata or {}
    # PyTorch stores these two lazily. They apply to the storage, since a view can be far larger.
    whole = whole.conj() if pending.get("conj") else whole
    whole = -whole if pending.get("neg") else whole
    spec = _window(whole._spec, dtype, tuple(size), tuple(stride), offset)
    tensor: Tensor = assemble(spec, whole._storage, offset * spec.dtype.itemsize, whole._versions)
    return tensor if requires_grad is False else tensor.requires_grad_(requires_grad)


def _untyped_tensor(
    storage: TypedStorage,
    offset: int,
    size: Any,
    stride: Any,
    requires_grad: bool,
    hooks: Any,
    dtype: DType,
    metadata: Any = None,
) -> Tensor:
    return _tensor(storage, offset, size, stride, requires_grad, hooks, metadata, dtype)


def _unsupported(kind: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any) -> NoReturn:
        raise Unreadable(f"it holds a {kind} tensor, which rillflow does not have")

    return refuse


def _meta_tensor(dtype: DType, size: Any, stride: Any, requires_grad: bool) -> Tensor:
    shape, strides = check_counts("sizes", size), check_counts("strides", stride)
    check_strides(shape, strides)
    spec = make_spec(shape, dtypes.as_dtype(dtype), META, strides)
    return shape_only(spec).requires_grad_(requires_grad)


def _sparse_tensor(layout: Layout, parts: tuple[Any, ...]) -> Tensor:
    is_blocked = layout in (Layout.sparse_bsr, Layout.sparse_bsc)
    return (_unsupported("block-sparse") if is_blocked else from_stored_form)(layout, parts)


def _parameter(data: Tensor, requires_grad: bool, hooks: Any, state: Any = None) -> Tensor:
    return set_state(Parameter(data, requires_grad), state)


def _subclassed(
    rebuild: Callable[..., Tensor], kind: type[Tensor], arguments: Any, state: Any
) -> Tensor:
    if isinstance(rebuild, type) or not issubclass(kind, Tensor):
        raise Damaged("a tensor's class is not a class of tensors")
    plain = rebuild(*arguments)
    return set_state(make_leaf(kind, plain, plain.requires_grad), state)


TENSOR_GLOBALS: dict[str, Any] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _untyped_tensor,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_sparse_tensor": _sparse_tensor,
    "torch._utils._rebuild_qtensor": _unsupported("quantized"),
    "torch._utils._rebuild_nested_tensor": _unsupported("nested"),
    "torch._tensor._rebuild_from_type_v2": _subclassed,
    "torch.serialization._get_layout": lambda name: Layout[name.removeprefix("torch.")],
    "torch.storage.UntypedStorage": dtypes.uint8,
    "torch.nn.parameter.Parameter": Parameter,
    "torch.Tensor": Tensor,
    "torch.Size": Size,
    "torch.device": Device,
    "rillflow.placement": Placement,
    **{f"torch.{name}": dtype for dtype, name in STORAGE_NAMES.items()},
    **{f"torch.{name}": dtype for name, dtype in dtypes.BY_NAME.items()},
    **{f"torch.{name}": order for name, order in MemoryFormat.__members__.items()},
}
