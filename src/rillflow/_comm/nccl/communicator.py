"""One of NCCL's communicators, with a watchdog.

NCCL waits without end for a rank that has died, on the host and in its kernels. So a thread makes
the communicator, aborts it if some work fails or takes too long, and destroys it. Whoever needs
that thread waits only for a while.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rillflow._comm.errors import DistBackendError
from rillflow._comm.nccl import library
from rillflow._comm.nccl.library import functions as nccl

if TYPE_CHECKING:
    from rillflow._backends.cuda.backend import CudaBackend

_TICK_SECONDS, _PATIENCE_SECONDS, _CLOSING_SECONDS = 0.1, 1.0, 10.0
_LEAST_SECONDS = 60.0  # Finding the links between GPUs takes this long on some machines.


@dataclass
class _Pending:
    name: str
    seconds: float
    end: Any = None
    """The event after it, once NCCL has queued it."""
    deadline: float | None = None
    """Its time runs only once the work before it is done."""


class NcclCommunicator:
    def __init__(
        self, backend: CudaBackend, size: int, position: int, unique_id: bytes, seconds: float
    ) -> None:
        self._backend, self.handle = backend, None
        self._pending: collections.deque[_Pending] = collections.deque()
        self._failure: str | None = None
        self._is_reported = False
        self._calling = threading.Lock()
        self._started, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(
            target=self._serve, args=(size, unique_id, position), name="rillflow-nccl", daemon=True
        )
        self._thread.start()
        if not self._started.wait(seconds := max(seconds, _LEAST_SECONDS)):
            self._fail(f"the ranks did not connect within {seconds:g} s")
        backend.after_waiting.append(self._report)

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or reason

    def check(self, name: str) -> None:
        if self._failure is not None:
            self._is_reported = True
            raise DistBackendError(f"{name}: NCCL cannot be used any more: {self._failure}")

    def _report(self) -> None:
        """An abort lets the streams go on, so the program must not read their results unwarned."""
        if self._failure is not None and not self._is_reported:
            self._is_reported = True
            raise DistBackendError(f"a collective's results are invalid: {self._failure}")

    @contextlib.contextmanager
    def queuing(self, name: str, seconds: float) -> Iterator[int]:
        """Give the current stream's handle. NCCL's calls in the block start together."""
        stream = self._backend.enter()
        with self._calling:
            self.check(name)
            self._pending.append(work := _Pending(name, seconds))
            try:
                nccl.ncclGroupStart()
                try:
                    yield stream.handle
                finally:
                    nccl.ncclGroupEnd()
                work.end = stream.mark()
            except BaseException as error:  # The other ranks may have queued their parts.
                self._fail(f"{name} met {type(error).__name__}: {error}")
                if isinstance(error, DistBackendError):
                    self.check(name)
                raise
        self.check(name)

    def _serve(self, size: int, unique_id: bytes, position: int) -> None:
        try:
            self._backend.enter()
            self.handle = library.init_rank(size, unique_id, position)
            self._started.set()
            while self._failure is None and (self._pending or not self._closing.is_set()):
                time.sleep(_TICK_SECONDS / 10 if self._closing.is_set() else _TICK_SECONDS)
                self._inspect()
        except Exception as error:
            self._fail(str(error))
        self._started.set()
        if self.handle is not None:
            self._end()

    def _inspect(self) -> None:
        pending = self._pending
        while pending and pending[0].end is not None and pending[0].end.done:
            pending.popleft()
        if not pending:
            return
        work, now = pending[0], time.monotonic()
        nccl.ncclCommGetAsyncError(self.handle, ctypes.byref(status := ctypes.c_int()))
        if status.value not in (0, library.ncclInProgress):
            library.fail(f"in {work.name}, NCCL", status.value)
        work.deadline = work.deadline or now + work.seconds
        if now > work.deadline:
            self._fail(
                f"{work.name} waited {work.seconds:g} s for the other ranks' GPUs; the group's"
                " timeout or RILLFLOW_TIMEOUT sets that limit"
            )

    def _end(self) -> None:
        """A call that still holds the lock after a while is stuck, and the abort releases it."""
        is_locked = self._calling.acquire(timeout=_PATIENCE_SECONDS)
        end = nccl.ncclCommDestroy if self._failure is None else nccl.ncclCommAbort
        if self._failure is None:
            self._failure, self._is_reported = "its job has ended", True
        if is_locked:
            self._calling.release()
        with contextlib.suppress(DistBackendError):
            end(self.handle)

    def close(self) -> None:
        """Have it end after its work, of which the other ranks may be in need."""
        self._closing.set()

    def join(self) -> None:
        while self._thread.is_alive() and self._failure is None:
            self._thread.join(_TICK_SECONDS)
        self._thread.join(_CLOSING_SECONDS)
