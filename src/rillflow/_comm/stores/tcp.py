"""A store that one process serves over TCP.

Both ends start with a greeting. Then each request and each answer is a list of byte strings.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import socket
import threading
import weakref

from rillflow import _system
from rillflow._comm import addresses
from rillflow._comm.errors import DistNetworkError, DistStoreError
from rillflow._comm.stores.store import DEFAULT_TIMEOUT, LENGTH, HashStore, Store, packed, unpacked
from rillflow._comm.waiting import attempts, seconds_in
from rillflow._core.checks import as_int, describe

_GREETING = b"rillflow store 1\n"
_GREETING_SECONDS = 30.0
_LARGEST_REQUEST = 2**30
_ARRIVALS = "init/"

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_shared_servers: weakref.WeakValueDictionary[int, _Server] = weakref.WeakValueDictionary()


def _forget_in_child() -> None:
    """A child's copies would keep the port taken, and the connections open."""
    for inherited in list(_sockets):
        inherited.close()
    _shared_servers.clear()


_system.around_fork(after_in_child=_forget_in_child)


def _read(connection: socket.socket, size: int) -> bytes:
    """Memory grows with what arrives, not with what is announced."""
    data = bytearray()
    while len(data) < size:
        if not (part := connection.recv(min(size - len(data), 2**20))):
            raise ConnectionResetError("the other end hung up")
        data += part
    return bytes(data)


def _receive(connection: socket.socket) -> list[bytes]:
    if (size := LENGTH.unpack(_read(connection, LENGTH.size))[0]) > _LARGEST_REQUEST:
        raise ConnectionAbortedError("a message is too large")
    return unpacked(_read(connection, size))


def _greet(connection: socket.socket) -> None:
    _sockets.add(connection)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(_GREETING_SECONDS)
    connection.sendall(_GREETING)
    if _read(connection, len(_GREETING)) != _GREETING:
        raise ConnectionAbortedError("what listens there is not one of rillflow's stores")
    connection.settimeout(None)


def _serve(connection: socket.socket, table: HashStore) -> None:
    with connection, contextlib.suppress(OSError):
        _greet(connection)
        while True:
            request = _receive(connection)
            try:
                answer = [b"ok", *table._request(*request)]
            except ValueError:
                answer = [b"refused"]
            connection.sendall(packed([packed(answer)]))


def _accept(listener: socket.socket, table: HashStore, served: set[socket.socket]) -> None:
    def serve(connection: socket.socket) -> None:
        _serve(connection, table)
        served.discard(connection)

    while listener.fileno() >= 0:
        with contextlib.suppress(OSError, RuntimeError):  # Descriptors or threads may run out.
            served.add(connection := listener.accept()[0])
            threading.Thread(target=serve, args=(connection,), daemon=True).start()
            continue
        threading.Event().wait(0.01)


def _stop(listener: socket.socket, served: set[socket.socket]) -> None:
    with contextlib.suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)
    listener.close()
    for connection in served.copy():  # An answer on its way still goes out.
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RD)


class _Server:
    """It serves for as long as a store refers to it."""

    def __init__(self, host: str, port: int, descriptor: int | None) -> None:
        try:
            if descriptor is None:
                listener = addresses.listen(addresses.listening_host(host), port)
            else:
                (listener := socket.socket(fileno=descriptor)).listen()
        except OSError as error:
            raise DistNetworkError(f"TCPStore: cannot listen at {host}:{port}: {error}") from None
        _sockets.add(listener)
        listener.settimeout(1.0)  # Some systems do not wake an `accept` whose socket is closed.
        self.port: int = listener.getsockname()[1]
        served: set[socket.socket] = set()
        weakref.finalize(self, _stop, listener, served)
        threading.Thread(target=_accept, args=(listener, HashStore(), served), daemon=True).start()


class _Client:
    def __init__(self, host: str, port: int, seconds: float) -> None:
        self._address, self._lock = (host, port), _system.fork_safe_lock()
        self._connect(seconds)

    def _connect(self, seconds: float) -> None:
        for _ in attempts(seconds):
            try:
                with contextlib.ExitStack() as attempt:
                    connection = socket.create_connection(self._address, min(seconds, 30) or 30)
                    attempt.enter_context(connection)
                    if connection.getsockname() == connection.getpeername():
                        raise ConnectionRefusedError("nothing listens there")
                    _greet(connection)
                    attempt.pop_all()
            except OSError as error:
                failure = error
                if isinstance(error, ConnectionAbortedError):
                    break
            else:
                self.connection, self._process = connection, os.getpid()
                weakref.finalize(self, connection.close)
                return
        host, port = self._address
        raise DistNetworkError(
            f"TCPStore: cannot connect to {host}:{port} within {seconds:g} s: {failure}"
        )

    def request(self, request: tuple[bytes, ...], seconds: float) -> list[bytes]:
        if len(message := packed([packed(request)])) > _LARGEST_REQUEST:
            raise DistStoreError(f"TCPStore: a value must be under {_LARGEST_REQUEST} bytes")
        with self._lock:
            if os.getpid() != self._process or self.connection.fileno() < 0:
                self._connect(0)
            try:
                self.connection.settimeout(min(max(seconds, _GREETING_SECONDS), 2**30))
                self.connection.sendall(message)
                answer = _receive(self.connection)
            except BaseException as error:
                self.connection.close()  # A late answer must not pass for the next one.
                if not isinstance(error, OSError):
                    raise
                host, port = self._address
                raise DistNetworkError(f"TCPStore: lost {host}:{port}: {error}") from None
        if answer[:1] != [b"ok"]:
            raise ValueError("the store refused a request")
        return answer[1:]


class TCPStore(Store):
    """A store that the process with `is_master` serves, and that others connect to.

    The master listens only at `host_name`; port 0 picks a free `port`. With a `world_size` and
    `wait_for_workers`, it waits for that many stores, itself included. Masters in one process share
    a port if they are `multi_tenant`. `use_libuv` is only a hint.

    Whoever reaches the port can read and write every key.
    """

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: datetime.timedelta = DEFAULT_TIMEOUT,
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
        master_listen_fd: int | None = None,
        use_libuv: bool = True,
    ) -> None:
        if not isinstance(host_name, str):
            raise TypeError(f"TCPStore: host_name must be a string, not {describe(host_name)}")
        if not host_name:
            raise ValueError("TCPStore: host_name must name a host, got ''")
        if not 0 <= (port := as_int("port", port)) <= 65535:
            raise ValueError(f"TCPStore: port must be from 0 to 65535, got {port}")
        self.set_timeout(timeout)
        self._server = None
        if is_master:
            shared = _shared_servers.get(port) if multi_tenant else None
            self._server = shared or _Server(host_name, port, master_listen_fd)
            port = self._server.port
            if multi_tenant:
                _shared_servers[port] = self._server
        self._host, self._port = host_name, port
        self._is_on_one_host = addresses.is_loopback(host_name)
        try:
            self._client = _Client(host_name, port, seconds_in(timeout))
            if wait_for_workers:
                self.add(_ARRIVALS, 1)
            if wait_for_workers and is_master and world_size is not None:
                self._until(lambda: self.add(_ARRIVALS, 0) >= world_size, f"{world_size} stores")
        except BaseException:
            self._close()  # The traceback would keep the port taken.
            raise

    @property
    def host(self) -> str:
        """The master's name."""
        return self._host

    @property
    def port(self) -> int:
        """The master's port."""
        return self._port

    def _request(self, *request: bytes) -> list[bytes]:
        return self._client.request(request, seconds_in(self.timeout))

    def _routes(self) -> tuple[str, str]:
        return self._client.connection.getsockname()[0], self._host

    def _close(self) -> None:
        self._server = None
