"""Shared checks of arguments. `operator` puts the operator's name before their messages."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from rillflow._core.dtype import DType, Kind
from rillflow._core.promotion import NUMBER_TYPES
from rillflow._core.sizes import SYMBOLIC, SymInt
from rillflow._core.spec import Shape

T = TypeVar("T")

ANY = frozenset(Kind)
REAL = ANY - {Kind.COMPLEX}
NUMERIC = ANY - {Kind.BOOL}
REAL_NUMERIC = REAL & NUMERIC
INTEGRAL = frozenset({Kind.BOOL, Kind.INTEGER})
INEXACT = ANY - INTEGRAL
FLOATING = frozenset({Kind.FLOAT})

_KIND_WORDS = ("boolean", "integer", "floating-point", "complex")


class OutOfRange(IndexError, RuntimeError):
    """A position that does not exist. Programs catch it as either type, by operator."""


class Shaped(Protocol):
    """A tensor or its spec."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


def either(options: Iterable[object]) -> str:
    """'a, b or c'."""
    *most, last = map(str, options)
    return f"{', '.join(most)} or {last}" if most else last


def describe(value: object) -> str:
    """A value for a message: itself if it is short, else its type."""
    if any(
        cls.__module__ == "torch._C" and "Tensor" in cls.__name__ for cls in type(value).__mro__
    ):
        return "one of PyTorch's own tensors"
    if isinstance(value, type) and (lacking := getattr(value, "_lacking", None)):
        return f"{lacking}, which rillflow lacks"  # It is a placeholder of the aliases.
    plain = value is None or isinstance(value, (*NUMBER_TYPES, str))
    return repr(value) if plain and len(repr(value)) < 40 else type(value).__name__


def as_int(name: str, value: Any) -> int:
    if type(value) is int or type(value) is SymInt:
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {describe(value)}") from None


def as_number(name: str, value: Any) -> Any:
    """A Python number, from one of those, a NumPy scalar or a 0-d tensor."""
    if type(value) in NUMBER_TYPES:
        return value
    if getattr(value, "shape", None) == () and isinstance(number := value.item(), NUMBER_TYPES):
        return number
    for number_type in (int, float, complex):
        if issubclass(type(value), number_type):
            return number_type(value)
    raise TypeError(f"{name} must be a number, not {describe(value)}")


_INT = frozenset([int])


def _is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list | range) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )


def as_ints(name: str, value: Any) -> Shape:
    """One integer or a sequence of them, as a tuple."""
    if type(value) is tuple and _INT.issuperset(map(type, value)):
        return value
    items = value if _is_sequence(value) else (value,)
    return tuple([item if type(item) is int else as_int(name, item) for item in items])


def spread_ints(name: str, values: Sequence[Any], keyword: Any = None) -> Shape:
    """The integers of `f(2, 3)`, `f((2, 3))` or `f(name=(2, 3))`."""
    if keyword is not None:
        if values:
            raise TypeError(f"{name} was given both by position and by keyword")
        return as_ints(name, keyword)
    return as_ints(name, values[0] if len(values) == 1 else values)


def per_dimension(name: str, value: Any, count: int) -> Shape:
    """One integer for each spatial dimension; a single one serves for all."""
    values = as_ints(name, value)
    if len(values) not in (1, count):
        raise RuntimeError(f"{name} must be one integer or {count} of them, got {values}")
    return values * (count // len(values))


def canonical_dim(dim: Any, ndim: int, name: str = "dim") -> int:
    """A dimension counted from the front. A 0-d tensor answers to 0 and -1."""
    position, rank = as_int(name, dim), ndim or 1
    if not -rank <= position < rank:
        raise IndexError(f"{name} must be from {-rank} to {rank - 1}, got {position}")
    return position % rank


def canonical_dims(dims: Any, ndim: int, name: str = "dim") -> Shape:
    given = as_ints(name, dims)
    positions = tuple([canonical_dim(dim, ndim, name) for dim in given])
    if len(set(positions)) != len(positions):
        raise RuntimeError(f"{name} must name each dimension at most once, got {given}")
    return positions


def check_rank(name: str, x: Shaped, *ranks: int) -> None:
    if len(x.shape) not in ranks:
        raise RuntimeError(
            f"{name} must have {either(ranks)} dimensions, got shape {tuple(x.shape)}"
        )


def check_min_rank(name: str, x: Shaped, rank: int) -> None:
    if len(x.shape) < rank:
        raise RuntimeError(
            f"{name} must have {rank} or more dimensions, got shape {tuple(x.shape)}"
        )


def check_shape(name: str, x: Shaped, shape: Sequence[int]) -> None:
    if x.shape != tuple(shape):
        raise RuntimeError(f"{name} must have shape {tuple(shape)}, got {tuple(x.shape)}")


def check_positive(name: str, value: float | Shape, error: type[Exception] = RuntimeError) -> None:
    for item in value if isinstance(value, tuple) else (value,):
        if not item > 0:
            raise error(f"{name} must be positive, got {value}")


def check_not_negative(
    name: str, value: float | Shape, error: type[Exception] = RuntimeError
) -> None:
    for item in value if isinstance(value, tuple) else (value,):
        if not item >= 0:
            raise error(f"{name} must not be negative, got {value}")


def check_probability(name: str, value: float, error: type[Exception] = RuntimeError) -> None:
    if not 0 <= value <= 1:
        raise error(f"{name} must be from 0 to 1, got {value}")


def check_choice(
    name: str, value: T, choices: Collection[T], error: type[Exception] = ValueError
) -> None:
    if value not in tuple(choices):
        raise error(f"{name} must be {either(map(repr, choices))}, got {value!r}")


def check_kind(name: str, dtype: DType, kinds: Collection[Kind]) -> None:
    if dtype._kind not in kinds:
        words = either(_KIND_WORDS[kind] for kind in sorted(kinds))
        raise RuntimeError(f"{name} must be {words}, got {dtype}")
    if dtype._storage_only:
        raise RuntimeError(f"{name} is {dtype}, which is for storage only; convert it with .to()")


def check_dtype(name: str, x: Shaped, *dtypes: DType) -> None:
    if x.dtype not in dtypes:
        raise RuntimeError(f"{name} must be {either(dtypes)}, got {x.dtype}")


def check_same_dtype(**operands: Shaped | None) -> None:
    (first, dtype), *rest = ((name, x.dtype) for name, x in operands.items() if x is not None)
    for name, other in rest:
        if other is not dtype:
            raise RuntimeError(f"{first} and {name} must have one dtype, got {dtype} and {other}")


def check_fits(name: str, value: Any, dtype: DType) -> None:
    """Refuse a number that a dtype cannot hold. Unsigned types take small negatives, and wrap."""
    if dtype._kind is Kind.BOOL or type(value) in SYMBOLIC or value == 0:
        return
    if dtype._kind is Kind.INTEGER:
        limits = np.iinfo(dtype._numpy)
        lowest = -limits.max if not limits.min and isinstance(value, int) else limits.min
        fits = value.imag == 0 and lowest <= value.real <= limits.max
    else:
        largest = _LARGEST_FLOATS.get(dtype._name, np.inf)
        fits = (dtype.is_complex or value.imag == 0) and not largest < abs(value) < np.inf
    if not fits:
        raise RuntimeError(f"{name} {value} does not fit in {dtype}")


_LARGEST_FLOATS = {
    "float16": 65504.0,
    "bfloat16": 2.0**128 - 2.0**120,
    "float32": 2.0**128 - 2.0**104,
}
