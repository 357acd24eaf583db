"""The CPU's side of what `rillflow.cuda` offers, for programs that choose a device by name."""

from rillflow.cpu import amp

__all__ = ["amp", "current_device", "device_count", "is_available", "set_device", "synchronize"]


def is_available() -> bool:
    """True: there is always a CPU."""
    return True


def device_count() -> int:
    """1: all cores count as one device."""
    return 1


def current_device() -> str:
    """Always "cpu"."""
    return "cpu"


def set_device(device: object) -> None:
    """Does nothing, as every index names the same CPU."""


def synchronize(device: object = None) -> None:
    """Does nothing, as every operator has finished by the time it returns."""
