"""Running a reshard plan. Each step is a primitive on shards, so that graphs can record it."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from rillflow import _lazy
from rillflow._backends.array.registry import Array, Namespace, array_kernel, wide
from rillflow._comm import world
from rillflow._comm.process_group import communicator_of
from rillflow._core.device import CPU
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.spec import Spec, stride_order
from rillflow._core.storage import empty_array
from rillflow._core.tensor import Tensor
from rillflow._distributed import report
from rillflow._distributed.placement import PARTIAL_SUM, Sharding
from rillflow._distributed.reshard_plan import (
    AllReduce,
    Exchange,
    bytes_moved,
    reshard_plan,
    unexpanded,
    within,
)
from rillflow._distributed.shards import dense_shard
from rillflow._ops.shape.conversion import transfer_p
from rillflow._ops.shape.views import expand_p, slice_p


@primitive(sbp=lambda shard, **attrs: [], communicates=True)
def exchange_p(shard: Spec, *, step: Exchange, result: Spec) -> Spec:
    return result


@primitive(
    grad=(lambda g, ranks, order: all_reduce_p(g, ranks=ranks, order=order),),
    sbp=lambda x, **attrs: [],
    communicates=True,
)
def all_reduce_p(x: Spec, *, ranks: tuple[int, ...], order: tuple[int, ...]) -> Spec:
    """The sum over some ranks, with its dimensions in `order` whatever each operand's layout."""
    return x.new(order=order)


@array_kernel(all_reduce_p)
def _all_reduce(xp: Namespace, out: Spec, x: Array, *, ranks: Any, order: Any) -> Array:
    total = empty_array(out)
    CPU._backend.copy(total, x)
    communicator_of(ranks).reduce(total.transpose(order), name="to_global")
    return total


@array_kernel(exchange_p)
def _exchange(xp: Namespace, out: Spec, shard: Array, *, step: Exchange, result: Spec) -> Array:
    me = world.rank()
    held, wanted = step.source.box(step.shape, me), step.target.box(step.shape, me)
    part = functools.cache(lambda box: shard[within(box, held)])
    sent = {move.receiver: part(move.box) for move in step.moves if move.sender == me}
    due = {move.sender: move.box for move in step.moves if move.receiver == me}
    arrived = {me: sent.pop(me, None)}
    if me in step.ranks:
        shapes = {rank: tuple(map(len, box)) for rank, box in due.items() if rank != me}
        sizes = [math.prod(shapes.get(rank, (0,))) * shard.itemsize for rank in step.ranks]
        details = f"of {shard.dtype} of shape {step.shape} from {step.source} to {step.target}"
        outgoing = [sent.get(rank) for rank in step.ranks]
        received = communicator_of(step.ranks).all_to_all(
            "to_global", outgoing, sizes, details, compares_sizes=False
        )
        for rank, shape in shapes.items():
            arrived[rank] = received[step.ranks.index(rank)].view(shard.dtype).reshape(shape)
    zero = 0.0 if step.target.axes(PARTIAL_SUM) else -0.0  # Adding to it keeps a zero's sign.
    new = wide(np.full_like(empty_array(out), zero)) if step.adds else empty_array(out)
    for rank, box in due.items():  # In the same order on every rank, so that replicas agree.
        if step.adds:
            new[within(box, wanted)] += arrived[rank]
        else:
            new[within(box, wanted)] = arrived[rank]
    return new


def _bind_on_gpu(call: Call) -> Kernel:
    return _lazy.module("rillflow._distributed.gpu_reshard").bind(call)


all_reduce_p.register("device", _bind_on_gpu)
exchange_p.register("device", _bind_on_gpu)


def _run_exchange(shard: Tensor, spec: Spec, step: Exchange) -> Tensor:
    me = world.rank()
    wanted = step.target.box(step.shape, me)
    mine = [move for move in step.moves if move.receiver == me]
    if me in step.ranks or wanted is None or mine != [(me, me, wanted)]:
        return exchange_p(shard, step=step, result=dense_shard(spec, step.target))
    for dim, span in enumerate(within(wanted, step.source.box(step.shape, me))[:-1]):
        if span.stop - span.start < shard.shape[dim]:
            shard = slice_p(shard, dim=dim, span=(span.start, span.stop - span.start, 1))
    return shard


def reshard(shard: Tensor, spec: Spec, source: Sharding, target: Sharding) -> Tensor:
    """This rank's shard under `target`, maybe a view of `shard`. `spec` is the global one."""
    if source is target:
        return shard
    if shard._spec.device is not target._local:  # The ranks then talk on the target's devices.
        shard = transfer_p(shard, device=target._local)
    if source.type != target.type and (source := source.on(target._local)) is target:
        return shard
    if report.is_recording():
        report.record(spec, source, target, bytes_moved(spec, source, target))
    if not spec.is_expanded:
        return _run_plan(shard, spec, source, target)
    shape, destination = unexpanded(spec, source, target)
    for dim, size in enumerate(shape) if world.rank() in source.placement._coordinates else ():
        if size != spec.shape[dim]:
            shard = slice_p(shard, dim=dim, span=(0, 1, 1))
    shard = _run_plan(shard, spec.new(shape), source, destination)
    return expand_p(shard, shape=target.shard_shape(spec.shape))


def _run_plan(shard: Tensor, spec: Spec, source: Sharding, target: Sharding) -> Tensor:
    me = world.rank()
    for step in reshard_plan(spec.shape, source, target):
        if not isinstance(step, AllReduce):
            shard = _run_exchange(shard, spec, step)
        elif me in step.source.placement._coordinates:
            ranks = step.source.placement._along(step.axes, me)
            shard = all_reduce_p(shard, ranks=ranks, order=stride_order(spec.strides))
    return shard
