"""Python's operators and conversions on tensors, and small questions about them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from rillflow._core.annotations import Operand, Tensor
from rillflow._core.checks import describe
from rillflow._core.dispatch import overrides
from rillflow._core.dispatch.entry import entry
from rillflow._core.dispatch.operator import FLOW, METHOD, NAMESPACES, install, operator
from rillflow._core.dtype import Kind
from rillflow._core.promotion import NUMBER_TYPES
from rillflow._ops.creation.data import as_tensor, elements, tensor
from rillflow._ops.pointwise import bitwise

_ARITHMETIC = {
    "add": "add", "sub": "sub", "mul": "mul", "div": "div", "truediv": "true_divide",
    "floordiv": "floor_divide", "mod": "remainder", "pow": "pow", "matmul": "matmul",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}  # fmt: skip
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNARY = {"neg": "neg", "pos": "positive", "abs": "abs"}
_OPERANDS = (Tensor, *NUMBER_TYPES, np.number, np.bool_)
# As in PyTorch, overrides see these Python operators as a method, and the others as themselves.
_SEEN_AS = {
    "add": "add", "radd": "add", "iadd": "add_", "sub": "sub", "isub": "sub_", "mul": "mul",
    "rmul": "mul", "imul": "mul_", "truediv": "div", "itruediv": "div_", "mod": "remainder",
    "imod": "remainder_", "ifloordiv": "floor_divide_", "matmul": "matmul", "rand": "bitwise_and",
    "ror": "bitwise_or", "rxor": "bitwise_xor", "ne": "ne", "lt": "lt", "le": "le", "gt": "gt",
    "ge": "ge",
}  # fmt: skip


def _beside(input: Tensor, array: np.ndarray) -> Tensor:
    """An array as an operand. Beside a global tensor it is broadcast, so ranks must agree."""
    return tensor(array, device=input.device) if input.device._kind else as_tensor(array)


def _binary_method(name: str, public: Any, *, reflected: bool = False) -> None:
    function = public.__wrapped__

    def method(input: Tensor, other: Operand) -> Tensor:
        if not isinstance(other, _OPERANDS):
            if overrides.is_pytorchs_tensor(type(other)):  # `==` would end in a plain False.
                raise TypeError(f"got {describe(other)}; convert it with from_dlpack")
            if not isinstance(other, np.ndarray):
                return NotImplemented
            other = _beside(input, other)
        return function(other, input) if reflected else function(input, other)

    def route(input: Tensor, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            with overrides.DisableTorchFunction():
                other = _beside(input, other)
        if not isinstance(other, _OPERANDS) and not overrides.has_override(type(other)):
            return method(input, other)  # It declines, or refuses.
        return overrides.offer(seen, overrides.overriding((input, other)), (input, other), {})

    published = entry(public.__name__, method)
    seen = _methods[_SEEN_AS[name]] if name in _SEEN_AS else published
    overrides.ROUTES[published] = route
    published.__name__ = published.__qualname__ = f"__{name}__"
    install(METHOD, published.__name__, published)


_methods = NAMESPACES[METHOD]
for _symbol, _name in _ARITHMETIC.items():
    _binary_method(_symbol, _methods[_name])
    _binary_method(f"r{_symbol}", _methods[_name], reflected=True)
    if f"{_name}_" in _methods:
        _binary_method(f"i{_symbol}", _methods[f"{_name}_"])
for _name in _COMPARISONS:
    _binary_method(_name, _methods[_name])
for _symbol, _name in _UNARY.items():
    install(METHOD, f"__{_symbol}__", _methods[_name])


@operator(METHOD)
def __invert__(input: Tensor) -> Tensor:
    if input._spec.dtype._kind > Kind.INTEGER:
        raise TypeError(f"~ takes a tensor of booleans or integers, got {input.dtype}")
    return bitwise.bitwise_not(input)


@operator(METHOD | FLOW, name="is_nonzero")
def _is_nonzero(input: Tensor) -> bool:
    """Whether the only element is non-zero."""
    return bool(input)


@operator(METHOD)
def __bool__(input: Tensor) -> bool:
    if input._spec.numel != 1:
        raise RuntimeError(
            f"a tensor of shape {input._spec.shape} is neither true nor false; use any() or all()"
        )
    return bool(elements(input).item())


def _only_element(input: Tensor) -> Any:
    if input._spec.numel != 1:
        raise ValueError(f"only a tensor of one element is a number, got shape {input._spec.shape}")
    return elements(input).item()


def _real(number: Any) -> float:
    if number.imag:
        raise RuntimeError(f"{number} is not a real number; take its .real or its .abs()")
    return number.real


@operator(METHOD)
def __int__(input: Tensor) -> int:
    return int(_real(_only_element(input)))


@operator(METHOD)
def __float__(input: Tensor) -> float:
    number = _only_element(input)
    return number if type(number) is float else float(_real(number))


@operator(METHOD)
def __complex__(input: Tensor) -> complex:
    return complex(_only_element(input))


@operator(METHOD)
def __index__(input: Tensor) -> int:
    if input._spec.numel != 1 or input.dtype._kind > Kind.INTEGER:
        given = f"{input.dtype} of shape {input._spec.shape}"
        raise TypeError(f"only one integer can serve as an index, got {given}")
    return int(input.item())


@operator(METHOD)
def __iter__(input: Tensor) -> Iterator[Tensor]:
    if not input.ndim:
        raise TypeError("a 0-d tensor has nothing to iterate over")
    return iter(input.unbind(0))


overrides.ROUTES[__iter__] = inspect.unwrap(__iter__)  # The rows come from an overridden `unbind`.


@operator(METHOD)
def __reversed__(input: Tensor) -> Tensor:
    return input.flip(0)


@operator(METHOD)
def __contains__(input: Tensor, element: Operand) -> bool:
    if not isinstance(element, _OPERANDS):
        raise RuntimeError(f"only a tensor or a number can be in a tensor, not {describe(element)}")
    return bool(input.eq(element).any())


def is_tensor(obj: object) -> bool:
    """Whether an object is a tensor."""
    return isinstance(obj, Tensor)


install(FLOW, "is_tensor", is_tensor)


@operator(FLOW)
def is_floating_point(input: Tensor) -> bool:
    """Whether the elements are real floating-point numbers."""
    return input._spec.dtype.is_floating_point


@operator(FLOW)
def is_complex(input: Tensor) -> bool:
    """Whether the elements are complex numbers."""
    return input._spec.dtype.is_complex


@operator(FLOW)
def numel(input: Tensor) -> int:
    """The number of elements."""
    return input._spec.numel


@operator(FLOW | METHOD)
def get_device(input: Tensor) -> int:
    """The number of the tensor's GPU, or -1 if it is on none."""
    return -1 if input.device.index is None else input.device.index
