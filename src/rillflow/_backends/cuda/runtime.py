"""Finding the driver, CuPy and the GPUs, or else the reason why there are none."""

import ctypes
import functools
import importlib
import sys
from typing import Any, NamedTuple

from rillflow import _extras

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class Probe(NamedTuple):
    gpus: int
    obstacle: str = ""
    """Why there are no GPUs."""


def _has_driver() -> bool:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


@functools.cache
def cupy() -> Any:
    return importlib.import_module("cupy")  # Takes a second, and most programs never need it.


@functools.cache
def probe() -> Probe:
    if not _has_driver():
        return Probe(0, f"NVIDIA's driver, {_DRIVER}, is not installed")
    try:
        runtime = cupy().cuda.runtime
    except ImportError as error:
        return Probe(0, f"CuPy cannot be imported ({error}); {_extras.advice('cuda')}")
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        return Probe(0, f"CUDA reports {error}")
    return Probe(count, "" if count else "the driver finds no GPU")
