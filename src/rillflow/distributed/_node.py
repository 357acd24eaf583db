"""One host's share of a job: its ranks, from their start until none is left."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote

from rillflow import _system
from rillflow._distributed import world
from rillflow._jit import cores
from rillflow.distributed._rendezvous import SILENCE_SECONDS, Rendezvous, messages, send

_GRACE_SECONDS, _HEARTBEAT_SECONDS = 2.0, 0.5
_TAIL_BYTES = 2000


class _Rank(asyncio.SubprocessProtocol):
    """A rank's process. Its last words on stderr are kept, to say why it failed."""

    def __init__(self, number: int, stderr: BinaryIO) -> None:
        self.number, self._stderr, self._tail = number, stderr, b""
        self.exited, self._drained = asyncio.Event(), asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self.process = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        self._stderr.write(data)
        self._stderr.flush()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._drained.set()

    def process_exited(self) -> None:
        self.exited.set()

    async def failure(self) -> str:
        """Once it has ended: why it failed, or nothing."""
        await self.exited.wait()
        with contextlib.suppress(TimeoutError):  # A child of its own may hold the pipe open.
            await asyncio.wait_for(self._drained.wait(), 0.2)
        status = self.process.get_returncode() or 0
        if status < 0:
            names = {known.value: known.name for known in signal.Signals}
            return f"rank {self.number} was killed by {names.get(-status, f'signal {-status}')}"
        last_line = self._tail.decode(errors="replace").strip().rpartition("\n")[2]
        words = f"; its last words: {last_line}" if last_line else ""
        return f"rank {self.number} exited with status {status}{words}" if status else ""


class Node:
    def __init__(self, options: Namespace, command: list[str]) -> None:
        self._options, self._command = options, command
        self._address = options.master_addr, options.master_port
        self._ranks: list[_Rank] = []
        self._cleanup = contextlib.ExitStack()
        self._stop_signal = signal.SIGTERM

    async def run(self) -> str:
        """Why the job failed, or nothing."""
        with self._cleanup, _system.Children() as self._children:
            try:
                if self._options.node_rank == 0:
                    await self._open_rendezvous()
                return await self._follow(*await self._connect())
            except OSError as error:
                return str(error)
            finally:
                await self._stop_ranks()

    async def _open_rendezvous(self) -> None:
        options = self._options
        rendezvous = Rendezvous(options.nnodes, options.nproc_per_node, options.timeout)
        host, port = self._address if options.nnodes > 1 else ("127.0.0.1", 0)
        try:
            server = await asyncio.start_server(rendezvous.serve, host, port)
        except OSError as error:
            raise OSError(f"cannot listen at {host}:{port}: {error.strerror}") from None
        self._cleanup.callback(server.close)
        self._address = host, server.sockets[0].getsockname()[1]

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        (host, port), timeout = self._address, self._options.timeout
        deadline = time.monotonic() + timeout
        while (remaining := deadline - time.monotonic()) > 0:
            with contextlib.suppress(OSError):
                return await asyncio.wait_for(asyncio.open_connection(host, port), remaining)
            await asyncio.sleep(_HEARTBEAT_SECONDS)
        raise OSError(f"node 0 did not answer at {host}:{port} within {timeout:g} s")

    async def _follow(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> str:
        options, loop = self._options, asyncio.get_running_loop()
        self._cleanup.callback(writer.close)
        shape = {"nodes": options.nnodes, "per_node": options.nproc_per_node}
        send(writer, "node", number=options.node_rank, **shape)

        def give_up(failure: str) -> None:
            send(writer, "exited", failure=quote(failure))

        async def beat() -> None:
            while True:
                send(writer, "alive")
                await asyncio.sleep(_HEARTBEAT_SECONDS)

        async def watch(local_rank: int) -> None:
            try:
                rank = await self._start(local_rank)
            except OSError as error:
                return give_up(f"node {options.node_rank} cannot start a rank: {error}")
            send(writer, "exited", rank=rank.number, failure=quote(await rank.failure()))

        def interrupt(stop: signal.Signals) -> None:
            loop.call_soon_threadsafe(self._interrupt, stop, give_up)

        self._cleanup.enter_context(_system.catching_stop_signals(interrupt))
        tasks = [loop.create_task(beat())]
        async for message in messages(reader, SILENCE_SECONDS):
            if message.get("cmd") == "start":
                tasks += [loop.create_task(watch(i)) for i in range(options.nproc_per_node)]
            elif message.get("cmd") == "end":
                return unquote(message["failure"])
        return "node 0 was lost"

    def _interrupt(self, stop: signal.Signals, give_up: Callable[[str], None]) -> None:
        self._stop_signal = signal.SIGINT if stop is signal.SIGINT else signal.SIGTERM
        give_up(f"node {self._options.node_rank} was stopped by {stop.name}")

    def _environment(self, rank: int, local_rank: int, channel: int) -> dict[str, str]:
        options = self._options
        per_node, size = options.nproc_per_node, options.nnodes * options.nproc_per_node
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PMI_", "MPI_LOCAL"))}
        settings = {
            "MASTER_ADDR": options.master_addr, "MASTER_PORT": options.master_port,
            "WORLD_SIZE": size, "RANK": rank,
            "LOCAL_WORLD_SIZE": per_node, "LOCAL_RANK": local_rank,
            "PMI_SIZE": size, "PMI_RANK": rank, "PMI_FD": channel,
            "RILLFLOW_LAUNCHED": 1, "RILLFLOW_TIMEOUT": options.timeout,
        }  # fmt: skip
        shared_cores = {"OMP_NUM_THREADS": str(max(1, cores.available() // per_node))}
        return shared_cores | inherited | {name: str(value) for name, value in settings.items()}

    async def _start(self, local_rank: int) -> _Rank:
        number = self._options.node_rank * self._options.nproc_per_node + local_rank
        stdout, stderr = None, sys.stderr.buffer
        if self._options.redirect_stdout_and_stderr:
            folder = Path(self._options.logdir, f"local_rank_{local_rank}")
            folder.mkdir(parents=True, exist_ok=True)
            stdout = self._cleanup.enter_context((folder / "stdout").open("wb"))
            stderr = self._cleanup.enter_context((folder / "stderr").open("wb"))
        with socket.create_connection(self._address, SILENCE_SECONDS) as channel:
            channel.settimeout(None)
            channel.sendall(f"cmd=rank number={number}\n".encode())
            _, rank = await asyncio.get_running_loop().subprocess_exec(
                lambda: _Rank(number, stderr),
                *self._command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                env=self._environment(number, local_rank, channel.fileno()),
                **self._children.options(channel),
            )
        self._ranks.append(rank)
        return rank

    def _running(self) -> list[int]:
        return [rank.process.get_pid() for rank in self._ranks if not rank.exited.is_set()]

    async def _stop_ranks(self) -> None:
        for process in self._running():  # It may be stuck in MPI's start.
            world.unlink_shared_memory(process)
        for request in self._stop_signal, None:
            self._children.stop(self._running(), request)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GRACE_SECONDS):
                    for rank in self._ranks:
                        await rank.exited.wait()
        for rank in self._ranks:
            rank.process.close()
