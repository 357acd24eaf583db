"""The kernels of a reshard plan's steps, for shards on GPUs."""

from __future__ import annotations

import functools
from typing import Any

from rillflow._comm import gpu_arrays, world
from rillflow._comm.gpu_arrays import Array, tensor_of
from rillflow._comm.process_group import communicator_of
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dtype import computing_dtype
from rillflow._core.modes import switched
from rillflow._core.spec import Spec, stride_order
from rillflow._core.storage import empty_array
from rillflow._distributed.placement import PARTIAL_SUM, Box
from rillflow._distributed.reshard import all_reduce_p
from rillflow._distributed.reshard_plan import Exchange, within
from rillflow._ops.creation.factories import full


def _all_reduce(out: Spec, x: Array, *, ranks: tuple[int, ...], order: Any) -> Array:
    gpu: Any = out.device
    gpu._backend.copy(total := empty_array(out), x)
    shape, strides = (tuple(sizes[dim] for dim in order) for sizes in (total.shape, total.strides))
    ordered = gpu._backend.window(total, shape, total.dtype, 0, strides)
    gpu_arrays.reduce(communicator_of(ranks), gpu, [ordered], "SUM", None, "to_global")
    return total


def _exchange(out: Spec, shard: Array, *, step: Exchange, result: Spec) -> Array:
    """What tiles the new shard arrives in its place there."""
    gpu: Any = out.device
    me, backend = world.rank(), gpu._backend
    held, wanted = step.source.box(step.shape, me), step.target.box(step.shape, me)

    def part(array: Array, outer: Box | None, box: Box) -> Array:
        spans = zip(within(box, outer), array.strides, strict=False)
        offset = sum(span.start * stride for span, stride in spans)
        return backend.window(array, tuple(map(len, box)), array.dtype, offset, array.strides)

    outgoing = functools.cache(functools.partial(part, shard, held))
    sent = {move.receiver: outgoing(move.box) for move in step.moves if move.sender == me}
    due = {move.sender: move.box for move in step.moves if move.receiver == me}
    own, new = sent.pop(me, None), None if step.adds else empty_array(out)
    arrived = {
        rank: part(new, wanted, box) if new else backend.empty(tuple(map(len, box)), shard.dtype)
        for rank, box in due.items()
        if rank != me
    }
    if me in step.ranks:
        details = f"of {shard.dtype} of shape {step.shape} from {step.source} to {step.target}"
        sources, targets = ([arrays.get(rank) for rank in step.ranks] for arrays in (sent, arrived))
        group = communicator_of(step.ranks)
        gpu_arrays.all_to_all(group, gpu, "to_global", sources, targets, details)
    if new:
        if own:
            backend.copy(part(new, wanted, due[me]), own)
        return new
    zero = 0.0 if step.target.axes(PARTIAL_SUM) else -0.0  # Adding to it keeps a zero's sign.
    order = stride_order(out.strides)
    with switched(tracer=None, queue=None):
        shape, dtype = [out.shape[dim] for dim in order], computing_dtype(out.dtype)
        total = full(shape, zero, dtype=dtype, device=gpu)
        total = total.permute([order.index(dim) for dim in range(out.ndim)])
        for rank, box in due.items():  # In the same order on every rank, so that replicas agree.
            total[within(box, wanted)].add_(tensor_of(gpu, arrived.get(rank, own)))
        return total.to(out.dtype)._array()


def bind(call: Call) -> Kernel:
    kernel: Any = _all_reduce if call.primitive is all_reduce_p else _exchange
    return functools.partial(kernel, call.out, **call.attrs)
