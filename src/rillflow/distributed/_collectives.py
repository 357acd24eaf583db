"""Collectives on local tensors. They work in place, and record no gradients."""

from __future__ import annotations

import datetime
import enum
from collections.abc import Sequence
from typing import Any

from rillflow._backends.cuda import gpus
from rillflow._comm import collectives
from rillflow._comm.buffers import check_list, check_local
from rillflow._comm.communicator import Communicator, Work
from rillflow._comm.futures import Future
from rillflow._comm.process_group import ProcessGroup, resolved
from rillflow._comm.waiting import seconds_in
from rillflow._core import dialect
from rillflow._core.checks import INEXACT, INTEGRAL, REAL, as_ints, check_kind, describe
from rillflow._core.dispatch.errors import reporting
from rillflow._core.tensor import Tensor
from rillflow.distributed._groups import get_backend

__all__ = [
    "ReduceOp", "all_gather", "all_gather_into_tensor", "all_gather_single", "all_reduce",
    "all_reduce_coalesced", "all_to_all", "all_to_all_single", "barrier", "broadcast", "gather",
    "monitored_barrier", "reduce", "reduce_scatter", "reduce_scatter_single",
    "reduce_scatter_tensor", "scatter",
]  # fmt: skip


class ReduceOp(enum.Enum):
    """How the ranks' values combine."""

    SUM = "SUM"
    AVG = "AVG"
    PRODUCT = "PROD"
    MIN = "MIN"
    MAX = "MAX"
    BAND = "BAND"
    BOR = "BOR"
    BXOR = "BXOR"


ReduceOp.RedOpType = ReduceOp  # type: ignore[attr-defined]  # PyTorch has two classes for it.

_KINDS = {
    "AVG": INEXACT,
    "MIN": REAL,
    "MAX": REAL,
    "BAND": INTEGRAL,
    "BOR": INTEGRAL,
    "BXOR": INTEGRAL,
}


def _checked_op(op: ReduceOp, tensor: Tensor) -> str:
    if not isinstance(op, ReduceOp):
        raise TypeError(f"op must be a ReduceOp, not {describe(op)}")
    check_kind(f"a tensor for {op.name}", tensor.dtype, _KINDS.get(op.value, REAL | INEXACT))
    return op.value


def _reduce_job(tensor: Tensor, op: ReduceOp, root: int | None, name: str) -> Any:
    check_local("tensor", tensor, written=True)
    operation = _checked_op(op, tensor)
    return lambda group: collectives.reduce(group, tensor, operation, root, name)


@reporting
def all_reduce(
    tensor: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Combine the ranks' tensors, and leave the result in each.

    With `async_op`, here and in the other collectives, it returns a `Work` to wait for.
    """
    return resolved(group)._run(_reduce_job(tensor, op, None, "all_reduce"), async_op, [tensor])


@reporting
def all_reduce_coalesced(
    tensors: Sequence[Tensor],
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Future[list[Any]] | None:
    """`all_reduce` for each of some tensors. With `async_op`, it returns a future."""
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    jobs = [_reduce_job(tensor, op, None, "all_reduce_coalesced") for tensor in tensors]

    def job(group: Communicator) -> None:
        for each in jobs:
            each(group)

    work = resolved(group)._run(job, async_op, tensors)
    return None if work is None else work.get_future()


@reporting
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Combine the ranks' tensors, and leave the result in that of `dst`."""
    root = (group := resolved(group))._position("dst", dst, group_dst)
    return group._run(_reduce_job(tensor, op, root, "reduce"), async_op, [tensor])


@reporting
def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Copy the tensor of `src` into every other rank's."""
    root = (group := resolved(group))._position("src", src, group_src)
    check_local("tensor", tensor, written=root != group.rank())
    return group._run(lambda group: collectives.broadcast(group, tensor, root), async_op, [tensor])


def _exchange(
    name: str,
    outgoing: Sequence[Tensor | None],
    incoming: Sequence[Tensor | None],
    group: ProcessGroup,
    async_op: bool,
    whole: Tensor | None = None,
) -> Work | None:
    """Send each rank a tensor, and fill one from each. Those may be the parts of a `whole`."""

    def job(group: Communicator) -> None:
        collectives.exchange(group, name, outgoing, incoming)

    return group._run(job, async_op, incoming if whole is None else [whole], outgoing)


def _only(group: ProcessGroup, position: int, tensor: Tensor) -> list[Tensor | None]:
    return [tensor if other == position else None for other in range(group.size())]


@reporting
def all_gather(
    tensor_list: Sequence[Tensor],
    tensor: Tensor,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Fill a list with every rank's tensor. Their sizes may differ."""
    size = (group := resolved(group)).size()
    check_local("tensor", tensor)
    check_list("tensor_list", tensor_list, size, tensor, written=True)
    return _exchange("all_gather", [tensor] * size, tensor_list, group, async_op)


def _parts(name: str, tensor: Tensor, part: Tensor, count: int) -> Sequence[Tensor]:
    """Views of the parts that were joined or stacked along dimension 0."""
    check_local(name, tensor)
    if tensor.shape == (count, *part.shape):
        return tensor.detach().unbind()
    is_whole = tensor.is_contiguous() and tensor.numel() == count * part.numel()
    if is_whole and dialect.current().has_oneflow_forms:  # There, any shape will do.
        return tensor.detach().view(count, *part.shape).unbind()
    if not part.ndim or tensor.shape != (count * len(part), *part.shape[1:]):
        raise RuntimeError(
            f"{name} must join or stack {count} tensors of shape {part._spec.shape} along dimension"
            f" 0, got shape {tensor._spec.shape}"
        )
    return tensor.detach().tensor_split(count)


@reporting
def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Fill a tensor with every rank's, joined or stacked along dimension 0."""
    check_local("input_tensor", input_tensor)
    size = (group := resolved(group)).size()
    parts = _parts("output_tensor", output_tensor, input_tensor, size)
    check_list("tensor_list", parts, size, input_tensor, written=True)
    return _exchange("all_gather", [input_tensor] * size, parts, group, async_op, output_tensor)


@reporting
def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Fill the list on `dst`, by default the group's first rank, with every rank's tensor."""
    root = (group := resolved(group))._position_or_first("dst", dst, group_dst)
    incoming = [None] * group.size()
    check_local("tensor", tensor)
    if root == group.rank():
        check_list("gather_list", gather_list, group.size(), tensor, written=True)
    targets = gather_list if root == group.rank() and gather_list else incoming
    return _exchange("gather", _only(group, root, tensor), targets, group, async_op)


@reporting
def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Fill each rank's tensor from the list on `src`, by default the group's first rank."""
    root = (group := resolved(group))._position_or_first("src", src, group_src)
    outgoing = [None] * group.size()
    check_local("tensor", tensor, written=True)
    if root == group.rank():
        check_list("scatter_list", scatter_list, group.size(), tensor)
    sources = scatter_list if root == group.rank() and scatter_list else outgoing
    return _exchange("scatter", sources, _only(group, root, tensor), group, async_op)


@reporting
def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Combine the ranks' lists entry by entry. Each rank gets the entry at its own position."""
    size = (group := resolved(group)).size()
    check_local("output", output, written=True)
    check_list("input_list", input_list, size, output)
    operation = _checked_op(op, output)

    def job(group: Communicator) -> None:
        collectives.reduce_scatter(group, output, input_list, operation)

    return group._run(job, async_op, [output], input_list)


@reporting
def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """`reduce_scatter`, with the list joined or stacked along dimension 0."""
    check_local("output", output)
    parts = _parts("input", input, output, resolved(group).size())
    return reduce_scatter(output, parts, op, group, async_op)


@reporting
def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Send each rank one tensor of a list, and fill another list with one from each."""
    size = (group := resolved(group)).size()
    like = next(iter(input_tensor_list), None) if isinstance(input_tensor_list, Sequence) else None
    check_list("input_tensor_list", input_tensor_list, size, like)
    check_list("output_tensor_list", output_tensor_list, size, like, written=True)
    return _exchange("all_to_all", input_tensor_list, output_tensor_list, group, async_op)


def _rows(name: str, tensor: Tensor, sizes: Sequence[int] | None, count: int) -> Sequence[Tensor]:
    check_local(name, tensor)
    if not sizes and (not tensor.ndim or len(tensor) % count):
        raise RuntimeError(
            f"{name} must divide evenly among {count} ranks, got shape {tensor._spec.shape}"
        )
    return tensor.detach().split(as_ints("sizes", sizes or [len(tensor) // count] * count))


@reporting
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """`all_to_all`, with each list joined along dimension 0: evenly, unless sizes are given."""
    size = (group := resolved(group)).size()
    outputs = _rows("output", output, output_split_sizes, size)
    inputs = _rows("input", input, input_split_sizes, size)
    check_list("input_tensor_list", inputs, size, input)
    check_list("output_tensor_list", outputs, size, input, written=True)
    return _exchange("all_to_all", inputs, outputs, group, async_op, output)


@reporting
def barrier(
    group: ProcessGroup | None = None, async_op: bool = False, device_ids: object = None
) -> Work | None:
    """Wait until every rank has come this far. `device_ids` is only a hint.

    Under the back end "nccl" it first waits for this rank's GPUs, unless `async_op` is set.
    """
    for gpu in list(gpus.used.values()) if "nccl" in get_backend() and not async_op else ():
        gpu._backend.synchronize()
    return resolved(group)._run(lambda group: group.barrier(), async_op)


@reporting
def monitored_barrier(
    group: ProcessGroup | None = None,
    timeout: datetime.timedelta | None = None,
    wait_all_ranks: bool = False,
) -> None:
    """`barrier`, with a timeout of its own. Its error lists every rank that it still waited for."""
    seconds = None if timeout is None else seconds_in(timeout)

    def job(group: Communicator) -> None:
        usual, group.timeout = group.timeout, seconds or group.timeout
        try:
            group.barrier("monitored_barrier")
        finally:
            group.timeout = usual

    resolved(group)._run(job)


all_gather_single, reduce_scatter_single = all_gather_into_tensor, reduce_scatter_tensor
