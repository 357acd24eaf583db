"""A rank's process, and the forwarding of its stderr to a reader that may be slow."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import signal
import threading
import time

from rillflow._comm.launcher.links import within

POLL_SECONDS = 0.01
_BACKLOG_BYTES, _TAIL_BYTES = 2**24, 2000


class Output:
    """Writes to a file in a thread, so that the launcher never waits for the file's reader."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = os.dup(descriptor)
        self._chunks = queue.SimpleQueue[bytes | None]()
        self._given = self._done = 0
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def backlog(self) -> int:
        return self._given - self._done

    def write(self, data: bytes) -> None:
        self._given += len(data)
        self._chunks.put(data)

    def close(self) -> None:
        self._chunks.put(None)

    def _run(self) -> None:
        while (chunk := self._chunks.get()) is not None:
            rest = memoryview(chunk)
            with contextlib.suppress(OSError):  # The reader has left, or the disk is full.
                while rest:
                    try:
                        rest = rest[os.write(self._descriptor, rest) :]
                    except BlockingIOError:
                        time.sleep(POLL_SECONDS)
            self._done += len(chunk)
        os.close(self._descriptor)


class Rank(asyncio.SubprocessProtocol):
    """A rank's process. The tail of its stderr is kept, to say why it failed."""

    def __init__(self, number: int, outputs: dict[int, list[Output]]) -> None:
        """`outputs` says where each of its piped descriptors goes."""
        self.number, self._outputs, self._tail = number, outputs, b""
        self._open = set(outputs)
        self.exited, self.drained = asyncio.Event(), asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self.process = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
        for output in self._outputs[fd]:
            output.write(data)
        self._throttle(fd)

    def _throttle(self, fd: int) -> None:
        """Pause reading while the backlog is large. A rank that has exited gets a higher limit."""
        pipe = self.process.get_pipe_transport(fd)
        assert isinstance(pipe, asyncio.ReadTransport)
        backlog = max((output.backlog for output in self._outputs[fd]), default=0)
        if backlog > _BACKLOG_BYTES * (16 if self.exited.is_set() else 1):
            pipe.pause_reading()
            asyncio.get_running_loop().call_later(POLL_SECONDS, self._throttle, fd)
        else:
            pipe.resume_reading()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._open.discard(fd)
        if not self._open:
            self.drained.set()

    def process_exited(self) -> None:
        self.exited.set()

    async def failure(self) -> str:
        """Once it has ended: why it failed, or nothing."""
        await self.exited.wait()
        await within(0.2, self.drained)  # A child of its own may hold the pipe open.
        status = self.process.get_returncode() or 0
        if status < 0:
            names = {known.value: known.name for known in signal.Signals}
            return f"rank {self.number} was killed by {names.get(-status, f'signal {-status}')}"
        last_line = self._tail.decode(errors="replace").strip().rpartition("\n")[2]
        words = f"; its last words: {last_line}" if last_line else ""
        return f"rank {self.number} exited with status {status}{words}" if status else ""
