"""OneFlow's pickles, whose tensors hold NumPy arrays or name a subfolder.

Tensors, dtypes and arrays are all pickled as an empty object and then its state. We put a blank
in the object's place and make the real one from the state, so that no `__setstate__` runs on it:
NumPy's believes flags that can make it take numbers for pointers.
"""

from __future__ import annotations

import functools
import pickle
import re
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rillflow._core.annotations import DType, Size, Tensor
from rillflow._core.dtype import bfloat16, float32, uint8
from rillflow._core.spec import make_spec
from rillflow._core.tensor import adopt
from rillflow.nn.parameter import Parameter
from rillflow.serialization import _oneflow_folders
from rillflow.serialization._format import Damaged, Placer, Unreadable, check_counts
from rillflow.serialization._input import Input, read_array
from rillflow.serialization._unpickler import GuardedUnpickler, refusal

_VERSION = 1
_PLAIN_TYPE_CODE = re.compile(r"[biufcSU]\d{1,4}")


def begins(head: bytes) -> bool:
    return head.startswith(pickle.PROTO) and b"protocol_version" in head


class _Placeholder:
    """A placeholder for an object, until the pickle gives its state."""

    def __init__(self, finish: Callable[[Any], Any]) -> None:
        self.finish = finish
        self.result: Any = self


class _Memo(dict[int, Any]):
    def __getitem__(self, key: int) -> Any:
        value = super().__getitem__(key)
        return value.result if isinstance(value, _Placeholder) else value


def _numpy_dtype(code: str, state: Any) -> np.dtype:
    if not _PLAIN_TYPE_CODE.fullmatch(code):
        raise refusal(f"make a NumPy array of type {code}")
    return np.dtype(code).newbyteorder(state[1])


def _array(data: Any, dtype: np.dtype, shape: Any, order: str) -> np.ndarray:
    if not isinstance(dtype, np.dtype) or not isinstance(data, bytes | bytearray | np.ndarray):
        raise Damaged("an array lacks its dtype or its values")
    array = np.frombuffer(data, dtype).reshape(check_counts("sizes", shape), order=order)  # type: ignore[call-overload]
    return array if array.flags.writeable else array.copy("K")


def _array_from_state(state: Any) -> np.ndarray:
    _, shape, dtype, is_fortran, data = state
    return _array(data, dtype, shape, "F" if is_fortran else "C")


class Unpickler(GuardedUnpickler):
    def __init__(
        self,
        input: Input,
        folder: Path | None,
        place: Placer,
        mapped: bool,
        trusted: bool,
        **options: Any,
    ) -> None:
        self._folder, self._place, self._mapped = folder, place, mapped
        self._waiting = 0
        classes = {
            "Tensor": self._blank_class(self._tensor),
            "nn.Parameter": self._blank_class(self._parameter),
            "dtype": self._blank_class(_oneflow_folders.dtype_of),
            "Size": Size,
        }
        packages = "oneflow", "oneflow._oneflow_internal"
        names = {f"{top}.{name}": value for top in packages for name, value in classes.items()}
        super().__init__(input, names if trusted else names | self._numpy(), trusted, **options)
        self.memo = _Memo()

    def _blank(self, finish: Callable[[Any], Any]) -> _Placeholder:
        self._waiting += 1
        return _Placeholder(finish)

    def _blank_class(self, finish: Callable[[Any], Any]) -> type:
        return type("Blank", (), {"__new__": lambda cls: self._blank(finish)})

    def _numpy(self) -> dict[str, Any]:
        core = {
            "multiarray._reconstruct": lambda *_: self._blank(_array_from_state),
            "multiarray.scalar": lambda dtype, data: _array(data, dtype, (), "C")[()],
            "numeric._frombuffer": _array,
        }
        return {
            "numpy.ndarray": "ndarray",  # Only named, as an argument of `_reconstruct`.
            "numpy.dtype": lambda code, *_: self._blank(functools.partial(_numpy_dtype, code)),
            **{f"numpy.{top}.{name}": core[name] for top in ("core", "_core") for name in core},
        }

    def _tensor(self, state: Any) -> Tensor:
        match state:
            case {"path": name}:
                if self._folder is None:
                    raise Unreadable("its tensors lie beside it, so load the folder that it is in")
                device = self._place("cpu")
                return _oneflow_folders.read_tensor(self._folder, name, device, self._mapped)
            case {"data": np.ndarray() as array, "dtype": DType() as dtype}:
                held = (float32 if dtype is bfloat16 else dtype)._numpy
                if array.dtype.newbyteorder("=") != held:
                    raise Damaged(f"a tensor of {dtype} holds {array.dtype}")
                tensor = adopt(array, make_spec(array.shape, dtype))
                return tensor.to(self._place(state.get("device", "cpu")))
        raise Damaged("a tensor has neither values nor a path")

    def _parameter(self, state: Any) -> Tensor:
        data = self._tensor(state)
        return Parameter(data, data.is_floating_point() or data.is_complex())

    def load_build(self) -> None:
        if isinstance(blank := self.stack[-2], _Placeholder):
            self.stack[-1] = blank.result = blank.finish(self.stack.pop())
            self._waiting -= 1
        else:
            super().load_build()

    def _load_bytes(self, length: int) -> None:
        """An array's values go straight to their memory: bytes would stay in the memo."""
        is_array_state = len(self.stack) == 4 and isinstance(self.stack[2], np.dtype)
        if is_array_state and not self._trusted:
            source = types.SimpleNamespace(read=self.read)
            self.stack.append(read_array(source, make_spec((length,), uint8)))
        else:
            self.stack.append(self.read(length))

    def load_binbytes(self) -> None:
        self._load_bytes(self._length(4))

    def load_binbytes8(self) -> None:
        self._load_bytes(self._length(8))

    def load(self) -> Any:
        match super().load():
            case {"protocol_version": int(version), "data": data}:
                if version != _VERSION:
                    raise Unreadable(f"its format version, {version}, is unknown")
                if self._waiting:
                    raise Damaged("a tensor or an array has no state")
                return data
        raise Unreadable("it is a pickle, but not a checkpoint")
