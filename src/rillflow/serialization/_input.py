"""Reading a file whose sizes and offsets may be wrong: none is used before it is checked."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from rillflow import _system
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.storage import empty_array
from rillflow._core.tensor import adopt
from rillflow._ops.creation.data import from_numpy
from rillflow.serialization._format import HEAD_SIZE, PIECE_SIZE, Damaged


class Input:
    """A binary file whose reads are checked against its length."""

    def __init__(self, file: IO[bytes], mapped: bool = False) -> None:
        start = file.tell()
        file.seek(0, io.SEEK_END)
        self.file, self.size = file, file.tell()
        self._mapping = np.memmap(file, np.uint8, "c") if mapped and self.size else None
        file.seek(start)

    def head(self) -> bytes:
        """The next few bytes, which stay unread."""
        start = self.file.tell()
        head = self.file.read(HEAD_SIZE)
        self.file.seek(start)
        return head

    def check_span(self, start: int, size: int) -> None:
        if not 0 <= start <= self.size - size:
            raise Damaged(f"{size} bytes should start at {start}, but there are {self.size} in all")

    def read(self, size: int) -> bytes:
        if size > PIECE_SIZE:  # A file allocates all that it is asked for before it reads.
            self.check_span(self.file.tell(), size)
        if len(data := self.file.read(size)) < size:
            raise Damaged("it ends too soon")
        return data

    def readline(self) -> bytes:
        if not (line := self.file.readline()).endswith(b"\n"):
            raise Damaged("it ends too soon")
        return line

    def maps(self, start: int, spec: Spec, byteorder: str = "little") -> bool:
        """Whether `tensor` will leave these elements in the file."""
        usable = spec.numel and start % spec.dtype.itemsize == 0 and byteorder == sys.byteorder
        return self._mapping is not None and bool(usable)

    def tensor(self, start: int, spec: Spec, byteorder: str = "little") -> Tensor:
        """The dense tensor whose elements begin at `start`."""
        self.check_span(start, spec.span)
        if self.maps(start, spec, byteorder):
            return from_numpy(np.ndarray(spec.shape, spec.dtype._numpy, self._mapping, start))
        self.file.seek(start)
        return in_order(read_array(self.file, spec), spec, byteorder)


def read_array(
    file: Any, spec: Spec, observe: Callable[[memoryview], None] | None = None
) -> np.ndarray:
    """Fill a new array in pieces, so that there is never a second copy of it."""
    array = empty_array(spec)
    memory = array.reshape(-1).view(np.uint8).data
    while memory:
        _system.populate(piece := memory[:PIECE_SIZE])
        if hasattr(file, "readinto"):
            count = file.readinto(piece)
        else:
            count = len(data := file.read(len(piece)))
            piece[:count] = data
        if not count:
            raise Damaged("a tensor's values are missing")
        if observe:
            observe(piece[:count])
        memory = memory[count:]
    return array


def in_order(array: np.ndarray, spec: Spec, byteorder: str) -> Tensor:
    return adopt(array if byteorder == sys.byteorder else array.byteswap(inplace=True), spec)


class _Steps(dict[int, Callable[[Any], None]]):
    def __missing__(self, opcode: int) -> Any:
        raise Damaged(f"its pickle has the unknown opcode {opcode:#04x}")


class BoundedUnpickler(pickle._Unpickler):
    """The Python unpickler, with replaceable steps. It refuses lengths that exceed the file."""

    dispatch = _Steps(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, input: Input, **options: Any) -> None:
        super().__init__(input, **options)
        self._input = input

    def __init_subclass__(cls) -> None:
        """A method such as `load_build` takes the place of the step with that name."""
        steps = cls.dispatch.items()
        cls.dispatch = _Steps({code: vars(cls).get(step.__name__, step) for code, step in steps})

    def load(self) -> Any:
        """Run the pickle. This is quicker than Python's loop, which makes three calls an opcode."""
        self.read, self.readline = self._input.read, self._input.readline
        self.stack, self.metastack, self.proto = [], list[Any](), 0
        self.append, read, steps = self.stack.append, self._input.file.read, self.dispatch
        while (opcode := read(1)) != pickle.STOP:
            if not opcode:
                raise Damaged("it ends too soon")
            steps[opcode[0]](self)
        return self.stack.pop()

    def load_frame(self) -> None:
        self._length(8)  # A frame only says how much may be read ahead.

    def _length(self, size: int) -> int:
        length = int.from_bytes(self.read(size), "little")
        self._input.check_span(0, length)
        return length

    def load_bytearray8(self) -> None:
        self.stack.append(bytearray(self.read(self._length(8))))

    dispatch[pickle.FRAME[0]], dispatch[pickle.BYTEARRAY8[0]] = load_frame, load_bytearray8
