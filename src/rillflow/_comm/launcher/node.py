"""The launcher on one host: it starts that host's ranks, watches them and stops them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import secrets
import signal
import socket
import subprocess
from collections.abc import Coroutine
from typing import Any

from rillflow import _cores, _system
from rillflow._comm.addresses import listening_host
from rillflow._comm.launcher.links import TICK_SECONDS, Link, Message, elapse, within
from rillflow._comm.launcher.processes import POLL_SECONDS, Output, Rank
from rillflow._comm.launcher.rendezvous import Rendezvous
from rillflow._comm.launcher.settings import STDERR, STDOUT, Settings
from rillflow._comm.mpi.session import unlink_shared_memory

_GRACE_SECONDS = 2.0
_OTHER_LAUNCHERS = ("PMI_", "PMIX_", "MPI_LOCAL", "OMPI_COMM_WORLD_")
"""The variables through which a launcher that started this one would claim our ranks."""


class Node:
    def __init__(self, options: Settings) -> None:
        self._options = options
        self._number = -1 if options.node_rank is None else options.node_rank
        self._nonce = secrets.token_hex(16)  # Ranks without MPI name their store after it.
        self._ranks: list[Rank] = []
        self._channels: dict[int, asyncio.StreamWriter] = {}
        self._outputs: list[Output] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._relays: list[asyncio.Task[None]] = []
        self._link: Link | None = None
        self._rendezvous: Rendezvous | None = None
        self._cleanup = contextlib.ExitStack()
        self._stop_signal, self._grace = signal.SIGTERM, _GRACE_SECONDS
        self._failure, self._ended, self._interrupted = "", asyncio.Event(), asyncio.Event()

    @property
    def failure(self) -> str:
        return self._failure

    @property
    def stopped_by(self) -> signal.Signals | None:
        """The signal that ended the job, whichever of its launchers got it."""
        found = re.fullmatch(r"node -?\d+ was stopped by (SIGINT|SIGTERM|SIGHUP)", self._failure)
        if found:
            return signal.Signals[found[1]]
        return self._stop_signal if self._interrupted.is_set() else None

    async def run(self) -> bool:
        """Whether the job succeeded."""
        loop = asyncio.get_running_loop()
        signals = _system.catching_stop_signals(
            lambda stop: loop.call_soon_threadsafe(self._interrupt, stop)
        )
        with self._cleanup, signals:
            self._stderr = self._output(2)
            with _system.Children() as self._children:
                try:
                    self._spawn(self._follow_rendezvous())
                    await self._ended.wait()
                finally:
                    await self._stop_ranks()
            if self._failure:
                self._log(self._failure)
            self._spawn(self._finish(finished := asyncio.Event()))
            self._spawn(self._finish_if_interrupted(finished))
            await finished.wait()
        return not self._failure

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._report_failure(str(error) if isinstance(error, OSError) else repr(error))

        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(check)

    def _output(self, descriptor: int) -> Output:
        self._outputs.append(output := Output(descriptor))
        self._cleanup.callback(output.close)
        return output

    def _log(self, text: str) -> None:
        self._stderr.write(f"{self._options.program}: {text}\n".encode(errors="backslashreplace"))

    def _end(self, failure: str) -> None:
        """The first outcome stands. An empty one is success."""
        if not self._ended.is_set():
            self._failure = failure
            self._ended.set()

    def _report_failure(self, failure: str) -> None:
        """Let node 0 decide which failure came first. If it does not answer, this one counts."""
        if self._link:
            self._link.send("failed", failure=failure, grace=self._grace)
        asyncio.get_running_loop().call_later(_GRACE_SECONDS * bool(self._link), self._end, failure)

    def _interrupt(self, stop: signal.Signals) -> None:
        self._stop_signal = signal.SIGINT if stop is signal.SIGINT else signal.SIGTERM
        is_first_request = stop is signal.SIGTERM and not self._interrupted.is_set()
        self._grace = self._options.saving_seconds if is_first_request else _GRACE_SECONDS
        self._interrupted.set()
        self._report_failure(f"node {self._number} was stopped by {stop.name}")

    async def _open_rendezvous(self) -> Link:
        """A job on one host opens no port."""
        options = self._options
        host, port = options.master_addr, options.master_port
        rendezvous = Rendezvous(
            options.job, options.nnodes, options.nproc_per_node, options.timeout, self._log
        )
        if options.nnodes > 1:
            try:
                server = await asyncio.start_server(rendezvous.serve, listening_host(host), port)
            except OSError as error:
                if options.node_rank is None:
                    rendezvous.cancel()
                    return await self._connect()
                raise OSError(f"cannot listen at {host}:{port}: {error.strerror}") from None
            self._cleanup.callback(server.close)
        self._number = 0
        ends = [Link(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]
        rendezvous.serve_own(ends[0])
        self._rendezvous = rendezvous
        await self._greet(ends[1])
        return ends[1]

    async def _greet(self, link: Link) -> Message:
        options = self._options
        shape = {"nodes": options.nnodes, "per_node": options.nproc_per_node}
        link.send("node", job=options.job, number=self._number, **shape)
        return await anext(link.messages(), {})

    async def _connect(self) -> Link:
        """Connect to node 0. It retries while something else, such as an old job, has the port."""
        host, port = self._options.master_addr, self._options.master_port

        async def time_out() -> None:
            await elapse(timeout := self._options.timeout)
            if not self._link:
                self._end(f"node 0 did not answer at {host}:{port} within {timeout:g} s")

        self._spawn(time_out())
        while True:
            with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
                link = Link(*await asyncio.open_connection(host, port))
                attempt.callback(link.close)
                answer = await self._greet(link)
                if answer.get("cmd") == "welcome":
                    attempt.pop_all()
                    self._number = int(answer.get("number", self._number))
                    link.keep_alive(self._options.timeout)
                    return link
                if answer.get("cmd") == "end" and answer.get("failure"):
                    self._end(answer["failure"])
            await asyncio.sleep(TICK_SECONDS / 2)

    async def _follow_rendezvous(self) -> None:
        self._link = link = await (
            self._connect() if self._options.node_rank else self._open_rendezvous()
        )
        with contextlib.closing(link):
            async for message in link.messages():
                if message["cmd"] == "start":
                    for local_rank in range(self._options.nproc_per_node):
                        self._spawn(self._watch(link, local_rank))
                elif message["cmd"] == "pmi":
                    if not (channel := self._channels[int(message["rank"])]).is_closing():
                        channel.write(message["line"].encode())
                elif message["cmd"] == "end":
                    self._grace = max(self._grace, float(message["grace"]))
                    return self._end(message["failure"])
        self._end("node 0 was lost")

    async def _watch(self, link: Link, local_rank: int) -> None:
        """Start a rank, relay its PMI socket to the rendezvous, and report how it exits."""
        number = self._number * self._options.nproc_per_node + local_rank
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                requests, self._channels[number] = await asyncio.open_connection(sock=ours)
                self._cleanup.callback(self._channels[number].close)
                rank = await self._start(number, local_rank, theirs)
        except OSError as error:
            return self._report_failure(f"node {self._number} cannot start a rank: {error}")

        async def relay() -> None:
            with contextlib.suppress(OSError):
                async for line in requests:
                    link.send("pmi", rank=number, line=line.decode(errors="replace"))
                    if self._ended.is_set() and line.startswith(b"cmd=finalize"):
                        self._channels[number].write(b"cmd=finalize_ack\n")

        self._relays.append(asyncio.create_task(relay()))
        if failure := await rank.failure():
            return self._report_failure(failure)
        link.send("exited", rank=number)

    def _environment(self, rank: int, local_rank: int, channel: int) -> dict[str, str]:
        options = self._options
        per_node, size = options.nproc_per_node, options.nnodes * options.nproc_per_node
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_OTHER_LAUNCHERS)}
        settings = {
            "PMI_SIZE": size, "PMI_RANK": rank, "PMI_FD": channel, "RILLFLOW_LAUNCHED": self._nonce,
            **options.environment(self._number, local_rank),
        }  # fmt: skip
        shared_cores = {"OMP_NUM_THREADS": str(max(1, _cores.available() // per_node))}
        return shared_cores | inherited | {name: str(value) for name, value in settings.items()}

    async def _start(self, number: int, local_rank: int, channel: socket.socket) -> Rank:
        shown, files = self._options.streams(local_rank)
        outputs: dict[int, list[Output]] = {STDERR: [self._stderr] * (STDERR in shown)}
        stdout: Any = None if STDOUT in shown else subprocess.DEVNULL
        for descriptor, path in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            file = self._cleanup.enter_context(path.open("wb"))
            if descriptor == STDERR:
                outputs[STDERR].append(self._output(file.fileno()))
            elif STDOUT in shown:
                stdout = subprocess.PIPE
                outputs[STDOUT] = [self._output(STDOUT), self._output(file.fileno())]
            else:
                stdout = file
        _, rank = await asyncio.get_running_loop().subprocess_exec(
            lambda: Rank(number, outputs),
            *self._options.command(local_rank),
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
        for task in self._tasks:
            task.cancel()
        for process in self._running():  # It may be stuck in MPI's start.
            unlink_shared_memory(process)
        self._children.stop(self._running(), self._stop_signal)
        waited = 0.0
        while self._running() and waited < self._grace:  # Another signal shortens the grace.
            await asyncio.sleep(POLL_SECONDS)
            waited += POLL_SECONDS
        self._children.stop(self._running(), None)
        await asyncio.gather(*(within(_GRACE_SECONDS, rank.exited) for rank in self._ranks))
        await asyncio.gather(*(within(TICK_SECONDS, rank.drained) for rank in self._ranks))
        for rank in self._ranks:
            rank.process.close()

    async def _finish(self, finished: asyncio.Event) -> None:
        """Stay until the other hosts know the outcome, and all output is written."""
        if self._rendezvous:
            seconds = _GRACE_SECONDS if self._failure else self._options.timeout
            await within(seconds, self._rendezvous.all_disconnected)
        while any(output.backlog for output in self._outputs):
            await asyncio.sleep(POLL_SECONDS)
        finished.set()

    async def _finish_if_interrupted(self, finished: asyncio.Event) -> None:
        await self._interrupted.wait()
        await elapse(_GRACE_SECONDS)
        finished.set()
