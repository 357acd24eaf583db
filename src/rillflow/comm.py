"""OneFlow's collectives on local tensors. Most are those of `rillflow.distributed`."""

from __future__ import annotations

from collections.abc import Sequence

from rillflow import distributed
from rillflow._comm.buffers import check_local
from rillflow._comm.communicator import Work
from rillflow._comm.process_group import ProcessGroup, resolved
from rillflow._core.annotations import DeviceLike, DType, Ints, Tensor
from rillflow._core.checks import as_ints
from rillflow._core.dispatch.errors import reporting
from rillflow._ops.creation.factories import empty
from rillflow.distributed import (
    all_gather,
    all_gather_into_tensor,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    reduce,
    reduce_scatter,
    reduce_scatter_tensor,
    scatter,
)
from rillflow.distributed._messages import post_receive, unpack

__all__ = [
    "all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all", "barrier", "broadcast",
    "gather", "recv", "reduce", "reduce_scatter", "reduce_scatter_tensor", "scatter", "send",
]  # fmt: skip


@reporting
def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int = 0,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Fill the list on `dst`, and on any other rank that gives one, with every rank's tensor."""
    check_local("tensor", tensor)
    if (group := resolved(group))._position("dst", dst) != group.rank() and gather_list is None:
        gather_list = [tensor.new_empty(tensor.shape)] * group.size()
    return all_gather(gather_list or (), tensor, group, async_op)


@reporting
def send(tensor: Tensor, dst: int, send_meta: bool = True) -> None:
    """Send a tensor to the rank that calls `recv`. Leaving out its metadata is only a hint."""
    distributed.send(tensor, dst)


@reporting
def recv(
    src: int,
    shape: Ints | None = None,
    dtype: DType | None = None,
    device: DeviceLike | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The tensor that `src` sends. A shape, a dtype or `out` must match it.

    Without a `device`, one from a GPU arrives on the current GPU.
    """
    if out is not None:
        check_local("out", out, written=True)
    tensor = unpack(post_receive(out, src).wait(cancel_on_error=True), out, device)
    wanted = empty(tensor.shape if shape is None else as_ints("shape", shape), device="meta")
    if wanted.shape != tensor.shape or dtype not in (None, tensor.dtype):
        raise RuntimeError(
            f"rank {src} sent {tensor.dtype} of shape {tensor._spec.shape}, but"
            f" {dtype or tensor.dtype} of shape {wanted._spec.shape} was expected"
        )
    return tensor.to(device)
