"""Empty instances of the classes that every call makes, in half the time of `object.__new__`."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

_TAKES_NO_ARGUMENTS = 0x4


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


# Python calls such a method as `function(self, NULL)`, which is `PyType_GenericAlloc(cls, 0)`.
_ALLOCATE = _MethodDefinition(
    b"allocate",
    ctypes.cast(ctypes.pythonapi.PyType_GenericAlloc, ctypes.c_void_p),
    _TAKES_NO_ARGUMENTS,
)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_ALLOCATE))  # Its methods may outlive this module.
_bind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@functools.cache
def allocator(cls: Any) -> Callable[[], Any]:
    """A function that gives an instance of a Python class, with all its slots unset."""
    return _bind(ctypes.addressof(_ALLOCATE), cls, None)
