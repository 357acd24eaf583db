"""A loader's pool of worker processes: starting them, sending requests and reading replies."""

from __future__ import annotations

import collections
import contextlib
import copy
import importlib
import os
import pickle
import signal
import socket
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rillflow.utils.data._fetcher import EndOfStream, Fetcher
from rillflow.utils.data._ipc import Receiver
from rillflow.utils.data._worker import WATCH_SECONDS, WorkerInfo, serve

preparations: list[Callable[[], object]] = [lambda: importlib.import_module("numpy.random")]
"""Run before workers are forked, to load once what each of them would load in every epoch."""

_GRACE_SECONDS = 2
"""How long workers have to end, before they are killed."""

_Reply = tuple[bool, Any]
"""Whether a batch was made, and the batch or the exception."""


def _delivered(reply: _Reply) -> Any:
    if reply[0]:
        return reply[1]
    raise copy.copy(reply[1])  # The original would form a cycle that keeps the workers alive.


@dataclass(eq=False)
class _Worker:
    number: int
    process: Any
    messages: Any
    files: socket.socket
    receiver: Receiver = field(default_factory=Receiver)

    def tell(self, message: bytes | list[int]) -> None:
        """Send a pickled request, or the numbers of segments that are free again."""
        with contextlib.suppress(ConnectionError):  # Its death is reported in its turn.
            self.messages.send(message)

    def next_descriptor(self) -> int:
        sent, descriptors, _, _ = socket.recv_fds(self.files, 1, 1)
        if not sent:
            raise EOFError
        if not descriptors:
            raise RuntimeError("DataLoader: too many files are open to receive a batch")
        return descriptors[0]

    def death(self) -> RuntimeError:
        self.process.join(1)
        how = f"with exit code {(code := self.process.exitcode)}"
        if code is not None and -code in list(signal.Signals):
            hint = ", perhaps for lack of memory" * (code == -signal.SIGKILL)
            how = f"killed by {signal.Signals(-code).name}{hint}"
        return RuntimeError(
            f"DataLoader: worker {self.number} (pid {self.process.pid}) died, {how}"
        )


@contextlib.contextmanager
def _holding_ctrl_c() -> Iterator[None]:
    """Deliver a Ctrl-C only after the block. Python drops one that comes in a fork's callbacks."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and callable(handler := signal.getsignal(signal.SIGINT))):
        yield
        return
    held: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


@_holding_ctrl_c()
def _stop(workers: list[_Worker], owner: int) -> None:
    """Stop the workers. Each may finish its batch, since it may hold a lock or be writing."""
    if os.getpid() != owner:  # A later fork must not stop them.
        return
    for worker in workers:
        with contextlib.suppress(OSError):
            worker.files.shutdown(socket.SHUT_WR)  # Unlike a message, this cannot block.
    deadline = time.monotonic() + _GRACE_SECONDS
    for worker in workers:
        worker.process.join(max(deadline - time.monotonic(), 0))
        worker.process.kill()
    for worker in workers:
        worker.process.join()
        worker.messages.close()
        worker.files.close()
        worker.receiver.segments.clear()


class WorkerPool:
    """Worker processes. They end with the pool, on `stop()`, or after a pass if not persistent."""

    def __init__(
        self,
        fetcher: Fetcher,
        count: int,
        seed: int,
        initialise: Callable[[int], None] | None,
        context: Any,
        persistent: bool,
    ) -> None:
        import multiprocessing  # Slow to import, and only loaders with workers need it.

        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        for prepare in preparations if context.get_start_method() == "fork" else ():
            prepare()
        self._workers: list[_Worker] = []
        self._pending: collections.deque[_Worker] = collections.deque()
        self._epoch, self._persistent, self._warned = 0, persistent, False
        self.stop = weakref.finalize(self, _stop, self._workers, os.getpid())
        try:
            with _holding_ctrl_c():
                for number in range(count):
                    info = WorkerInfo(number, count, seed + number, fetcher.dataset)
                    self._start(context, info, fetcher, initialise)
        except BaseException:
            self.stop()
            raise

    def _start(self, context: Any, info: WorkerInfo, *arguments: Any) -> None:
        (messages, their_messages), (files, their_files) = context.Pipe(), socket.socketpair()
        files.setblocking(True)
        with their_messages, their_files:
            arguments = info, *arguments, their_messages, their_files
            (process := context.Process(target=serve, args=arguments, daemon=True)).start()
        self._workers.append(_Worker(info.id, process, messages, files))

    def _ready(self, timeout: float, in_order: bool) -> _Worker:
        """Wait for the worker whose reply is next, while watching all of them."""
        from multiprocessing.connection import wait

        wanted = [self._pending[0]] if in_order else list(dict.fromkeys(self._pending))
        deadline = time.monotonic() + (timeout or float("inf"))
        while (left := deadline - time.monotonic()) > 0:
            ready = wait([worker.messages for worker in wanted], min(left, WATCH_SECONDS))
            for worker in self._workers:
                if not worker.process.is_alive():
                    raise worker.death()
            if ready:
                return next(worker for worker in wanted if worker.messages in ready)
        raise RuntimeError(
            f"DataLoader: timed out, with no batch within the timeout of {timeout} s"
        )

    def _read(self, worker: _Worker) -> _Reply:
        try:
            reply = worker.messages.recv()
        except (EOFError, OSError):
            raise worker.death() from None
        if isinstance(reply, Exception):
            return False, reply
        if reply.shortage and not self._warned:
            self._warned = True
            warnings.warn(
                f"DataLoader: {reply.shortage}, so batches go through a pipe, which is slower."
                " Enlarge it (Docker's --shm-size), or lower num_workers or prefetch_factor",
                stacklevel=5,
            )
        try:
            return True, worker.receiver.unpack(reply, worker.next_descriptor)
        except (EOFError, ConnectionError):
            raise worker.death() from None

    def _receive(self, timeout: float, in_order: bool) -> tuple[_Worker, _Reply]:
        try:
            for worker in self._workers:  # The sooner they are back, the fewer segments it takes.
                if returns := worker.receiver.returns():
                    worker.tell(returns)
            self._pending.remove(worker := self._ready(timeout, in_order))
            return worker, self._read(worker)
        except BaseException as error:
            for worker in self._workers if isinstance(error, RuntimeError) else ():
                worker.process.kill()  # One is dead or stuck, and the others may wait for it.
            self.stop()  # A reply may be half read.
            raise

    def _ask(self, worker: _Worker, requests: Iterator[Any]) -> None:
        try:
            indices = next(requests)
        except StopIteration:
            return
        try:
            worker.tell(pickle.dumps((self._epoch, indices)))
            self._pending.append(worker)
        except BaseException:
            self.stop()  # The request may be half written.
            raise

    def batches(
        self, requests: Iterator[Any], prefetch: int, timeout: float, in_order: bool
    ) -> Iterator[Any]:
        """One pass, which can go on after a failed batch. Workers keep `prefetch` batches ahead."""
        while self._pending:  # What an abandoned pass had asked for.
            self._receive(timeout, in_order=False)
        self._epoch += 1
        for worker in self._workers * prefetch:
            self._ask(worker, requests)
        return map(_delivered, self._replies(self._epoch, requests, timeout, in_order))

    def _replies(
        self, epoch: int, requests: Iterator[Any], timeout: float, in_order: bool
    ) -> Iterator[_Reply]:
        while self._pending and self._epoch == epoch:
            worker, reply = self._receive(timeout, in_order)
            if reply[0] or not isinstance(reply[1], EndOfStream):
                self._ask(worker, requests)
                yield reply
            del reply  # Or its segment could not go back before the next one comes.
        if not self._persistent:
            self.stop()  # As a finalizer, it would drop a Ctrl-C.
