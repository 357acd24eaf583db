"""Native code as Python's built-in methods."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

NO_ARGUMENTS, FASTCALL = 0x4, 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def method_definition(name: str, address: int | None, convention: int) -> int:
    """The address of a `PyMethodDef`, which lasts as long as the process."""
    definition = _MethodDefinition(name.encode(), address, convention)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return ctypes.addressof(definition)


bound_method = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
"""From a definition, the method's `self`, and None."""

# Python calls such a method as `function(self, NULL)`, which is `PyType_GenericAlloc(cls, 0)`.
_ALLOCATE = method_definition(
    "allocate",
    ctypes.cast(ctypes.pythonapi.PyType_GenericAlloc, ctypes.c_void_p).value,
    NO_ARGUMENTS,
)


@functools.cache
def allocator(cls: Any) -> Callable[[], Any]:
    """A function that gives an instance with unset slots, in half the time of `object.__new__`."""
    return bound_method(_ALLOCATE, cls, None)
