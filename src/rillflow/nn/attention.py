"""PyTorch's switch between attention kernels."""

import contextlib
from collections.abc import Iterator, Sequence
from enum import Enum

from rillflow._core.checks import describe
from rillflow.backends.cuda import sdp_kernel

__all__ = ["SDPBackend", "sdpa_kernel"]


class SDPBackend(Enum):
    """The names of PyTorch's kernels for `scaled_dot_product_attention`."""

    ERROR = -1
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2
    CUDNN_ATTENTION = 3
    OVERRIDEABLE = 4


@contextlib.contextmanager
def sdpa_kernel(
    backends: SDPBackend | Sequence[SDPBackend], set_priority: bool = False
) -> Iterator[None]:
    """Allow only these kernels within a block. It changes nothing on the CPU.

    On a GPU, cuDNN's kernel stands for all the fused ones, and comes first whatever `set_priority`
    says. With `MATH` alone, half precision is computed in float32, and dropout has the CPU's masks
    and derivatives of any order. No choice makes a call fail.
    """
    chosen = backends if isinstance(backends, list | tuple) else [backends]
    for backend in chosen:
        if not isinstance(backend, SDPBackend):
            raise TypeError(
                f"sdpa_kernel: a backend must be an SDPBackend, not {describe(backend)}"
            )
    with sdp_kernel(
        enable_flash=SDPBackend.FLASH_ATTENTION in chosen,
        enable_math=SDPBackend.MATH in chosen,
        enable_mem_efficient=SDPBackend.EFFICIENT_ATTENTION in chosen,
        enable_cudnn=SDPBackend.CUDNN_ATTENTION in chosen,
    ):
        yield
