"""Element types, and how they combine."""

from __future__ import annotations

import functools
from enum import IntEnum

import numpy as np

from rillflow import _lazy
from rillflow._core.dialect import qualified


class Kind(IntEnum):
    """The families of dtypes. Each can hold the values of those before it."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


BY_NAME: dict[str, DType] = {}


class DType:
    """The type of a tensor's elements.

    >>> flow.float16.itemsize, flow.float16.is_floating_point
    (2, True)
    """

    __module__, __qualname__ = "rillflow", "dtype"

    def __init__(self, name: str, kind: Kind, itemsize: int, *, storage_only: bool = False) -> None:
        self._name, self._kind, self._storage_only = name, kind, storage_only
        self._in_numpy = hasattr(np, name)
        self._is_half = kind is Kind.FLOAT and itemsize < 4
        self.itemsize = itemsize
        self.is_floating_point = kind is Kind.FLOAT
        self.is_complex = kind is Kind.COMPLEX
        self.is_signed = kind is not Kind.BOOL and not name.startswith("u")
        BY_NAME[name] = self

    def __repr__(self) -> str:
        return qualified(self._name)

    def __reduce__(self) -> str:
        return self._name

    @_lazy.attribute
    def _numpy(self) -> np.dtype:
        if self._in_numpy:
            return np.dtype(self._name)
        return np.dtype(getattr(_lazy.module("ml_dtypes"), self._name))

    def to_real(self) -> DType:
        """The dtype of a complex number's parts; any other dtype is its own."""
        return {complex64: float32, complex128: float64}.get(self, self)

    def to_complex(self) -> DType:
        """The narrowest complex dtype that holds this one's values."""
        return promote_types(self, complex64)


bool_ = DType("bool", Kind.BOOL, 1)
uint8 = DType("uint8", Kind.INTEGER, 1)
uint16 = DType("uint16", Kind.INTEGER, 2, storage_only=True)
uint32 = DType("uint32", Kind.INTEGER, 4, storage_only=True)
uint64 = DType("uint64", Kind.INTEGER, 8, storage_only=True)
int8 = DType("int8", Kind.INTEGER, 1)
int16 = DType("int16", Kind.INTEGER, 2)
int32 = DType("int32", Kind.INTEGER, 4)
int64 = DType("int64", Kind.INTEGER, 8)
float8_e4m3fn = DType("float8_e4m3fn", Kind.FLOAT, 1, storage_only=True)
float8_e5m2 = DType("float8_e5m2", Kind.FLOAT, 1, storage_only=True)
float16 = DType("float16", Kind.FLOAT, 2)
bfloat16 = DType("bfloat16", Kind.FLOAT, 2)
float32 = DType("float32", Kind.FLOAT, 4)
float64 = DType("float64", Kind.FLOAT, 8)
complex64 = DType("complex64", Kind.COMPLEX, 8)
complex128 = DType("complex128", Kind.COMPLEX, 16)

_PYTHON_TYPES: dict[object, DType] = {bool: bool_, int: int64, float: float64, complex: complex128}


def as_dtype(value: object) -> DType:
    """A dtype, or the one that `bool`, `int`, `float` or `complex` stands for."""
    if isinstance(value, DType):
        return value
    if isinstance(value, type) and value in _PYTHON_TYPES:
        return _PYTHON_TYPES[value]
    raise TypeError(f"dtype must be one such as {float32}, not {value!r}")


@functools.cache
def from_numpy_dtype(numpy_dtype: np.dtype) -> DType:
    if numpy_dtype.name not in BY_NAME:
        raise TypeError(
            f"the array must hold booleans or numbers of up to 64 bits, not {numpy_dtype}"
        )
    return BY_NAME[numpy_dtype.name]


def computing_dtype(dtype: DType) -> DType:
    """The dtype that arithmetic runs in: half types compute in float32."""
    return float32 if dtype._is_half else dtype


def promote_types(type1: DType, type2: DType) -> DType:
    """The narrowest dtype of the wider kind that suits both.

    >>> flow.promote_types(flow.uint8, flow.int8), flow.promote_types(flow.int64, flow.float16)
    (rillflow.int16, rillflow.float16)
    """
    low, high = sorted(map(as_dtype, (type1, type2)), key=lambda t: (t._kind, t.itemsize))
    if low is high:
        return low
    if high._storage_only or (low._storage_only and not low._kind < high._kind == Kind.FLOAT):
        raise RuntimeError(f"{low} and {high} have no common dtype; convert one with .to()")
    if high.is_complex and low is float64:
        return complex128
    if (low._kind, low.itemsize) == (high._kind, high.itemsize):
        return float32 if high.is_floating_point else int16
    return high


def can_cast(from_: DType, to: DType) -> bool:
    """Whether a result of one dtype may be written into a tensor of another.

    >>> flow.can_cast(flow.float64, flow.float16), flow.can_cast(flow.float16, flow.int64)
    (True, False)
    """
    return as_dtype(from_)._kind <= as_dtype(to)._kind
