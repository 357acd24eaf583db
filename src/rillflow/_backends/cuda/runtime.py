"""Finding the driver, CuPy, NVIDIA's libraries and the GPUs, or else why there are none."""

import ctypes
import functools
import importlib
import sys
from typing import Any, NamedTuple

from rillflow import _extras

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

OUT_OF_MEMORY = 2
"""The `status` of such an error, from the driver and from the runtime."""


class OutOfMemoryError(RuntimeError):
    """A GPU's memory is exhausted. When main memory is, the error is a plain `RuntimeError`."""

    __module__ = "rillflow.cuda"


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
def library(name: str) -> Any:
    """The driver, "cuda", or one of NVIDIA's libraries, such as "cublas"."""
    if name == "cuda":
        return ctypes.CDLL(_DRIVER)
    found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name)
    return ctypes.CDLL(found.abs_path)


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
