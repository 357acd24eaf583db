"""The safetensors format: a length, a JSON table of that length, and the tensors' bytes.

The format's own library gives NumPy no bfloat16 or float8, and makes a second copy of the values.
"""

from __future__ import annotations

from typing import Any

from rillflow import _lazy
from rillflow._core import dtype as dtypes
from rillflow._core.annotations import Device, Spec, Tensor
from rillflow._core.device import META
from rillflow._core.spec import make_spec
from rillflow._core.tensor import shape_only
from rillflow.serialization._format import Damaged, Unreadable, check_counts
from rillflow.serialization._input import Input

_LENGTH_SIZE = 8
_DTYPES = {
    "BOOL": dtypes.bool_, "U8": dtypes.uint8, "U16": dtypes.uint16, "U32": dtypes.uint32,
    "U64": dtypes.uint64, "I8": dtypes.int8, "I16": dtypes.int16, "I32": dtypes.int32,
    "I64": dtypes.int64, "F8_E4M3": dtypes.float8_e4m3fn, "F8_E5M2": dtypes.float8_e5m2,
    "F16": dtypes.float16, "BF16": dtypes.bfloat16, "F32": dtypes.float32, "F64": dtypes.float64,
    "C64": dtypes.complex64,
}  # fmt: skip


def begins(head: bytes) -> bool:
    """Whether a file starts in this format: the length's last byte is 0, and `{` follows."""
    return head[_LENGTH_SIZE - 1 : _LENGTH_SIZE + 1] == b"\0{"


def _entry(name: str, entry: Any) -> tuple[int, Spec]:
    """A tensor's offset and spec."""
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [_, _] as offsets}:
            if dtype not in _DTYPES:
                raise Unreadable(f"{name} has the dtype {dtype}, which rillflow lacks")
            spec = make_spec(check_counts(f"the sizes of {name}", shape), _DTYPES[dtype])
            start, end = check_counts(f"the offsets of {name}", offsets)
            if end - start != spec.span:
                raise Damaged(f"{name} has {end - start} bytes, not {spec.span}")
            return start, spec
    raise Damaged(f"{name} needs a dtype, a shape and two offsets")


def read(input: Input, device: Device) -> dict[str, Tensor]:
    table = _lazy.module("json").loads(
        input.read(int.from_bytes(input.read(_LENGTH_SIZE), "little"))
    )
    table.pop("__metadata__", None)
    entries = {name: _entry(name, entry) for name, entry in table.items()}
    first, end = input.file.tell(), 0
    for start, size in sorted((start, spec.span) for start, spec in entries.values()):
        if start != end:
            raise Damaged(f"its tensors overlap or leave a gap at offset {min(start, end)}")
        end += size
    if end != input.size - first:
        raise Damaged(f"it has {input.size - first} bytes of values, not {end}")
    if device is META:
        return {name: shape_only(spec.on(META)) for name, (_, spec) in entries.items()}
    return {
        name: input.tensor(first + start, spec).to(device)
        for name, (start, spec) in entries.items()
    }
