"""Where a tensor's elements live."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from rillflow._core.backend import Backend
from rillflow._core.modes import caches, modes

if TYPE_CHECKING:
    from rillflow._core.tensor import Tensor

T = TypeVar("T")

_TYPES = ("cpu", "cuda", "meta", "mps", "xpu")

NO_BACKEND = Backend()
"""That of `meta`, of placements, and of a device that is only a name."""


class Device:
    """A kind of processor and, optionally, its number.

    Tensors on `"meta"` have a shape and a dtype but no elements. As a context manager, a device
    becomes the default for new tensors in this thread.

    >>> with flow.device("meta"):
    ...     flow.zeros(10**6, 10**6).device
    device(type='meta')
    """

    __module__, __qualname__ = "rillflow", "device"
    __slots__ = ("_backend", "index", "type")
    type: str
    index: int | None
    _kind: str | None = None  # Which handler takes a factory's call for this device.
    _backend: Backend

    def __init__(self, type: DeviceLike, index: int | None = None) -> None:
        text = f"cuda:{type}" if isinstance(type, int) else type
        if not isinstance(text, str | Device):
            raise TypeError(f"device: expected a name such as 'cpu', got {type!r}")
        text = str(text) if index is None else f"{text}:{index}"
        match = re.fullmatch(r"([a-z]+)(?::(\d+))?", text)
        if match is None or match[1] not in _TYPES:
            names = ", ".join(_TYPES)
            raise RuntimeError(f"device: expected one of {names}, or 'type:index', got {text!r}")
        self.type, self.index = match[1], None if match[2] is None else int(match[2])
        self._backend = NO_BACKEND

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and (self.type, self.index) == (other.type, other.index)

    def __hash__(self) -> int:
        return hash((self.type, self.index))

    def __reduce__(self) -> tuple[object, ...]:
        return Device, (str(self),)

    @property
    def _local(self) -> Device:
        """Where this process keeps its part, for a device that spans several."""
        return self

    def _broadcast_object(self, value: T) -> T:
        """The first process's value, for a device that spans several."""
        return value

    def _from_data(self, tensor: Tensor) -> Tensor:
        """Prepare a CPU tensor, which every process built from Python data, to be moved here."""
        return tensor

    def __enter__(self) -> Device:
        modes.devices += (self,)
        return self

    def __exit__(self, *exception: object) -> None:
        modes.devices = modes.devices[:-1]


DeviceLike: TypeAlias = Device | str | int

CPU, META = Device("cpu"), Device("meta")
_default = CPU

_finders: dict[str, Callable[[int | None], Device]] = {
    "cpu": lambda index: CPU,
    "meta": lambda index: META,
}


def register_cpu(backend: Backend) -> None:
    CPU._backend = backend


def register_accelerators(type: str, find: Callable[[int | None], Device]) -> None:
    """`find(index)` gives the one object for a device, with its back end. None is the current."""
    _finders[type] = find


def current_accelerator() -> Device | None:
    """The current device of the first kind of accelerator that this machine has."""
    for find in _finders.values():
        with contextlib.suppress(RuntimeError):  # There is none of that kind.
            if (device := find(None))._backend.has_device_memory:
                return device
    return None


def usable_device(device: DeviceLike | None) -> Device:
    """The device that a new tensor goes on: the one named, or else the default."""
    if device is None:
        device = modes.devices[-1] if modes.devices else _default
    if isinstance(device, Device) and (
        device._backend is not NO_BACKEND or device is META or device._kind
    ):
        return device
    named = Device(device)
    if named.type not in _finders:
        raise RuntimeError(
            f"device '{named}' is not available: tensors can be on 'cpu', 'cuda' or 'meta'"
        )
    return _finders[named.type](named.index)


def set_default(device: DeviceLike | None) -> None:
    """Choose where new tensors go, outside any `with device(...)` block."""
    global _default
    _default = CPU if device is None else usable_device(device)
    caches.clear()
