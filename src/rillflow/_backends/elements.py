"""Elements of any real dtype, between memory and registers.

In registers, half precision is float32, an integer narrower than 32 bits has 32, and a boolean
has one. A kernel takes such an array as `BYTES`, and makes `Elements` of it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rillflow._codegen.language import (
    BOOL,
    F32,
    F64,
    I8,
    I32,
    I64,
    Pointer,
    Type,
    Value,
    emit,
    target,
    where,
)
from rillflow._codegen.target import host
from rillflow._core.dtype import (
    DType,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    from_numpy_dtype,
    int8,
    int16,
    int32,
    int64,
    uint8,
)

BYTES = "Bools"
"""The kind of argument for an array whose dtype the kernel is specialised to."""

_I16, _F16, _BF16 = Type("i16"), Type("half"), Type("bfloat")

# By rillflow's dtypes, since NumPy's bfloat16 is slow to import.
_TYPES: dict[DType, tuple[Type, Type]] = {  # In memory, and in registers.
    bool_: (I8, BOOL),
    uint8: (I8, I32),
    int8: (I8, I32),
    int16: (_I16, I32),
    int32: (I32, I32),
    int64: (I64, I64),
    float16: (_I16, F32),
    bfloat16: (_I16, F32),
    float32: (F32, F32),
    float64: (F64, F64),
}


REAL_DTYPES = frozenset(_TYPES)


def is_supported(dtype: np.dtype) -> bool:
    """Whether kernels can compute with it. The oldest x86 processors cannot convert float16."""
    own = from_numpy_dtype(dtype)
    return own in _TYPES and (own is not float16 or host().has("f16c") or not host().is_x86)


def register_type(dtype: np.dtype) -> Type:
    return _TYPES[from_numpy_dtype(dtype)][1]


def as_bits(array: np.ndarray) -> np.ndarray:
    """A view as integers, so that one kernel moves every dtype of a size, and changes no bit."""
    return array.view(f"i{array.itemsize}")


def _cast(opcode: str, value: Value, element: Type) -> Value:
    new = element * value.type.lanes
    return emit(new, f"{opcode} {value} to {new}")


def converted(value: Value, element: Type) -> Value:
    """`Value.to`, but truth is being non-zero, and a float out of range gives some integer."""
    if element == BOOL:
        return value if value.type.bits == 1 else value != 0
    result = value.to(element)
    is_partial = value.type.is_float and not element.is_float
    return emit(result.type, f"freeze {result}") if is_partial else result


def _decoded(stored: Value, dtype: DType) -> Value:
    if dtype is bool_:
        return stored != 0
    if dtype is float16:
        return _cast("fpext", stored.reinterpret(_F16), F32)
    if dtype is bfloat16:
        return (_cast("zext", stored, I32) << 16).reinterpret(F32)
    if dtype.itemsize < 4:
        return _cast("zext" if dtype is uint8 else "sext", stored, I32)
    return stored


def _encoded(value: Value, dtype: DType) -> Value:
    memory, register = _TYPES[dtype]
    if register == I32 and dtype.itemsize < 4:  # It wraps around, even from a float.
        return _cast("trunc", converted(value, I64 if value.type.is_float else I32), memory)
    value = converted(value, register)
    if dtype is float16:
        return _cast("fptrunc", value, _F16).reinterpret(_I16)
    if dtype is bfloat16 and target().is_gpu:
        return _cast("fptrunc", value, _BF16).reinterpret(_I16)
    if dtype is bfloat16:
        bits = value.reinterpret(I32)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return _cast("trunc", where(value != value, 0x7FC0, nearest_even), _I16)
    return value.to(memory)


def as_stored(value: Value, dtype: DType) -> Value:
    """A value of any type, as it would come back from an array of `dtype`."""
    return _decoded(_encoded(value, dtype), dtype)


class Elements(NamedTuple):
    """A pointer that converts what it loads and stores."""

    memory: Pointer
    dtype: DType

    @classmethod
    def at(cls, address: Pointer, dtype: np.dtype) -> Elements:
        own = from_numpy_dtype(dtype)
        return cls(address.cast(_TYPES[own][0]), own)

    @property
    def register(self) -> Type:
        return _TYPES[self.dtype][1]

    def moved(self, offset: Value | int) -> Elements:
        return Elements(self.memory + offset, self.dtype)

    def item(self, offset: Value | int) -> Value:
        return _decoded(self.memory[offset], self.dtype)

    def load(self, offset: Value | int, count: Value | None = None, *, lanes: int = 0) -> Value:
        return _decoded(self.memory.load(offset, count, lanes=lanes), self.dtype)

    def load_strided(self, offset: Value | int, step: Value, count: Value | None = None) -> Value:
        return _decoded(self.memory.load_strided(offset, step, count), self.dtype)

    def encoded(self, value: Value) -> Value:
        """A value of any type, as it would lie in memory."""
        return _encoded(value, self.dtype)

    def store(self, offset: Value | int, value: Value, count: Value | None = None) -> None:
        self.memory.store(offset, self.encoded(value), count)
