"""Which GPUs there are, and which one is current."""

from __future__ import annotations

from typing import Any, NamedTuple

from rillflow._backends.cuda import gpus, runtime
from rillflow._core.annotations import Device, DeviceLike
from rillflow._core.dispatch.errors import named


def chosen_gpu(caller: str, device: DeviceLike | None) -> gpus.Gpu:
    """The GPU that an argument names, or else the current one."""
    count, obstacle = runtime.probe()
    if not count:
        raise RuntimeError(f"{caller}: there is no GPU, since {obstacle}")
    if (place := Device("cuda" if device is None else device)).type != "cuda":
        raise ValueError(f"{caller}: device must be a GPU, got '{place}'")
    try:
        return gpus.find(place.index)
    except RuntimeError as error:
        raise named(error, caller) from None


def device_count() -> int:
    """How many GPUs rillflow can use."""
    return runtime.probe().gpus


def is_available() -> bool:
    """Whether rillflow can use a GPU. If not, `.cuda()` raises an error that says why."""
    return device_count() > 0


def init() -> None:
    """Start CUDA on the current GPU now, and not at its first use."""
    chosen_gpu("init", None)._backend.enter()


def is_initialized() -> bool:
    """Whether a GPU has been used."""
    return bool(gpus.used)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Whether there is a GPU for bfloat16 tensors. Before Ampere, they are only emulated."""
    return is_available() and (including_emulation or get_device_capability() >= (8, 0))


def is_tf32_supported() -> bool:
    """Whether there is a GPU, and it is Ampere or later."""
    return is_bf16_supported(including_emulation=False)


def current_device() -> int:
    """The number of the GPU that "cuda" stands for in this thread."""
    return chosen_gpu("current_device", None).index


def _is_negative(device: DeviceLike | None) -> bool:
    return isinstance(device, int) and device < 0


def set_device(device: DeviceLike) -> None:
    """Choose the GPU that "cuda" stands for in this thread. A negative number changes nothing."""
    if not _is_negative(device):
        gpus.current.index = chosen_gpu("set_device", device).index


class device:
    """A block in which a GPU is the current one. None or a negative number changes nothing."""

    def __init__(self, device: DeviceLike | None) -> None:
        stays = device is None or _is_negative(device)
        self.idx = -1 if stays else chosen_gpu("device", device).index
        self._outer: list[int] = []

    def __enter__(self) -> None:
        self._outer.append(gpus.current.index)
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        gpus.current.index = self._outer.pop()


class device_of(device):
    """A block in which a tensor's or a storage's GPU is the current one, if it is on any."""

    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.is_cuda else None)


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait for a GPU's work to end. Without a GPU none is pending."""
    if is_available():
        chosen_gpu("synchronize", device)._backend.synchronize()


class DeviceProperties(NamedTuple):
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    warp_size: int
    max_threads_per_multi_processor: int
    regs_per_multiprocessor: int
    shared_memory_per_block: int
    L2_cache_size: int
    is_integrated: int


_KEYS = (
    "major", "minor", "totalGlobalMem", "multiProcessorCount", "warpSize",
    "maxThreadsPerMultiProcessor", "regsPerMultiprocessor", "sharedMemPerBlock", "l2CacheSize",
    "integrated",
)  # fmt: skip


def _properties(caller: str, device: DeviceLike | None) -> DeviceProperties:
    index = chosen_gpu(caller, device).index
    facts = runtime.cupy().cuda.runtime.getDeviceProperties(index)
    return DeviceProperties(facts["name"].decode(), *(facts[key] for key in _KEYS))


def get_device_properties(device: DeviceLike | None = None) -> DeviceProperties:
    """A GPU's `name`, `major`, `minor`, `total_memory` in bytes and other sizes."""
    return _properties("get_device_properties", device)


def get_device_name(device: DeviceLike | None = None) -> str:
    """A GPU's model."""
    return _properties("get_device_name", device).name


def get_device_capability(device: DeviceLike | None = None) -> tuple[int, int]:
    """A GPU's compute capability, such as (9, 0)."""
    properties = _properties("get_device_capability", device)
    return properties.major, properties.minor
