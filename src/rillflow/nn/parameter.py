"""Tensors that modules register when they are assigned as attributes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

from rillflow._core.annotations import DeviceLike, DType, Tensor
from rillflow._core.dispatch.overrides import NO_OVERRIDE, PLAIN_TENSORS, has_override
from rillflow._core.tensor import make_leaf
from rillflow._ops.creation.factories import empty

__all__ = ["Buffer", "Parameter", "UninitializedBuffer", "UninitializedParameter", "is_lazy"]


def _marked(cls: type[Tensor], data: Tensor, requires_grad: bool) -> Tensor:
    """A tensor that overrides operators keeps its class, and counts as a `cls` by a mark."""
    marked = data.detach().requires_grad_(requires_grad)
    if type(marked) is not type(data):
        raise RuntimeError(
            f"{cls.__name__}: detach() of a {type(data).__name__} must keep its class, got"
            f" {type(marked).__name__}"
        )
    setattr(marked, "_is_param" if issubclass(cls, Parameter) else "_is_buffer", True)
    return marked


class _Markable(type):
    def __instancecheck__(cls, instance: object) -> bool:
        if type.__instancecheck__(cls, instance):
            return True
        if type(instance) is Tensor or not isinstance(instance, Tensor):
            return False
        mark = "_is_param" if cls is Parameter else "_is_buffer" if cls is Buffer else ""
        return bool(vars(instance).get(mark))


class Parameter(Tensor, metaclass=_Markable):
    """A tensor that a module learns. It shares the memory of `data`.

    Operators give plain tensors of it. If `data` is of a subclass that overrides operators, the
    parameter is of that class instead, and `isinstance` still takes it for a `Parameter`.

    >>> nn.Parameter(flow.zeros(2))
    Parameter containing:
    tensor([0., 0.], requires_grad=True)
    """

    __torch_function__ = NO_OVERRIDE

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        if not isinstance(data, Tensor | None):
            raise TypeError(f"Parameter: data must be a tensor, not {type(data).__name__}")
        if data is not None and has_override(type(data)):
            return _marked(cls, data, requires_grad)
        return make_leaf(cls, empty(0) if data is None else data, requires_grad)

    def __repr__(self) -> str:
        text = super().__repr__()
        return "Parameter containing:\n" + (
            text if type(self) is Parameter else f"Parameter({text})"
        )


class Buffer(Tensor, metaclass=_Markable):
    """A tensor that becomes a buffer, as by `register_buffer`, when it is assigned to a module.

    >>> layer = nn.Module()
    >>> layer.steps = nn.Buffer(flow.tensor(0))
    >>> list(layer.state_dict())
    ['steps']
    """

    __torch_function__ = NO_OVERRIDE
    persistent = True

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Any:
        if not isinstance(data, Tensor | None):
            raise TypeError(f"Buffer: data must be a tensor, not {type(data).__name__}")
        source = empty(0) if data is None else data
        make = _marked if has_override(type(source)) else make_leaf
        buffer: Any = make(cls, source, source.requires_grad)
        buffer.persistent = persistent
        return buffer


PLAIN_TENSORS.update((Parameter, Buffer))


class _Uninitialized(Tensor):
    """A tensor with no elements, until `materialize` gives it a shape."""

    __torch_function__ = NO_OVERRIDE
    cls_to_become: ClassVar[type[Tensor]]

    def __new__(
        cls,
        requires_grad: bool | None = None,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> Any:
        learns = issubclass(cls, Parameter) if requires_grad is None else requires_grad
        return make_leaf(cls, empty(0, device=device, dtype=dtype), learns)

    def materialize(
        self, shape: Sequence[int], device: DeviceLike | None = None, dtype: DType | None = None
    ) -> None:
        """Become an ordinary tensor of this shape, with unset values and the same identity."""
        self.data = empty(shape, device=device or self.device, dtype=dtype or self.dtype)
        self.__class__ = self.cls_to_become  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.requires_grad, self.device, self.dtype), vars(self) or None


def _refuse(self: Tensor, name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"{name.strip('_')}: an {type(self).__name__} has no elements yet; call its module once, or"
        " load a state dict, first"
    )


# On an empty tensor, these would count nothing, or set values that the first call then replaces.
_NEED_ELEMENTS = """add_ bernoulli_ clamp_ clone div_ exponential_ fill_ lerp_ mean mul_ nelement
    new_empty norm normal_ numel random_ share_memory_ std sub_ sum uniform_ zero_ __getitem__
    __setitem__"""
for _name in _NEED_ELEMENTS.split():
    setattr(_Uninitialized, _name, functools.partialmethod(_refuse, _name))


class UninitializedParameter(_Uninitialized, Parameter):
    """A parameter of a lazy layer, before its shape is known."""

    cls_to_become = Parameter


class UninitializedBuffer(_Uninitialized):
    """A buffer of a lazy layer, before its shape is known."""

    cls_to_become = Tensor


def is_lazy(param: object) -> bool:
    """Whether a parameter or a buffer still has no shape."""
    return isinstance(param, _Uninitialized)
