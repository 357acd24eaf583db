"""NCCL's functions and constants. ctypes releases the GIL, so another thread can end a call."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from rillflow._backends.cuda import runtime
from rillflow._backends.cuda.bindings import Bindings
from rillflow._comm.errors import DistBackendError

ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg = range(5)
ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64 = range(6)
ncclFloat16, ncclFloat32, ncclFloat64, ncclBfloat16 = range(6, 10)
ncclInProgress = 7
NCCL_UNIQUE_ID_BYTES = 128

SIGNATURES = {
    "ncclGetVersion": "p",
    "ncclGetUniqueId": "p",
    "ncclCommGetAsyncError": "pp",
    "ncclCommDestroy": "p",
    "ncclCommAbort": "p",
    "ncclGroupStart": "",
    "ncclGroupEnd": "",
    "ncclAllReduce": "ppQiipp",
    "ncclReduce": "ppQiiipp",
    "ncclBroadcast": "ppQiipp",
    "ncclSend": "pQiipp",
    "ncclRecv": "pQiipp",
}

_OLDEST = 21000  # 2.10 brought bfloat16 and averages.
_MEANINGS = {
    1: "a CUDA call failed", 2: "a system call failed", 3: "an internal error",
    4: "an invalid argument", 5: "invalid usage", 6: "another rank or the network failed",
}  # fmt: skip


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * NCCL_UNIQUE_ID_BYTES),)


INIT_RANK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, UniqueId, ctypes.c_int)
"""`ncclCommInitRank`, which takes a struct by value."""


def fail(name: str, status: int) -> None:
    raise DistBackendError(
        f"{name} reports {_MEANINGS.get(status, f'status {status}')}; NCCL_DEBUG=WARN says more,"
        ' and init_process_group("gloo") does without NCCL'
    )


functions = Bindings("nccl", SIGNATURES, fail)


def version() -> int:
    functions.ncclGetVersion(ctypes.byref(number := ctypes.c_int()))
    return number.value


@functools.cache
def _loads() -> bool:
    try:
        return version() >= _OLDEST
    except (ImportError, OSError, RuntimeError):
        return False


def is_available() -> bool:
    return runtime.probe().gpus > 0 and _loads()


def new_unique_id() -> bytes:
    functions.ncclGetUniqueId(ctypes.byref(made := UniqueId()))
    return bytes(made)


def init_rank(size: int, unique_id: bytes, position: int) -> Any:
    """A communicator on the current GPU. It returns when all ranks have called it."""
    address = ctypes.cast(runtime.library("nccl").ncclCommInitRank, ctypes.c_void_p)
    function, handle = ctypes.cast(address, INIT_RANK), ctypes.c_void_p()
    if status := function(
        ctypes.byref(handle), size, UniqueId.from_buffer_copy(unique_id), position
    ):
        fail("ncclCommInitRank", status)
    return handle.value
