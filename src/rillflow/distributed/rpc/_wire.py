"""The pickles of calls, results and exceptions.

Claims travel beside a pickle, so that their loans are returned even if it is never loaded.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import threading
import traceback
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from rillflow._core.tensor import Tensor
from rillflow.distributed.rpc._contexts import RecvRpcBackward
from rillflow.distributed.rpc._references import Claim, References
from rillflow.distributed.rpc._workers import WorkerInfo


@functools.cache
def _also_runtime_error(cls: Any) -> type[Exception]:
    """PyTorch turns most classes into `RuntimeError` on the way, so programs catch either."""
    if issubclass(cls, RuntimeError | TypeError | ValueError):
        return cls
    members = {
        "__module__": cls.__module__,
        "__str__": Exception.__str__,
        "__reduce__": lambda error: (_exception, (cls, str(error))),
        "_raised_as": cls,
    }
    return type(cls.__name__, (cls, RuntimeError), members)


def _exception(cls: Any, text: str) -> Exception:
    return _also_runtime_error(cls)(text)


class Failure(NamedTuple):
    """A call's exception. Its class is pickled apart, since the caller may not have it."""

    cls: bytes
    text: str

    @staticmethod
    def of(error: BaseException, worker: WorkerInfo) -> Failure:
        cls = b""
        with contextlib.suppress(Exception):
            cls = pickle.dumps(getattr(error, "_raised_as", type(error)))
        trace = "".join(traceback.format_exception(error))
        return Failure(cls, f"On {worker}:\n{trace}")

    def exception(self) -> Exception:
        with contextlib.suppress(Exception):
            if issubclass(cls := pickle.loads(self.cls), Exception):
                return _exception(cls, self.text)
        return RuntimeError(self.text)


class Packet(NamedTuple):
    parts: list[bytes]
    claims: list[Claim]
    tensors: list[Tensor]
    """Those whose gradients are to come back."""


class _Loading(threading.local):
    claims: Sequence[Claim] = ()
    node: RecvRpcBackward | None = None


_loading = _Loading()


def _claim(index: int) -> Claim:
    return _loading.claims[index]


def _tracked(tensor: Tensor) -> Tensor:
    node = _loading.node
    return tensor.requires_grad_() if node is None else node.adopt(tensor)


class _Pickler(pickle.Pickler):
    def __init__(self, packet: Packet, references: References, tracks: bool) -> None:
        # Protocol 4 writes only `bytes`, so the parts cannot change before they go out.
        super().__init__(types.SimpleNamespace(write=packet.parts.append), protocol=4)
        self._packet, self._references, self._tracks = packet, references, tracks

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Claim:
            if value.table is not self._references:
                raise RuntimeError("an RRef is of no use after shutdown()")
            self._packet.claims.append(value)
            return _claim, (len(self._packet.claims) - 1,)
        if isinstance(value, Tensor):
            if value.is_global or value.device._backend.has_device_memory:
                way = ".to_local()" if value.is_global else ".cpu()"
                raise RuntimeError(f"RPC carries only local tensors on the CPU; use {way}")
            if self._tracks and type(value) is Tensor and value.requires_grad:
                self._packet.tensors.append(value)
                return _tracked, (value.detach(),)
        return NotImplemented


def encode(value: Any, references: References, tracks: bool) -> Packet:
    """With `tracks`, plain tensors that require gradients stay in the autograd graph."""
    packet = Packet([], [], [])
    _Pickler(packet, references, tracks).dump(value)
    return packet


def decode(data: Any, claims: Sequence[Claim], node: RecvRpcBackward | None) -> Any:
    _loading.claims, _loading.node = claims, node
    try:
        return pickle.loads(data)
    finally:
        _loading.claims, _loading.node = (), None
