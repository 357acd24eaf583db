"""Host names: which mean this host alone, and where to listen for each."""

from __future__ import annotations

import contextlib
import ipaddress
import socket


def _is_named_loopback(name: str) -> bool:
    return any("localhost" in label or "loopback" in label for label in name.lower().split("."))


def is_loopback(name: str) -> bool:
    """Whether a name or a number can only mean the host that uses it."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return _is_named_loopback(name)


def listening_host(name: str) -> str | None:
    """Where to listen, for other hosts to get through by this name. None is every address.

    Many systems resolve their own name to loopback, such as 127.0.1.1. That does not tell which of
    their addresses the name has for others.
    """
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(name))
    if _is_named_loopback(name):
        return name
    found = (ipaddress.ip_address(row[4][0]) for row in socket.getaddrinfo(name, None))
    return None if any(address.is_loopback for address in found) else name


def listen(host: str | None, port: int) -> socket.socket:
    """A listening socket on one address of a host, IPv4 if it has one. None is every address."""
    if host is None:
        return socket.create_server(("", port), backlog=socket.SOMAXCONN)
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda row: row[0] != socket.AF_INET)
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
