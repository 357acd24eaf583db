"""The `Store` interface, the table behind every store, and the stores within one process."""

from __future__ import annotations

import copy
import datetime
import struct
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

from rillflow import _system
from rillflow._comm.errors import DistStoreError, QueueEmptyError
from rillflow._comm.waiting import attempts, seconds_in
from rillflow._core.checks import as_int, describe

DEFAULT_TIMEOUT = datetime.timedelta(seconds=300)
LENGTH = struct.Struct("<Q")


def packed(parts: Sequence[bytes]) -> bytes:
    """Byte strings as one, each after its length."""
    return b"".join(LENGTH.pack(len(part)) + part for part in parts)


def unpacked(data: bytes) -> list[bytes]:
    """The inverse of `packed`. It leaves out a last part that is cut short."""
    parts, start = [], LENGTH.size
    while start <= len(data):
        if (end := start + LENGTH.unpack_from(data, start - LENGTH.size)[0]) > len(data):
            break
        parts.append(data[start:end])
        start = end + LENGTH.size
    return parts


def apply(table: MutableMapping[bytes, bytes], request: Sequence[bytes]) -> list[bytes]:
    """Carry out a request, which is a verb and its arguments. A bad one is a `ValueError`."""
    match request:
        case [b"set", key, value]:
            table[key] = value
        case [b"append", key, value]:
            table[key] = table.get(key, b"") + value
        case [b"get", *keys]:
            return [table[key] for key in keys if key in table]
        case [b"check", *keys]:
            return [b""] * all(key in table for key in keys)
        case [b"add", key, amount]:
            table[key] = b"%d" % (int(table.get(key, b"0")) + int(amount))
            return [table[key]]
        case [b"compare_set", key, expected, desired]:
            if table.get(key, b"") == expected:
                table[key] = desired
            return [table.get(key, expected)]
        case [b"delete", key]:
            return [b""] * (table.pop(key, None) is not None)
        case [b"keys"]:
            return list(table)
        case [b"pop", key]:
            if items := unpacked(table.get(key, b"")):
                table[key] = packed(items[1:])
            return items[:1]
        case _:
            raise ValueError("the store has no such request")
    return []


def _encoded(name: str, text: Any) -> bytes:
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"Store: {name} must be a string or bytes, not {describe(text)}")
    return text.encode() if isinstance(text, str) else bytes(text)


class Store:
    """Bytes under names, which several processes or threads share.

    `get` and `wait` wait for a key for as long as `timeout`; zero is no limit. To form a job, a
    subclass needs only `set`, `get` and `check`.

    >>> store = flow.distributed.HashStore()
    >>> store.set("name", "first")
    >>> store.get("name"), store.add("count", 2)
    (b'first', 2)
    """

    _timeout = DEFAULT_TIMEOUT
    _prefix = b""
    _is_on_one_host = False
    """Whether only processes on this host can reach it."""

    def _request(self, *request: bytes) -> list[bytes]:
        raise NotImplementedError(f"{type(self).__name__} does not define this operation")

    def _routes(self) -> tuple[str, str]:
        """This host's address on the way to the store, and a name by which others may know it."""
        return "", ""

    def _key(self, key: Any) -> bytes:
        return self._prefix + _encoded("a key", key)

    def _keys(self, keys: Any) -> list[bytes]:
        if not isinstance(keys, list | tuple):
            raise TypeError(f"Store: keys must be a list, not {describe(keys)}")
        return list(map(self._key, keys))

    def _until(self, found: Callable[[], Any], keys: Any, timeout: Any = None) -> Any:
        for _ in attempts(seconds := seconds_in(self.timeout if timeout is None else timeout)):
            if result := found():
                return result
        raise DistStoreError(f"{type(self).__name__}: timed out after {seconds:g} s for {keys!r}")

    @property
    def timeout(self) -> datetime.timedelta:
        """How long `get` and `wait` wait."""
        return self._timeout

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        """Change `timeout`."""
        seconds_in(timeout)
        self._timeout = timeout

    def set(self, key: str, value: str | bytes) -> None:
        """Give a key a value."""
        self._request(b"set", self._key(key), _encoded("a value", value))

    def append(self, key: str, value: str | bytes) -> None:
        """Add to the end of a key's value, which starts empty."""
        self._request(b"append", self._key(key), _encoded("a value", value))

    def get(self, key: str) -> bytes:
        """A key's value, once it has one."""
        return self._until(lambda: self._request(b"get", self._key(key)), key)[0]

    def add(self, key: str, amount: int) -> int:
        """Add to a counter, which starts at 0, and return its new value."""
        request = b"add", self._key(key), b"%d" % as_int("amount", amount)
        try:
            return int(self._request(*request)[0])
        except ValueError:
            raise ValueError(f"add: the value of {key!r} must be a whole number") from None

    def compare_set(
        self, key: str, expected_value: str | bytes, desired_value: str | bytes
    ) -> bytes:
        """Set a key if it has the expected value, or none is expected. Returns what it then has."""
        values = (_encoded("a value", x) for x in (expected_value, desired_value))
        return self._request(b"compare_set", self._key(key), *values)[0]

    def check(self, keys: Sequence[str]) -> bool:
        """Whether all the keys have values now."""
        return bool(self._request(b"check", *self._keys(keys)))

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        """Wait until all the keys have values."""
        self._until(lambda: self.check(keys), keys, timeout)

    def delete_key(self, key: str) -> bool:
        """Remove a key, and tell whether it was there."""
        return bool(self._request(b"delete", self._key(key)))

    def list_keys(self) -> list[str]:
        """The keys that have values."""
        keys = (key for key in self._request(b"keys") if key.startswith(self._prefix))
        return [key.removeprefix(self._prefix).decode(errors="replace") for key in keys]

    def num_keys(self) -> int:
        """The number of keys that have values."""
        return len(self._request(b"keys"))

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        """`get` for each key."""
        self.wait(keys)
        return [self.get(key) for key in keys]

    def multi_set(self, keys: Sequence[str], values: Sequence[str | bytes]) -> None:
        """`set` for each key and its value."""
        if len(self._keys(keys)) != len(values):
            raise ValueError(f"multi_set: got {len(keys)} keys, but {len(values)} values")
        for key, value in zip(keys, values, strict=True):
            self.set(key, value)

    def queue_push(self, key: str, value: str | bytes) -> None:
        """Put a value at the end of a key's queue."""
        self.append(key, packed([_encoded("a value", value)]))

    def queue_pop(self, key: str, block: bool = True) -> bytes:
        """Take the first value of a key's queue. With `block`, wait for one."""
        if block:
            return self._until(lambda: self._request(b"pop", self._key(key)), key)[0]
        if not (first := self._request(b"pop", self._key(key))):
            raise QueueEmptyError(f"queue_pop: the queue {key!r} is empty")
        return first[0]

    def queue_len(self, key: str) -> int:
        """The number of values in a key's queue."""
        return len(unpacked(b"".join(self._request(b"get", self._key(key)))))

    def barrier(self, key: str, world_size: int, timeout: datetime.timedelta | None = None) -> None:
        """Wait until `world_size` callers have come with this key."""
        self.add(key, 1)
        self._until(lambda: self.add(key, 0) >= world_size, key, timeout)

    def has_extended_api(self) -> bool:
        """Whether it has `append`, `multi_get` and `multi_set`."""
        return type(self)._request is not Store._request

    def clone(self) -> Store:
        """Another handle on the same values."""
        return copy.copy(self)


class HashStore(Store):
    """A store for the threads of one process."""

    _is_on_one_host = True

    def __init__(self) -> None:
        self._table: dict[bytes, bytes] = {}
        self._lock = _system.fork_safe_lock()

    def _request(self, *request: bytes) -> list[bytes]:
        with self._lock:
            return apply(self._table, request)


class PrefixStore(Store):
    """Another store, with a prefix and a slash before every key."""

    def __init__(self, prefix: str, store: Store) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"PrefixStore: store must be a Store, not {describe(store)}")
        self._store, self._is_on_one_host = store, store._is_on_one_host
        self._prefix = store._prefix + _encoded("prefix", prefix) + b"/"
        self._timeout = store.timeout

    @property
    def underlying_store(self) -> Store:
        """The store that holds the values."""
        return self._store

    def _routes(self) -> tuple[str, str]:
        return self._store._routes()

    def _request(self, *request: bytes) -> list[bytes]:
        if type(store := self._store)._request is not Store._request:
            return store._request(*request)
        match request:  # A user's store has only the public methods.
            case [b"set", key, value]:
                store.set(key.decode(), value)
                return []
            case [b"get", key]:
                return [store.get(key.decode())]
            case [b"add", key, amount]:
                return [b"%d" % store.add(key.decode(), int(amount))]
            case [b"check", *keys]:
                return [b""] * store.check([key.decode() for key in keys])
            case [b"compare_set", key, expected, desired]:
                return [store.compare_set(key.decode(), expected, desired)]
            case [b"delete", key]:
                return [b""] * store.delete_key(key.decode())
        return store._request(*request)
