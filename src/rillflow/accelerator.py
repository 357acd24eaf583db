"""What programs ask before they choose a device, whatever its maker.

>>> flow.accelerator.current_accelerator().type if flow.accelerator.is_available() else "cpu"
'cpu'
"""

from rillflow._core.device import Device
from rillflow.cuda import current_device as current_device_index
from rillflow.cuda import (
    current_stream,
    device_count,
    empty_cache,
    is_available,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
    set_stream,
    synchronize,
)
from rillflow.cuda import device as device_index
from rillflow.cuda import mem_get_info as get_memory_info
from rillflow.cuda import set_device as set_device_index

__all__ = [
    "current_accelerator",
    "current_device_index",
    "current_stream",
    "device_count",
    "device_index",
    "empty_cache",
    "get_memory_info",
    "is_available",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "set_device_index",
    "set_stream",
    "synchronize",
]


def current_accelerator(check_available: bool = False) -> Device | None:
    """The kind of accelerator that rillflow can use, or None. Availability is always checked."""
    return Device("cuda") if is_available() else None
