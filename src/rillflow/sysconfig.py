"""How this installation was built, in OneFlow's terms."""

from typing import NoReturn

from rillflow import cuda

__all__ = [
    "get_compile_flags", "get_cuda_version", "get_include", "get_lib", "get_link_flags",
    "has_rpc_backend_grpc", "has_rpc_backend_local", "with_cuda", "with_mlir", "with_rdma",
]  # fmt: skip


def with_cuda() -> bool:
    """Whether a GPU can be used."""
    return cuda.is_available()


def get_cuda_version() -> int:
    """0, since nothing here is built against CUDA. `version.cuda` tells what runs."""
    return 0


def with_mlir() -> bool:
    """False: that is a part of OneFlow's runtime."""
    return False


with_rdma = has_rpc_backend_grpc = has_rpc_backend_local = with_mlir


def get_include() -> NoReturn:
    """Raises, since there is no C++ to build against."""
    raise NotImplementedError(
        "sysconfig: rillflow has no C++ headers or libraries; write an autograd.Function instead"
    )


get_lib = get_compile_flags = get_link_flags = get_include
