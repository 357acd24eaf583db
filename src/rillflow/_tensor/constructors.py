"""`Tensor(...)`, the typed constructors such as `FloatTensor`, and the default dtype and device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow._core import dialect
from rillflow._core import dtype as dtypes
from rillflow._core.annotations import Device, DeviceLike, DType, Layout, Size, Tensor
from rillflow._core.checks import as_ints
from rillflow._core.device import set_default, usable_device
from rillflow._core.dispatch.operator import FLOW, METHOD, Form, install, operator
from rillflow._core.dtype import as_dtype
from rillflow._core.methods import TensorMethods
from rillflow._core.modes import configure, settings
from rillflow._core.tensor import make_leaf
from rillflow._ops.creation.data import as_tensor, tensor
from rillflow._ops.creation.factories import empty
from rillflow._ops.shape.views import alias, detached_view
from rillflow._tensor.sparse import LegacyType, from_legacy_arguments
from rillflow._tensor.storage import StorageType, is_storage


@operator(METHOD)
def new(input: Tensor, *args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
    """`Tensor(...)`, with this tensor's dtype and device, and in COO if that is."""
    if device is None and keyword.get("placement") is None:
        device = input.device
    if input.is_sparse and not keyword:
        return from_legacy_arguments(args, input.dtype, device)
    return _construct(args, keyword, input.dtype, device)


def _construct(
    args: tuple[Any, ...], keyword: dict[str, Any], dtype: DType, device: DeviceLike | None
) -> Tensor:
    """Integers, a `Size` and `size=` are a shape. Anything else is data, or memory to share."""
    layout = {name: keyword[name] for name in ("placement", "sbp") if name in keyword}
    keyword = {name: value for name, value in keyword.items() if name not in layout}
    options: Any = {"dtype": dtype, "device": device, **layout}
    is_global = any(value is not None for value in layout.values())
    if keyword:
        if args or keyword.keys() not in ({"size"}, {"data"}):
            raise TypeError(f"expected sizes, data or one such keyword, got {', '.join(keyword)}")
        args = (Size(as_ints("size", keyword["size"])) if "size" in keyword else keyword["data"],)
    if len(args) != 1 or isinstance(args[0], int | np.integer | Size):
        return empty(*(args or [0]), **options)
    (source,) = args
    if is_global:
        return tensor(source, **options)
    if isinstance(source, Tensor):
        if source.is_global and device is not None and not usable_device(device)._kind:
            source = source._spec.to_plain(source).to(device)
        if source.dtype is not dtype:
            raise TypeError(f"a tensor to share must be {dtype}, got {source.dtype}; use .to()")
        return detached_view(alias(source))
    if is_storage(source):
        return empty(0, dtype=dtype, device=device).set_(source)
    if source is None or isinstance(source, float | complex | np.generic):
        raise TypeError(f"expected sizes or a sequence, got {source}; tensor() takes a number")
    if isinstance(source, np.ndarray) and dialect.current().tensor_copies_array:
        source = source.copy()
    return as_tensor(source, dtype, device)


def _new_tensor(
    cls: type[Tensor], *args: Any, device: DeviceLike | None = None, **keyword: Any
) -> Tensor:
    shares = len(args) == 1 and isinstance(args[0], Tensor)
    made = _construct(args, keyword, args[0].dtype if shares else settings.default_dtype, device)
    return _as_instance_of(cls, made)


def _as_instance_of(cls: type[Tensor], fresh: Tensor) -> Tensor:
    """A tensor that nothing else refers to, in another class, which may have slots of its own."""
    if cls is type(fresh):
        return fresh
    made = fresh._alias(cls)
    made._requires_grad, made._view = fresh._requires_grad, fresh._view
    made._node, made._output = fresh._node, fresh._output
    return made


@operator(METHOD)
def as_subclass(input: Tensor, cls: type[Tensor]) -> Tensor:
    """A view of the whole tensor that is an instance of `cls`."""
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"cls must be a subclass of Tensor, not {cls!r}")
    return _as_instance_of(cls, alias(input))


TensorMethods.__new__ = staticmethod(operator(Form(0), name="Tensor")(_new_tensor))  # type: ignore[assignment,method-assign]


def _make_subclass(cls: type[Tensor], data: Tensor, require_grad: bool = False) -> Tensor:
    """How other libraries construct their own kinds of parameter: a leaf over `data`'s memory."""
    return make_leaf(cls, data, require_grad)


TensorMethods._make_subclass = staticmethod(_make_subclass)  # type: ignore[attr-defined]


class TensorType(type):
    """The class of `FloatTensor` and its kin, which construct and recognise tensors of a dtype."""

    dtype: DType
    _construct: Callable[..., Tensor]
    layout, is_cuda, is_sparse = Layout.strided, False, False

    def __call__(cls, *args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
        return cls._construct(args, keyword, cls.dtype, device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and (instance.dtype, instance.is_cuda) == (
            cls.dtype,
            cls.is_cuda,
        )


TYPE_NAMES = {
    dtypes.bool_: "Bool", dtypes.uint8: "Byte", dtypes.int8: "Char", dtypes.int16: "Short",
    dtypes.int32: "Int", dtypes.int64: "Long", dtypes.float16: "Half", dtypes.bfloat16: "BFloat16",
    dtypes.float32: "Float", dtypes.float64: "Double", dtypes.complex64: "ComplexFloat",
    dtypes.complex128: "ComplexDouble",
}  # fmt: skip
_BY_TYPE_NAME = {f"{name}Tensor": dtype for dtype, name in TYPE_NAMES.items()}

for _name, _dtype in _BY_TYPE_NAME.items():
    _members = {
        "dtype": _dtype,
        "_construct": staticmethod(operator(Form(0), name=_name)(_construct)),
        "__module__": "rillflow",
        "__doc__": f"`Tensor(...)`, in {_dtype._name}.",
    }
    install(FLOW, _name, TensorType(_name, (), _members))

for _dtype, _name in TYPE_NAMES.items():
    _members = {
        "dtype": _dtype,
        "__module__": "rillflow",
        "__doc__": f"A `TypedStorage` of {_dtype._name}.",
    }
    install(FLOW, f"{_name}Storage", StorageType(f"{_name}Storage", (), _members))


def _dtype_of_type(kind: Any) -> DType:
    if isinstance(kind, str):
        if (name := kind.partition(".")[2].removeprefix("cuda.")) not in _BY_TYPE_NAME:
            example = dialect.qualified("FloatTensor")
            raise ValueError(f"expected a type's name such as {example!r}, got {kind!r}")
        return _BY_TYPE_NAME[name]
    if isinstance(kind, TensorType):
        return kind.dtype
    return settings.default_dtype if kind is Tensor else as_dtype(kind)


def _is_gpu_type(kind: str | TensorType) -> bool:
    return ".cuda." in kind if isinstance(kind, str) else kind.is_cuda


@operator(METHOD, name="type")
def _type(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The name of the tensor's type, or the tensor converted to one. `non_blocking` is a hint."""
    if dtype is None:
        name = TYPE_NAMES.get(input.dtype, input.dtype._name.title())
        prefix = "cuda." * input.is_cuda + "sparse." * input.is_sparse
        return dialect.qualified(f"{prefix}{name}Tensor")
    if isinstance(dtype, LegacyType):
        return input.to(dtype.dtype).to_sparse()
    if isinstance(dtype, str) and ".sparse." in dtype:
        return _type(input, dtype.replace(".sparse.", ".")).to_sparse()
    if isinstance(dtype, str | TensorType) and _is_gpu_type(dtype) != input.is_cuda:
        input = input.cpu() if input.is_cuda else input.cuda()
    return input.to(_dtype_of_type(dtype))


@operator(FLOW)
def get_default_dtype() -> DType:
    """The dtype that Python floats, and factories, take by default."""
    return settings.default_dtype


@operator(FLOW)
def set_default_dtype(d: DType) -> None:
    """Choose the floating-point dtype that Python floats, and factories, take by default."""
    if not as_dtype(d).is_floating_point or as_dtype(d)._storage_only:
        raise TypeError(f"the default must be a floating-point dtype of 16 bits or more, got {d}")
    configure(default_dtype=as_dtype(d))


@operator(FLOW)
def set_default_tensor_type(t: Any) -> None:
    """`set_default_dtype`, by a type such as `DoubleTensor` or its name."""
    set_default_dtype(_dtype_of_type(t))
    if isinstance(t, str | TensorType) and _is_gpu_type(t):
        set_default("cuda")


@operator(FLOW)
def get_default_device() -> Device:
    """Where factories put a tensor when they are given no device."""
    return usable_device(None)


@operator(FLOW)
def set_default_device(device: DeviceLike | None) -> None:
    """Choose where factories put a tensor when they are given no device. None is the CPU."""
    set_default(device)


@operator(FLOW)
def typename(obj: object) -> str:
    """A tensor's `type()`, or the full name of any other object's class."""
    if isinstance(obj, Tensor):
        return _type(obj)
    named: Any = obj if hasattr(obj, "__qualname__") else type(obj)
    return f"{named.__module__}.{named.__qualname__}".removeprefix("builtins.")
