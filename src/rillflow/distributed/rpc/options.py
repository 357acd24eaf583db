"""The settings of `init_rpc`."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any

from rillflow._core.device import CPU, Device
from rillflow.distributed.rpc import constants

__all__ = ["BackendType", "RpcBackendOptions", "TensorPipeRpcBackendOptions"]


class BackendType(enum.Enum):
    """The name that programs give. Sockets carry the messages."""

    TENSORPIPE = "TENSORPIPE"


def _check_on_cpu(devices: Sequence[Any]) -> None:
    for device in devices:
        if isinstance(device, int) or Device(device).type != CPU.type:
            raise NotImplementedError(
                f"RPC carries only tensors on the CPU, so it takes no device {device!r}; move them"
                " with .cpu() and .to()"
            )


class RpcBackendOptions:
    """Where the workers meet, and the seconds that a call may take by default. 0 is no limit."""

    def __init__(
        self,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
    ) -> None:
        self.rpc_timeout, self.init_method = rpc_timeout, init_method


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """Also how many calls a worker runs at once. `_transports` and `_channels` are only hints."""

    def __init__(
        self,
        *,
        num_worker_threads: int = constants.DEFAULT_NUM_WORKER_THREADS,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
        device_maps: Mapping[str, Mapping[Any, Any]] | None = None,
        devices: Sequence[Any] | None = None,
        _transports: Sequence[str] | None = None,
        _channels: Sequence[str] | None = None,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        self.num_worker_threads = num_worker_threads
        self.device_maps: dict[str, dict[Any, Any]] = {}
        for to, device_map in (device_maps or {}).items():
            self.set_device_map(to, device_map)
        self.set_devices(devices or [])

    def set_device_map(self, to: str, device_map: Mapping[Any, Any]) -> None:
        """Say which of a worker's devices gets the tensors of which of ours. A GPU is refused."""
        _check_on_cpu([*device_map, *device_map.values()])
        self.device_maps.setdefault(to, {}).update(device_map)

    def set_devices(self, devices: Sequence[Any]) -> None:
        """Name the devices whose tensors this worker sends. A GPU is refused."""
        _check_on_cpu(devices)
        self.devices = list(devices)
