"""Pickles and copies of a tensor."""

from __future__ import annotations

import copy
from types import MemberDescriptorType
from typing import Any

import numpy as np

from rillflow._core import dialect
from rillflow._core.annotations import DType, Layout, Shape, Tensor
from rillflow._core.device import CPU, META
from rillflow._core.dispatch.operator import METHOD, operator
from rillflow._core.dispatch.overrides import has_override
from rillflow._core.spec import make_spec, stride_order
from rillflow._core.storage import Storage
from rillflow._core.tensor import adopt, assemble, make_leaf, shape_only
from rillflow._ops.creation.data import elements
from rillflow._tensor import shared_memory
from rillflow._tensor.sparse import from_stored_form, stored_form


def state_of(tensor: Tensor) -> Any:
    """A tensor's attributes, or what its `__getstate__` gives, in the form that pickle takes."""
    cls = type(tensor)
    if cls.__getstate__ is not object.__getstate__:
        return tensor.__getstate__()
    subclasses = cls.__mro__[: cls.__mro__.index(Tensor)]
    slots = {
        name: getattr(tensor, name)
        for subclass in subclasses
        for name, member in vars(subclass).items()
        if isinstance(member, MemberDescriptorType) and hasattr(tensor, name)
    }
    return (vars(tensor) or None, slots) if slots else vars(tensor) or None


def set_state(tensor: Tensor, state: Any) -> Tensor:
    """The inverse of `state_of`."""
    if state is not None and hasattr(tensor, "__setstate__"):
        tensor.__setstate__(state)
        return tensor
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    vars(tensor).update(attributes or {})
    for name, value in (slots or {}).items():
        if name not in Tensor.__slots__:  # A file must not set those.
            setattr(tensor, name, value)
    return tensor


def _rebuild_tensor(
    cls: type[Tensor],
    dtype: DType,
    shape: Shape,
    strides: Shape,
    data: bytes | Tensor | None,
    requires_grad: bool,
) -> Tensor:
    """Unpickle a tensor. Stored pickles name this function, so its signature is fixed."""
    spec = make_spec(shape, dtype, CPU, strides)
    if data is None:
        plain = shape_only(spec.on(META))
    elif isinstance(data, Tensor):  # Another process has shared it.
        plain = data
    else:
        array = np.ndarray(shape, dtype._numpy, data, strides=spec.byte_strides)
        plain = adopt(array.copy("K"), spec)
    return make_leaf(cls, plain, requires_grad)


def _rebuild_on(device: str, cls: type[Tensor], *arguments: Any) -> Tensor:
    """`_rebuild_tensor`, for a GPU. Stored pickles name this function too."""
    plain = _rebuild_tensor(Tensor, *arguments)
    return make_leaf(cls, plain.detach().to(device), plain.requires_grad)


def _rebuild_sparse(cls: type[Tensor], layout: Layout, parts: Any, requires_grad: bool) -> Tensor:
    """Unpickle a sparse tensor. Stored pickles name this function too."""
    return make_leaf(cls, from_stored_form(layout, parts), requires_grad)


_rebuild_tensor.__module__ = _rebuild_sparse.__module__ = "rillflow"


@operator(METHOD)
def __reduce_ex__(input: Tensor, protocol: Any) -> tuple[Any, ...]:
    """Only the tensor's own elements are stored, in its order of dimensions.

    `multiprocessing` sends a shared tensor's memory instead.
    """
    if input.layout is not Layout.strided:
        form = type(input), *stored_form(input), input.requires_grad
        return _rebuild_sparse, form, state_of(input)
    spec = input._spec.preserved() if input.numel() else input._spec.new()
    order = stride_order(spec.strides)

    def contents() -> bytes:
        return elements(input).transpose(order).tobytes()

    data: Any
    if input._spec.kind is None and shared_memory.is_shared(input._storage):
        data = shared_memory.Elements(input, contents)
    else:
        data = None if input.is_meta else contents()
    arguments = type(input), spec.dtype, spec.shape, spec.strides, data, input.requires_grad
    if input.device._backend.has_device_memory:
        return _rebuild_on, (str(input.device), *arguments), state_of(input)
    return _rebuild_tensor, arguments, state_of(input)


@operator(METHOD)
def __copy__(input: Tensor) -> Tensor:
    result = make_leaf(type(input), Tensor.data.__get__(input), input.requires_grad)
    return set_state(result, state_of(input))


@operator(METHOD)
def __deepcopy__(input: Tensor, memo: dict[Any, Any]) -> Tensor:
    if not (input.is_leaf or dialect.current().has_oneflow_autograd):
        raise RuntimeError("only leaves can be deep-copied; use .detach() or .clone()")
    old = input._storage
    if (key := (Storage, id(old))) not in memo:  # Tensors that shared a storage still will.
        memo[key] = old.copy(), old
    result = memo[id(input)] = assemble(input._spec, memo[key][0], input._offset, [0], type(input))
    result.requires_grad = input.requires_grad and input.is_leaf
    # A parameter's copy gets no gradient.
    if input.is_leaf and (type(input) is Tensor or has_override(type(input))):
        result.grad = copy.deepcopy(input.grad, memo)
    return set_state(result, copy.deepcopy(state_of(input), memo))
