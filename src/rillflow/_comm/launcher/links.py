"""The connections between a job's launchers. Every message is a line of `key=value` words."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from urllib.parse import quote, unquote

Message = dict[str, str]

TICK_SECONDS = 0.5


async def elapse(seconds: float) -> None:
    """Sleep for so much of the time in which this process runs. A pause counts as one tick."""
    while seconds > 0:
        await asyncio.sleep(min(seconds, TICK_SECONDS))
        seconds -= TICK_SECONDS


async def within(seconds: float, event: asyncio.Event) -> None:
    """Wait for an event, but no longer than `elapse` would."""
    waits = [asyncio.ensure_future(x) for x in (event.wait(), elapse(seconds))]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()


class Link:
    """One end of a connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._heard = False
        self._watch: asyncio.Task[None] | None = None

    def send(self, cmd: str, **fields: object) -> None:
        if not self._writer.is_closing():
            pairs = {"cmd": cmd, **fields}.items()
            words = (f"{key}={quote(str(value), errors='replace')}" for key, value in pairs)
            self._writer.write(" ".join(words).encode() + b"\n")

    async def messages(self) -> AsyncIterator[Message]:
        """Until the connection ends, or brings what is no message."""
        with contextlib.suppress(OSError, ValueError):
            while (line := await self._reader.readline()).endswith(b"\n"):
                self._heard = True
                pairs = (word.split("=") for word in line.decode().split())
                yield {key: unquote(value) for key, value in pairs}

    def keep_alive(self, timeout: float) -> None:
        """Send heartbeats, and hang up once the other end has been silent beyond the timeout."""
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # TCP would give up after some 15 minutes.
            with contextlib.suppress(OSError):
                option = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 2**31 - 1
                self._writer.get_extra_info("socket").setsockopt(*option)
        self._watch = asyncio.create_task(self._beat(timeout))

    async def _beat(self, timeout: float) -> None:
        silence = 0.0
        while silence <= timeout + 2 * TICK_SECONDS:  # A pause begins and ends between beats.
            self.send("alive")
            self._heard = False
            await asyncio.sleep(TICK_SECONDS)
            silence = 0.0 if self._heard else silence + TICK_SECONDS
        self._writer.transport.abort()

    def close(self) -> None:
        if self._watch:
            self._watch.cancel()
        self._writer.close()
