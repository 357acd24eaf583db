"""Asking for fresh memory's pages all at once."""

import ctypes
import mmap
import sys

from rillflow import _system

_POPULATE_WRITE = 23  # Linux before 5.14 refuses this advice, which does no harm.
_FEWEST_BYTES = 8 * mmap.PAGESIZE

_advise = getattr(_system.c_library(), "madvise", None) if sys.platform == "linux" else None
if _advise is not None:
    _advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def populate(memory: memoryview) -> None:
    """A hint that all of these bytes are about to be written.

    Otherwise a read from a file stops for a fault at each page, which takes longer than its copy.
    """
    if _advise is not None and len(memory) >= _FEWEST_BYTES:
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        before = address % mmap.PAGESIZE
        _advise(address - before, before + len(memory), _POPULATE_WRITE)
