"""Calling one of NVIDIA's C libraries from a table, which a test compares with its header."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

from rillflow._backends.cuda import runtime

_TYPES = {
    "p": ctypes.c_void_p, "i": ctypes.c_int, "u": ctypes.c_uint, "q": ctypes.c_int64,
    "Q": ctypes.c_uint64,
}  # fmt: skip


class Bindings:
    """`signatures` has a letter for each parameter: p for a pointer, or else `struct`'s.

    Each function returns a status. For any but 0, `fail(name, status)` is called.
    """

    def __init__(
        self, library: str, signatures: Mapping[str, str], fail: Callable[[str, int], None]
    ) -> None:
        self._library, self._signatures, self._fail = library, signatures, fail

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in self._signatures:
            raise AttributeError(name)
        address = ctypes.cast(getattr(runtime.library(self._library), name), ctypes.c_void_p)
        types = (_TYPES[letter] for letter in self._signatures[name])
        function: Any = ctypes.cast(address, ctypes.CFUNCTYPE(ctypes.c_int, *types))

        def checked(*arguments: Any) -> None:
            if status := function(*arguments):
                self._fail(name, status)

        setattr(self, name, checked)
        return checked
