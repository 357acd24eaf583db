"""Switches for cuBLAS and attention kernels. They change nothing on the CPU.

cuDNN's attention stands for all three fused kernels, and may serve while any of them is allowed.
A call that it does not serve is computed by plain products, even if "math" is forbidden.
"""

import contextlib as _contextlib
from collections.abc import Iterator as _Iterator

from rillflow._core.gpu_switches import gpu_switches as _gpu_switches
from rillflow.backends._matmul import Matmul as _Matmul

matmul = _Matmul()


class _Switch:
    """Permission to use one of the GPU's attention kernels."""

    _allowed = True

    def set(self, enabled: bool) -> None:
        """Allow or forbid the kernel."""
        self._allowed = enabled
        _gpu_switches.allows_fused_attention = _flash.get() or _efficient.get() or _cudnn.get()

    def get(self) -> bool:
        """Whether the kernel is allowed."""
        return self._allowed


_flash, _efficient, _math, _cudnn = (_Switch() for _ in range(4))
enable_flash_sdp, flash_sdp_enabled = _flash.set, _flash.get
enable_mem_efficient_sdp, mem_efficient_sdp_enabled = _efficient.set, _efficient.get
enable_math_sdp, math_sdp_enabled = _math.set, _math.get
enable_cudnn_sdp, cudnn_sdp_enabled = _cudnn.set, _cudnn.get


@_contextlib.contextmanager
def sdp_kernel(
    enable_flash: bool = True,
    enable_math: bool = True,
    enable_mem_efficient: bool = True,
    enable_cudnn: bool = True,
) -> _Iterator[None]:
    """Set the four switches for the length of a block."""
    switches = _flash, _math, _efficient, _cudnn
    wanted = enable_flash, enable_math, enable_mem_efficient, enable_cudnn
    with _contextlib.ExitStack() as stack:
        for switch, enabled in zip(switches, wanted, strict=True):
            stack.callback(switch.set, switch.get())
            switch.set(enabled)
        yield


def is_built() -> bool:
    """Whether rillflow has a back end for NVIDIA GPUs. `cuda.is_available` says if it can run."""
    return True
