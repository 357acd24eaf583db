"""Ranks meet through a store, and connect to each other.

Each rank says hello with a fresh nonce. Rank 0 publishes the *roster* of the hellos that it sees.
A rank that finds its own hello there starts to listen, and answers with its address and the
roster's digest. When all answers fit, rank 0 publishes them. So what an earlier job left in the
store does no harm. All values are JSON.

Ranks on one host connect through local sockets, and only to their own user. A connection proves
that it knows the roster, without sending it. Listeners close once all ranks are connected.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import json
import os
import secrets
import selectors
import socket
import struct
import time
from typing import Any

from rillflow import _system
from rillflow._comm import addresses
from rillflow._comm.environment import Place
from rillflow._comm.errors import DistNetworkError, DistStoreError
from rillflow._comm.stores.store import Store
from rillflow._comm.waiting import attempts

_PROOF = struct.Struct("<I32s")
_CONNECTING_SECONDS = 120.0


class Listeners(contextlib.ExitStack):
    """A rank's listening sockets. `address` has a local name, or a host and a port, or both."""

    def __init__(self, store: Store, hosts: list[str], rank: int) -> None:
        super().__init__()
        self.sockets: list[socket.socket] = []
        self.address: dict[str, Any] = {}
        has_local = _system.has_local_sockets()
        if has_local and hosts.count(hosts[rank]) > 1:
            self.sockets.append(local := self.enter_context(socket.socket(socket.AF_UNIX)))
            self.address["local"] = f"rillflow-{secrets.token_hex(16)}"
            local.bind(f"\0{self.address['local']}")
            local.listen(socket.SOMAXCONN)
        if (is_spread := len(set(hosts)) > 1) or not has_local:
            host, shown = _own_address(store) if is_spread else ("127.0.0.1", "127.0.0.1")
            self.sockets.append(self.enter_context(addresses.listen(host, 0)))
            self.address |= {"host": shown, "port": self.sockets[-1].getsockname()[1]}


def _own_address(store: Store) -> tuple[str | None, str]:
    """Where to listen for other hosts, and what to tell them."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        address = _system.interface_address(interface)
        return address, address
    address, name = store._routes()
    if address and not addresses.is_loopback(address):
        return address, address
    return addresses.listening_host(name := name or socket.gethostname()), name


class Meeting:
    """One rank's attempt to form a job."""

    def __init__(self, store: Store, place: Place, seconds: float) -> None:
        self._store, self._place, self._seconds = store, place, seconds
        self._hello = [secrets.token_hex(16), _system.host_identity(), place.size]
        self._roster: list[Any] = []
        self._digest = ""
        self._missing = [0]
        self._listeners: Listeners | None = None
        self.was_seen = False
        """Whether rank 0 has taken note of this rank."""

    @property
    def hosts(self) -> list[str]:
        return [hello[1] for hello in self._roster]

    def _set(self, key: str, value: Any) -> None:
        self._store.set(f"rillflow/{key}", json.dumps(value).encode())

    def _get(self, key: str) -> list[Any]:
        """An empty list if there is nothing, or nothing that a rank wrote."""
        with contextlib.suppress(ValueError):
            if self._store.check([key := f"rillflow/{key}"]):
                return value if isinstance(value := json.loads(self._store.get(key)), list) else []
        return []

    def connections(self) -> dict[int, socket.socket]:
        try:
            self._set(f"hello/{self._place.rank}", self._hello)
            for _ in attempts(self._seconds):
                if self._place.rank == 0:
                    self._lead()
                if listening := self._follow():
                    return self._connect(listening)
        finally:
            if self._listeners is not None:
                self._listeners.close()
        raise DistStoreError(
            f"rank {self._place.rank} of {self._place.size} waited {self._seconds:g} s for the"
            f" ranks {self._missing} to arrive; `timeout` or RILLFLOW_TIMEOUT sets that limit"
        )

    def _lead(self) -> None:
        ranks = range(self._place.size)
        roster = [hello if len(hello := self._get(f"hello/{r}")) == 3 else [] for r in ranks]
        if roster != self._get("roster"):
            self._set("roster", roster)
        elif roster == self._roster:
            answers = [self._get(f"answer/{rank}") for rank in ranks]
            self._missing = [rank for rank in ranks if answers[rank][:1] != [self._digest]]
            if not self._missing:
                self._set("addresses", [self._digest, *(answer[-1] for answer in answers)])

    def _follow(self) -> list[dict[str, Any]]:
        """Every rank's address, once rank 0 has published them."""
        rank, size = self._place
        if self._digest and (found := self._get("addresses"))[:1] == [self._digest]:
            return found[1:]
        if not (hello := self._get(f"hello/{rank}")):  # The last job's file has been removed.
            self._set(f"hello/{rank}", self._hello)
        elif hello != self._hello:
            raise DistStoreError(f"another process has also come as rank {rank}")
        if self._hello not in (roster := self._get("roster")):
            return []
        self.was_seen = True
        if len(roster) != size:
            raise ValueError(f"world_size is {size} on rank {rank}, but {len(roster)} on rank 0")
        if missing := [other for other, hello in enumerate(roster) if not hello]:
            self._missing = missing
        elif roster != self._roster or not self._get(f"answer/{rank}"):
            self._answer(roster)
        return []

    def _answer(self, roster: list[Any]) -> None:
        self._roster = roster
        self._digest = hashlib.sha256(json.dumps(roster).encode()).hexdigest()
        if self._store._is_on_one_host and len(set(self.hosts)) > 1:
            raise DistStoreError("the store is for one host, but a rank says it is on another")
        if self._listeners is not None:
            self._listeners.close()
        try:
            self._listeners = Listeners(self._store, self.hosts, self._place.rank)
        except OSError as error:
            raise DistNetworkError(f"cannot listen for the other ranks: {error}") from None
        self._set(f"answer/{self._place.rank}", [self._digest, self._listeners.address])

    def _proof(self, sender: int, receiver: int) -> bytes:
        message = f"{sender} to {receiver}".encode()
        return _PROOF.pack(sender, hmac.digest(self._digest.encode(), message, "sha256"))

    def _connect(self, listening: list[dict[str, Any]]) -> dict[int, socket.socket]:
        """Each rank calls those below it, and takes the calls of those above."""
        seconds = min(max(self._seconds, 10), _CONNECTING_SECONDS)
        with contextlib.ExitStack() as stack:
            made = {
                other: stack.enter_context(self._call(other, listening[other], seconds))
                for other in range(self._place.rank)
            }
            self._take_calls(made, stack, time.monotonic() + seconds)
            stack.pop_all()
        return made

    def _call(self, other: int, address: dict[str, Any], seconds: float) -> socket.socket:
        is_near = self.hosts[other] == self._hello[1]
        try:
            with contextlib.ExitStack() as attempt:
                if is_near and _system.has_local_sockets():
                    attempt.enter_context(connection := socket.socket(socket.AF_UNIX))
                    connection.connect(f"\0{address['local']}")
                    if _system.is_anothers_socket(connection):
                        raise PermissionError("it runs as another user")
                else:
                    connection = socket.create_connection(
                        (address["host"], address["port"]), seconds
                    )
                    attempt.enter_context(connection)
                connection.sendall(self._proof(self._place.rank, other))
                attempt.pop_all()
        except OSError as error:
            where = "this host" if is_near else f"{address['host']}:{address['port']}"
            raise DistNetworkError(f"cannot connect to rank {other} at {where}: {error}") from None
        return connection

    def _take_calls(
        self, made: dict[int, socket.socket], stack: contextlib.ExitStack, deadline: float
    ) -> None:
        """Callers are read side by side, so that a silent stranger holds nobody up."""
        rank, size = self._place
        wanted = {self._proof(other, rank): other for other in range(rank + 1, size)}
        unidentified: dict[socket.socket, bytes] = {}
        assert self._listeners is not None
        with selectors.DefaultSelector() as selector:
            for listener in self._listeners.sockets:
                selector.register(listener, selectors.EVENT_READ)
            while wanted and (left := deadline - time.monotonic()) > 0:
                for ready in [key.fileobj for key, _ in selector.select(left)]:
                    assert isinstance(ready, socket.socket)
                    if ready not in unidentified:
                        caller = stack.enter_context(ready.accept()[0])
                        if _system.is_anothers_socket(caller):
                            caller.close()
                        else:
                            unidentified[caller] = b""
                            selector.register(caller, selectors.EVENT_READ)
                        continue
                    part = b""
                    with contextlib.suppress(OSError):
                        part = ready.recv(_PROOF.size - len(unidentified[ready]))
                    unidentified[ready] += part
                    if not part or len(unidentified[ready]) == _PROOF.size:
                        selector.unregister(ready)
                        if (other := wanted.pop(unidentified.pop(ready), None)) is None:
                            ready.close()
                        else:
                            made[other] = ready
        for stranger in unidentified:
            stranger.close()
        if wanted:
            raise DistNetworkError(f"the ranks {sorted(wanted.values())} did not connect")
