"""What programs ask before they choose a device, whatever its maker.

>>> flow.accelerator.current_accelerator().type if flow.accelerator.is_available() else "cpu"
'cpu'
"""

from rillflow._core.device import Device
from rillflow.cuda import current_stream, device_count, is_available, set_stream, synchronize

__all__ = [
    "current_accelerator",
    "current_stream",
    "device_count",
    "is_available",
    "set_stream",
    "synchronize",
]


def current_accelerator(check_available: bool = False) -> Device | None:
    """The kind of accelerator that rillflow can use, or None. Availability is always checked."""
    return Device("cuda") if is_available() else None
