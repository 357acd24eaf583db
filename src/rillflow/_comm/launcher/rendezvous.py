"""Where a job's launchers meet. It runs in the first host's launcher.

A launcher says `node`, and is told `welcome` or `end`. Then it reports `exited` and `failed`, and
is told `start` and `end`. Ranks do not connect. Each speaks MPI's process manager interface (PMI-1)
to its own launcher, which passes the lines on as `pmi`. That is how MPI passes round its addresses.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from asyncio import CancelledError
from collections.abc import Callable

from rillflow._comm.launcher.links import Link, Message, elapse

_MOST_UNIDENTIFIED = 128


class Rendezvous:
    """Decides when a job starts, and how it ends. It heeds only launchers that it admitted."""

    def __init__(
        self, job: str, nodes: int, per_node: int, timeout: float, log: Callable[[str], None]
    ) -> None:
        self._job, self._nodes, self._per_node, self._timeout = job, nodes, per_node, timeout
        self._log = log
        self._name = f"rillflow_{secrets.token_hex(8)}"  # MPI names its shared memory after it.
        self._unidentified: list[Link] = []
        self._launchers: dict[int, Link] = {}
        self._values = {"PMI_process_mapping": f"(vector,(0,{nodes},{per_node}))"}
        self._at_barrier: list[int] = []
        self._initialized: set[int] = set()
        self._finalized: set[int] = set()
        self._exited: set[int] = set()
        self._started = self._ended = False
        self._tasks = [asyncio.create_task(self._check_arrivals())]
        self.all_disconnected = asyncio.Event()
        """Set once the job has ended, and every launcher has hung up."""

    def cancel(self) -> None:
        """Another launcher has turned out to be node 0."""
        for task in self._tasks:
            task.cancel()

    def _end(self, failure: str, grace: float = 0) -> None:
        """The first outcome stands. An empty one is success. Ranks get `grace` seconds to end."""
        if not self._ended:
            self._ended = True
            for launcher in self._launchers.values():
                launcher.send("end", failure=failure, grace=grace)

    async def _check_arrivals(self) -> None:
        await elapse(self._timeout)
        if not self._started and (missing := set(range(1, self._nodes)) - self._launchers.keys()):
            self._end(f"the nodes {sorted(missing)} did not arrive within {self._timeout:g} s")

    async def _check_starts(self) -> None:
        """MPI starts on all ranks together, and by itself would wait for ever."""
        await elapse(self._timeout)
        if late := sorted(set(range(self._nodes * self._per_node)) - self._initialized):
            self._end(f"the ranks {late} kept the others waiting for {self._timeout:g} s")

    def _check_exits(self) -> None:
        if self._initialized and (early := self._exited - self._finalized):
            self._end(f"rank {min(early)} exited early, while the others needed it")
        elif len(self._exited) == self._nodes * self._per_node:
            self._end("")

    def serve_own(self, link: Link) -> None:
        """The connection from this host's launcher."""
        self._tasks.append(asyncio.create_task(self._serve(link, is_own=True)))

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A connection from anyone."""
        self._unidentified.append(link := Link(reader, writer))
        if (
            len(self._unidentified) > _MOST_UNIDENTIFIED
        ):  # If it was a launcher, it will come again.
            self._unidentified.pop(0).close()
        await self._serve(link, is_own=False)

    async def _serve(self, link: Link, is_own: bool) -> None:
        with contextlib.closing(link), contextlib.suppress(KeyError, ValueError, CancelledError):
            hello: Message = await anext(link.messages(), {})
            if link in self._unidentified:
                self._unidentified.remove(link)
            if hello["cmd"] != "node" or self._ended:
                return
            if hello["number"] == "-1":  # It takes any number that is free.
                free = set(range(1, self._nodes)) - self._launchers.keys()
                hello["number"] = str(min(free, default=self._nodes))
            if refusal := self._refusal(hello, is_own):
                self._log(f"turned a launcher away: {refusal}")
                return link.send("end", failure=refusal)
            if not is_own:
                link.keep_alive(self._timeout)
            await self._serve_launcher(int(hello["number"]), link)

    def _refusal(self, hello: Message, is_own: bool) -> str:
        node = int(hello["number"])
        if hello["job"] != self._job:
            return (
                f"node 0 runs the job {self._job!r}, and node {node} runs {hello['job'][:200]!r};"
                " if those are one job, give all its hosts one --rdzv_id"
            )
        if (int(hello["nodes"]), int(hello["per_node"])) != (self._nodes, self._per_node):
            shape = f"--nnodes {self._nodes} and --nproc_per_node {self._per_node}"
            return f"node 0 has {shape}, and node {node} differs"
        if not is_own and (self._started or node in self._launchers or not 0 < node < self._nodes):
            return f"--node_rank {node} is not free"
        return ""

    async def _serve_launcher(self, node: int, link: Link) -> None:
        self._launchers[node] = link
        link.send("welcome", number=node)
        if len(self._launchers) == self._nodes:
            self._started = True
            for launcher in self._launchers.values():
                launcher.send("start")
        try:
            async for message in link.messages():
                if message["cmd"] == "pmi":
                    pairs = (word.partition("=")[::2] for word in message["line"].split())
                    self._serve_rank(int(message["rank"]), dict(pairs))
                elif message["cmd"] == "exited":
                    self._exited.add(int(message["rank"]))
                    self._check_exits()
                elif message["cmd"] == "failed":
                    if node and not self._started:
                        return link.send("end", failure=message["failure"], grace=0)
                    self._end(message["failure"], float(message["grace"]))
        finally:
            del self._launchers[node]  # Until the start, another may take its place.
            if self._started or node == 0:
                self._end(f"node {node} was lost")
            if self._ended and not self._launchers:
                self.all_disconnected.set()

    def _serve_rank(self, rank: int, message: Message) -> None:
        size = self._nodes * self._per_node

        def answer(line: str, to: int = rank) -> None:
            if launcher := self._launchers.get(to // self._per_node):
                launcher.send("pmi", rank=to, line=f"cmd={line}\n")

        match message.get("cmd"):
            case "init":
                if not self._initialized:
                    self._tasks.append(asyncio.create_task(self._check_starts()))
                self._initialized.add(rank)
                self._check_exits()
                answer("response_to_init pmi_version=1 pmi_subversion=1 rc=0")
            case "get_maxes":
                answer("maxes kvsname_max=256 keylen_max=64 vallen_max=1024")
            case "get_appnum":
                answer("appnum appnum=0")
            case "get_universe_size":
                answer(f"universe_size size={size}")
            case "get_my_kvsname":
                answer(f"my_kvsname kvsname={self._name}")
            case "put":
                self._values[message["key"]] = message["value"]
                answer("put_result rc=0 msg=success")
            case "get" if message["key"] in self._values:
                answer(f"get_result rc=0 msg=ok value={self._values[message['key']]}")
            case "get":
                answer("get_result rc=-1 msg=unknown_key value=unknown")
            case "barrier_in":
                self._at_barrier.append(rank)
                if len(self._at_barrier) == size:
                    while self._at_barrier:
                        answer("barrier_out rc=0", self._at_barrier.pop())
            case "finalize":
                self._finalized.add(rank)
                answer("finalize_ack")
            case "abort":
                self._end(f"rank {rank} aborted, with code {message.get('exitcode')}")
