"""The use of the GPUs' memory. The figures are zero until a GPU has been used."""

from __future__ import annotations

from rillflow._backends.cuda import gpus, runtime
from rillflow._core.annotations import DeviceLike
from rillflow.cuda._devices import chosen_gpu, is_initialized


def _figures(caller: str, device: DeviceLike | None) -> tuple[int, int, int, int]:
    """The bytes that are allocated and reserved, and then the peaks of both."""
    if not is_initialized():
        return 0, 0, 0, 0
    (backend := chosen_gpu(caller, device)._backend).enter()
    usage = backend.usage
    return usage.allocated, usage.reserved, usage.peak_allocated, usage.peak_reserved


def memory_allocated(device: DeviceLike | None = None) -> int:
    """The bytes of GPU memory that tensors hold."""
    return _figures("memory_allocated", device)[0]


def memory_reserved(device: DeviceLike | None = None) -> int:
    """The bytes of GPU memory that are held, by tensors or for reuse."""
    return _figures("memory_reserved", device)[1]


def max_memory_allocated(device: DeviceLike | None = None) -> int:
    """The most bytes of GPU memory that tensors have held at once."""
    return _figures("max_memory_allocated", device)[2]


def max_memory_reserved(device: DeviceLike | None = None) -> int:
    """The most bytes of GPU memory that have been held at once."""
    return _figures("max_memory_reserved", device)[3]


def reset_peak_memory_stats(device: DeviceLike | None = None) -> None:
    """Start the peaks again from what is held now."""
    if is_initialized():
        (backend := chosen_gpu("reset_peak_memory_stats", device)._backend).enter()
        usage = backend.usage
        usage.peak_allocated, usage.peak_reserved = usage.allocated, usage.reserved


def reset_accumulated_memory_stats(device: DeviceLike | None = None) -> None:
    """Count failed allocations from zero again."""
    if is_initialized():
        usage = chosen_gpu("reset_accumulated_memory_stats", device)._backend.usage
        usage.retries = usage.failures = 0


def ipc_collect() -> None:
    """Does nothing: other processes get copies of tensors, so none holds this one's memory."""


def mem_get_info(device: DeviceLike | None = None) -> tuple[int, int]:
    """The free and the total bytes of a GPU, counting other processes too."""
    memory = chosen_gpu("mem_get_info", device)._backend
    return memory.run(runtime.cupy().cuda.runtime.memGetInfo)


def empty_cache() -> None:
    """Give idle GPU memory back to the driver."""
    for gpu in list(gpus.used.values()):
        gpu._backend.enter()
        gpu._backend.usage.release_idle()


def memory_stats(device: DeviceLike | None = None) -> dict[str, int]:
    """The bytes in use, now and at their peaks, and failed allocations, under PyTorch's keys."""
    allocated, reserved, most_allocated, most_reserved = _figures("memory_stats", device)
    usage = chosen_gpu("memory_stats", device)._backend.usage if is_initialized() else None
    return {
        "num_alloc_retries": usage.retries if usage else 0,
        "num_ooms": usage.failures if usage else 0,
        "active_bytes.all.current": allocated, "active_bytes.all.peak": most_allocated,
        "allocated_bytes.all.current": allocated, "allocated_bytes.all.peak": most_allocated,
        "reserved_bytes.all.current": reserved, "reserved_bytes.all.peak": most_reserved,
    }  # fmt: skip


def memory_summary(device: DeviceLike | None = None, abbreviated: bool = False) -> str:
    """A small table of the bytes that are allocated and reserved. It is always `abbreviated`."""
    figures = [f"{n / 2**20:12,.1f}" for n in _figures("memory_summary", device)]
    rows = ("allocated", *figures[::2]), ("reserved", *figures[1::2])
    return "\n".join("{:<10}{:>12}{:>12}".format(*row) for row in [("MiB", "now", "peak"), *rows])


def reset_max_memory_allocated(device: DeviceLike | None = None) -> None:
    """An older name of `reset_peak_memory_stats`."""
    reset_peak_memory_stats(device)
