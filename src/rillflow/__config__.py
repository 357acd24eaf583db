"""How this installation computes, as text for logs and reports of faults."""

import rillflow
from rillflow._codegen.target import host

__all__ = ["parallel_info", "show"]


def show() -> str:
    """The version and the kernels' target. Libraries search the last line for PyTorch's flags."""
    target = host()
    return (
        "rillflow, in pure Python\n"
        f"  - kernels for {target.cpu} ({target.triple}), {32 * target.lanes} bits wide\n"
        "  - USE_MKL=OFF, USE_MKLDNN=OFF, USE_OPENMP=OFF\n"
    )


def parallel_info() -> str:
    """The number of threads that kernels run on."""
    return f"rillflow's thread pool: {rillflow.get_num_threads()} threads\n"
