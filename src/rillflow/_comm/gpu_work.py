"""Collectives on a GPU that overlap with the program's other work there.

The calling thread queues one on a stream apart, so that all ranks queue theirs in one order.
Waiting for it makes the current stream wait, and not the host.
"""

from __future__ import annotations

import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._backends.cuda.streams import Stream
from rillflow._comm.communicator import Work
from rillflow._comm.futures import Future
from rillflow._core.modes import switched
from rillflow._core.tensor import Tensor


@functools.cache
def _stream(backend: Any) -> Stream:
    return backend.side_stream(-1)


def _wait_for(backend: Any, event: Any) -> None:
    backend.enter().native.wait_event(event)


class GpuWork(Work):
    """`tensors` are all that the job reads or writes. Their memory is kept until it has ended."""

    def __init__(self, job: Callable[[], list[Any]], tensors: Sequence[Tensor]) -> None:
        backend: Any = tensors[0].device._backend
        if any(x.device._backend is not backend for x in tensors):
            raise ValueError("with async_op, the tensors must be on one GPU")
        for x in tensors:  # Or a view could move it while the other stream uses it.
            if x._storage.is_private:
                x._storage.rewrite()
        arrays = [x._storage.array for x in tensors]
        current, apart, future = backend.enter(), _stream(backend), _GpuFuture()
        apart.wait_for(current)
        backend.local.stream = apart
        try:
            with switched(queue=None):
                future._settle_by(job)
        finally:
            backend.local.stream = current
            backend.enter()
            backend.in_flight.hold(arrays, apart)
        self._backend, end = backend, apart.mark()
        self.order = future.order = functools.partial(_wait_for, backend, end)
        super().__init__(lambda: None, lambda: end.done, future)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Have the current stream wait. With a `timeout`, the host waits too."""
        if timeout:
            super().wait(timeout)
            self._backend.waited()
        self.get_future().value()
        return True

    def is_completed(self) -> bool:
        if done := self._is_completed():
            self._backend.waited()
        return done and self.wait()


class _GpuFuture(Future[list[Any]]):
    """It is done once its work is queued. Its value and its callbacks come after that work."""

    order: Callable[[], None]

    def value(self) -> list[Any]:
        self.order()
        return super().value()

    def _call(self, callback: Callable[[Future[list[Any]]], object]) -> None:
        self.order()
        super()._call(callback)
