"""The Tensor class: its state and metadata. Everything that computes comes from `_ops`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

import numpy as np

from rillflow import _system
from rillflow._codegen.methods import allocator
from rillflow._core import callers, subclasses
from rillflow._core.checks import canonical_dim
from rillflow._core.device import META, Device
from rillflow._core.dispatch import overrides
from rillflow._core.dtype import DType, Kind
from rillflow._core.hooks import LeafState
from rillflow._core.methods import TensorMethods
from rillflow._core.modes import modes, quietly, settings
from rillflow._core.spec import Layout, MemoryFormat, Shape, Size, Spec, format_order
from rillflow._core.storage import Storage, is_dense

if TYPE_CHECKING:
    import builtins

    from rillflow._core.autograd.graph import Node
    from rillflow._core.autograd.views import ViewLink

T = TypeVar("T", bound="Tensor")

_leaf_lock = _system.fork_safe_lock()
_ROW_MAJOR = (MemoryFormat.contiguous_format, MemoryFormat.preserve_format)


class Tensor(TensorMethods):
    """An array of numbers that can record how it was computed.

    `Tensor(2, 3)` is uninitialised and `Tensor([1, 2])` holds those values, both in the default
    dtype. `rillflow.tensor` and the other factories say more plainly what they make.
    """

    __module__ = "rillflow"
    __slots__ = (
        "__dict__", "__weakref__", "_leaf", "_node", "_offset", "_output", "_requires_grad",
        "_spec", "_storage", "_versions", "_view",
    )  # fmt: skip

    _spec: Spec
    _storage: Storage
    _offset: builtins.int  # In bytes of the reported layout.
    _versions: list[builtins.int]  # One counter, shared with views and detached aliases.
    _requires_grad: builtins.bool
    _node: Node | None  # What computed this tensor, as its result number `_output`.
    _output: builtins.int
    _view: ViewLink | None
    _leaf: LeafState | None  # The gradient and hooks, once there are any.

    __array_priority__ = 1000  # Makes `ndarray + tensor` call the tensor's operator.
    __hash__ = object.__hash__

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        subclasses.prepare(cls, Tensor)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Iterable[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Make a call that has a subclass among its arguments, and give results of that class."""
        overrides.refuse_pytorchs_function(func)
        if not all(issubclass(cls, other) for other in types):
            return NotImplemented
        with overrides.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return result if func in NOT_CONVERTED else _converted(result, cls)

    def _array(self) -> np.ndarray:
        """The elements, in their physical layout. Do not keep it: the storage may be rewritten."""
        storage = self._storage
        if self._spec is storage.spec and not self._offset:
            return storage.array
        if self._spec.kind:
            return self._spec.to_plain(self)._array()
        return storage.window(self._spec, self._offset)

    def _alias(self, cls: type[T] | None = None) -> T:
        """The same elements and version counter, with no history."""
        return assemble(self._spec, self._storage, self._offset, self._versions, cls)

    def _with_spec(self, spec: Spec) -> Tensor:
        """An alias that reads the same storage by another spec."""
        return assemble(spec, self._storage, self._offset, self._versions)

    def _take_payload(self, source: Tensor) -> None:
        self._spec, self._storage, self._offset = source._spec, source._storage, source._offset

    def _refresh(self) -> None:
        if self._view is not None:
            self._view.refresh(self)

    def _check_write(self, recording: builtins.bool) -> None:
        """Make the memory writable, and refuse a write that the history does not allow."""
        if self._storage.exported and self._storage.is_read_only:
            callers.warn(
                "a tensor of read-only memory is written, so it now has a copy of its own, and"
                " what it was made from does not change"
            )
            self._storage.memory.leave_read_only_memory()
        if not modes.grad or self._spec.dtype._kind < Kind.FLOAT:
            return
        link = self._view
        base = self if link is None else link.base
        if base._requires_grad and base._node is None:
            what = "a leaf" if link is None else "a view of a leaf"
            raise RuntimeError(
                f"{what} that requires gradients cannot be modified in place; do it under no_grad()"
            )
        if link is not None and not link.tracked and (recording or base._requires_grad):
            raise RuntimeError(
                "a view that was made under no_grad(), or by a custom Function, cannot be modified"
                " while gradients are recorded; clone it first"
            )

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        return self._spec.size

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._spec.dtype

    @property
    def device(self) -> Device:
        """Where the elements live."""
        return self._spec.device

    @property
    def ndim(self) -> builtins.int:
        """The number of dimensions."""
        return self._spec.ndim

    @property
    def layout(self) -> Layout:
        """How the elements are stored."""
        return self._spec.layout

    @property
    def itemsize(self) -> builtins.int:
        """The bytes in one element."""
        return self._spec.dtype.itemsize

    @property
    def nbytes(self) -> builtins.int:
        """The bytes in all elements."""
        return self._spec.numel * self.itemsize

    @property
    def is_cpu(self) -> builtins.bool:
        """Whether the elements are in main memory."""
        return self.device.type == "cpu"

    @property
    def is_cuda(self) -> builtins.bool:
        """Whether the elements are on an NVIDIA GPU."""
        return self.device.type == "cuda"

    @property
    def is_meta(self) -> builtins.bool:
        """Whether the tensor has metadata only."""
        return self._spec.device is META

    @property
    def is_sparse(self) -> builtins.bool:
        """Whether the layout is `sparse_coo`. The compressed layouts do not count."""
        return self._spec.layout is Layout.sparse_coo

    @property
    def is_global(self) -> builtins.bool:
        """Whether the tensor is sharded over the ranks of a placement."""
        return self._spec.physical.kind == "global"

    @property
    def is_local(self) -> builtins.bool:
        """Whether the tensor belongs to this process alone."""
        return self._spec.physical.kind != "global"

    @property
    def is_lazy(self) -> builtins.bool:
        """Whether the tensor stands for a value in a graph that is being traced."""
        return self._storage.is_traced

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: builtins.int) -> builtins.int: ...
    def size(self, dim: builtins.int | None = None) -> Size | builtins.int:
        """The shape, or the size of one dimension."""
        return self._spec.size if dim is None else self._entry("size", self._spec.shape, dim)

    @overload
    def stride(self, dim: None = None) -> Shape: ...
    @overload
    def stride(self, dim: builtins.int) -> builtins.int: ...
    def stride(self, dim: builtins.int | None = None) -> Shape | builtins.int:
        """How many elements apart neighbours lie, in each dimension or in one."""
        return self._spec.strides if dim is None else self._entry("stride", self._spec.strides, dim)

    def _entry(self, caller: str, values: Shape, dim: builtins.int) -> builtins.int:
        if not values:
            raise IndexError(f"{caller}: a 0-d tensor has no dimension {dim}")
        return values[canonical_dim(dim, len(values), f"{caller}: dim")]

    def dim(self) -> builtins.int:
        """The number of dimensions."""
        return self._spec.ndim

    ndimension = dim

    def numel(self) -> builtins.int:
        """The number of elements."""
        return self._spec.numel

    nelement = numel

    def is_floating_point(self) -> builtins.bool:
        """Whether the elements are real floating-point numbers."""
        return self._spec.dtype.is_floating_point

    def is_complex(self) -> builtins.bool:
        """Whether the elements are complex numbers."""
        return self._spec.dtype.is_complex

    def element_size(self) -> builtins.int:
        """The bytes in one element."""
        return self.itemsize

    def storage_offset(self) -> builtins.int:
        """How many elements into its storage the tensor starts."""
        return self._offset // self.itemsize

    def is_contiguous(
        self, memory_format: MemoryFormat = MemoryFormat.contiguous_format
    ) -> builtins.bool:
        """Whether the elements lie without gaps, in the order of `memory_format`."""
        if memory_format in _ROW_MAJOR:
            return self._spec.is_contiguous
        rank = 4 if memory_format is MemoryFormat.channels_last else 5
        return self.ndim == rank and self._spec.follows(format_order(memory_format, rank))

    def __len__(self) -> builtins.int:
        if not self._spec.ndim:
            raise TypeError("len: a 0-d tensor has no length")
        return self._spec.shape[0]

    @property
    def requires_grad(self) -> builtins.bool:
        """Whether operations on this tensor are recorded for differentiation."""
        self._refresh()
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: builtins.bool) -> None:
        if not isinstance(wanted, bool):
            raise TypeError(f"requires_grad must be True or False, not {wanted!r}")
        if wanted == self.requires_grad:
            return
        if self._node is not None:
            raise RuntimeError(
                "requires_grad: only a leaf's flag can change; use .detach() instead"
            )
        if wanted and self.dtype._kind < Kind.FLOAT:
            raise RuntimeError(
                f"requires_grad: the tensor must be floating-point or complex, got {self.dtype}"
            )
        self._requires_grad = wanted
        self._view = None  # A view that becomes a leaf is its own base.

    @property
    def grad_fn(self) -> Node | None:
        """The recorded operation that computed this tensor."""
        self._refresh()
        return self._node

    @property
    def is_leaf(self) -> builtins.bool:
        """Whether no recorded operation computed this tensor."""
        return self.grad_fn is None

    @property
    def _base(self) -> Tensor | None:
        return None if self._view is None else self._view.base

    @property
    def _cdata(self) -> builtins.int:
        return id(self)  # Libraries compare this to tell whether two tensors are one.

    def _is_view(self) -> builtins.bool:
        return self._view is not None

    @property
    def _version(self) -> builtins.int:
        return self._versions[0]

    @property
    def data(self) -> Tensor:
        """The same elements, outside autograd: writes through it are not noticed."""
        values = self._spec.primal(self)
        return assemble(values._spec, values._storage, values._offset, [0])

    @data.setter
    def data(self, source: Tensor) -> None:
        if not isinstance(source, Tensor):
            raise TypeError(f"data must be a Tensor, not {type(source).__name__}")
        if self.requires_grad and source.dtype._kind < Kind.FLOAT:
            raise RuntimeError(
                f"data: a tensor that requires gradients cannot become {source.dtype}"
            )
        if modes.tracer is not None:
            modes.tracer.meet([self])
        self._take_payload(source)
        self._view = None

    @property
    def grad(self) -> Any:
        """The gradient that `backward` has accumulated here, or None."""
        if (leaf := self._leaf) is not None:
            if leaf.before_reading is not None:
                leaf.before_reading()
            return leaf.grad
        if self._node is not None:
            warnings.warn(
                "grad: only leaves keep a gradient; call retain_grad() first", stacklevel=2
            )
        return None

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None:
            if not isinstance(grad, Tensor):
                raise TypeError(f"grad must be a Tensor or None, not {type(grad).__name__}")
            for name in ("shape", "dtype", "device"):
                if (wanted := getattr(self, name)) != (got := getattr(grad, name)):
                    raise RuntimeError(f"grad must have the tensor's {name}, {wanted}, got {got}")
        if grad is not None or self._leaf is not None:
            (self._leaf or self._leaf_state()).grad = grad

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def _leaf_state(self) -> LeafState:
        if self._leaf is None:
            with _leaf_lock:
                self._leaf = self._leaf or LeafState()
        return self._leaf


Number: TypeAlias = bool | int | float | complex
Operand: TypeAlias = Tensor | Number

new_tensor, new_storage = allocator(Tensor), allocator(Storage)


overrides.PLAIN_TENSORS.add(Tensor)
NOT_CONVERTED = frozenset(vars(Tensor)[name].__get__ for name in ("_base", "grad"))
"""These give a stored tensor, which must keep its identity."""


def _converted(result: Any, cls: type[Tensor]) -> Any:
    if isinstance(result, Tensor):
        return result if isinstance(result, cls) else Tensor.as_subclass(result, cls)
    if not isinstance(result, tuple | list):
        return result
    items = [_converted(item, cls) for item in result]
    return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)


def make_leaf(cls: type[T], data: Tensor, requires_grad: bool) -> T:
    """A leaf of some class over `data`'s elements. No override sees it before it has attributes."""
    plain: Tensor = data._alias()
    plain.requires_grad = requires_grad
    leaf = plain._alias(cls)
    leaf._requires_grad = requires_grad
    return leaf


def assemble(
    spec: Spec, storage: Storage, offset: int, versions: list[int], cls: type[T] | None = None
) -> T:
    """A tensor with no history, from its parts."""
    tensor: Any = new_tensor() if cls is None else object.__new__(cls)
    tensor._spec, tensor._storage = spec, storage
    tensor._offset, tensor._versions = offset, versions
    tensor._node = tensor._view = tensor._leaf = None
    tensor._requires_grad = False
    tensor._output = 0
    return tensor


def adopt(array: Any, spec: Spec) -> Tensor:
    """Wrap a kernel's result, which nothing else may refer to, as a tensor that reports `spec`.

    The array may have any strides and a wider dtype. A dense one keeps its layout, privately.
    """
    dtype = spec.dtype._numpy
    backend = spec.device._backend
    if type(array) is not backend.array_type or (array.dtype is not dtype and array.dtype != dtype):
        array = quietly(backend.asarray, array, dtype)
    storage = new_storage()
    storage.array, storage.spec = array, spec
    storage.exported, storage.writes, storage.layout = False, 0, None
    if array.strides != spec.byte_strides:
        storage.hold(array)
        dense = is_dense(spec.shape, array.strides, dtype.itemsize)
        if not dense or (not settings.private_layout and storage.is_private):
            storage.rewrite()
    return assemble(spec, storage, 0, [0])


def arrays_of(operands: Sequence[Any]) -> list[Any]:
    """What a kernel takes. This is `_array`, with its usual case in line."""
    arrays = []
    for x in operands:
        if isinstance(x, Tensor):
            storage = x._storage
            x = storage.array if x._spec is storage.spec and not x._offset else x._array()
        arrays.append(x)
    return arrays


def shape_only(spec: Spec) -> Tensor:
    """A tensor on the meta device."""
    return assemble(spec, Storage(None, spec), 0, [0])  # type: ignore[arg-type]
