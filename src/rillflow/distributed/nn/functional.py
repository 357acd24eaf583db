"""Collectives that return new tensors and record gradients. Every rank must run their backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rillflow import distributed as dist
from rillflow._comm import world
from rillflow._comm.process_group import ProcessGroup, resolved
from rillflow._core.tensor import Tensor
from rillflow.autograd import Function
from rillflow.distributed import ReduceOp

__all__ = [
    "all_gather", "all_reduce", "all_to_all", "all_to_all_single", "broadcast", "gather", "reduce",
    "reduce_scatter", "scatter",
]  # fmt: skip

_Map = Callable[..., Sequence[Tensor]]
_Group = ProcessGroup | None


class _Linear(Function):
    """A linear map of all ranks' tensors. Its gradient is its adjoint, and so on to any order."""

    @staticmethod
    def forward(ctx: Any, mapping: _Map, adjoint: _Map, *tensors: Tensor) -> Any:
        ctx.maps = adjoint, mapping
        return tuple(mapping(*tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *_Linear.apply(*ctx.maps, *grads)


def _summing(adjoint: Callable[[ReduceOp], _Map], op: ReduceOp) -> _Map:
    def refuse(*grads: Tensor) -> Sequence[Tensor]:
        raise RuntimeError(f"only a reduction by SUM or AVG has a gradient, not one by {op.name}")

    return adjoint(op) if op in (ReduceOp.SUM, ReduceOp.AVG) else refuse


def _spread(x: Tensor, op: ReduceOp, group: _Group) -> Tensor:
    """A term's share of the gradient of a reduction."""
    return x / resolved(group).size() if op is ReduceOp.AVG else x


def _blanks(x: Tensor, group: _Group) -> list[Tensor]:
    return [x.new_zeros(x.shape) for _ in range(resolved(group).size())]


def _broadcasting(src: int, op: ReduceOp, group: _Group) -> _Map:
    def run(x: Tensor) -> Sequence[Tensor]:
        dist.broadcast(x := x.clone(), src, group)
        return [_spread(x, op, group)]

    return run


def _reducing(dst: int, op: ReduceOp, group: _Group) -> _Map:
    def run(x: Tensor) -> Sequence[Tensor]:
        dist.reduce(x := x.clone(), dst, op, group)
        return [x if world.rank() == dst else x.zero_()]

    return run


def _gathering(dst: int | None, op: ReduceOp, group: _Group) -> _Map:
    def run(x: Tensor) -> Sequence[Tensor]:
        parts = _blanks(x, group)
        if dst is None:
            dist.all_gather(parts, _spread(x, op, group), group)
        else:
            dist.gather(x, parts, dst, group)
        return parts

    return run


def _scattering(src: int | None, op: ReduceOp, group: _Group) -> _Map:
    def run(*parts: Tensor) -> Sequence[Tensor]:
        own = parts[0].new_zeros(parts[0].shape)
        if src is None:
            dist.reduce_scatter(own, parts, op, group)
        else:
            dist.scatter(own, parts, src, group)
        return [own]

    return run


def _filled(output: Tensor, result: Tensor) -> Tensor:
    output.detach().copy_(result.detach())
    return result


def broadcast(tensor: Tensor, src: int, group: _Group = None) -> Tensor:
    """The tensor of `src`."""
    maps = _broadcasting(src, ReduceOp.SUM, group), _reducing(src, ReduceOp.SUM, group)
    return _Linear.apply(*maps, tensor)[0]


def reduce(tensor: Tensor, dst: int, op: ReduceOp = ReduceOp.SUM, group: _Group = None) -> Tensor:
    """The reduction of the ranks' tensors on `dst`, and zeros elsewhere."""
    adjoint = _summing(lambda op: _broadcasting(dst, op, group), op)
    return _Linear.apply(_reducing(dst, op, group), adjoint, tensor)[0]


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: _Group = None) -> Tensor:
    """The reduction of the ranks' tensors."""

    def run(x: Tensor) -> Sequence[Tensor]:
        dist.all_reduce(x := x.clone(), op, group)
        return [x]

    return _Linear.apply(run, _summing(lambda _: run, op), tensor)[0]


def gather(tensor: Tensor, dst: int = 0, group: _Group = None) -> tuple[Tensor, ...]:
    """Every rank's tensor on `dst`, and zeros elsewhere. Their shapes must be equal."""
    maps = _gathering(dst, ReduceOp.SUM, group), _scattering(dst, ReduceOp.SUM, group)
    return _Linear.apply(*maps, tensor)


def all_gather(tensor: Tensor, group: _Group = None) -> tuple[Tensor, ...]:
    """Every rank's tensor. Their shapes must be equal."""
    maps = _gathering(None, ReduceOp.SUM, group), _scattering(None, ReduceOp.SUM, group)
    return _Linear.apply(*maps, tensor)


def scatter(tensors: Sequence[Tensor], src: int = 0, group: _Group = None) -> Tensor:
    """This rank's entry in the list of `src`. Every rank gives a list of the same shapes."""
    maps = _scattering(src, ReduceOp.SUM, group), _gathering(src, ReduceOp.SUM, group)
    return _Linear.apply(*maps, *tensors)[0]


def reduce_scatter(
    output: Tensor, input_list: Sequence[Tensor], op: ReduceOp = ReduceOp.SUM, group: _Group = None
) -> Tensor:
    """The reduction of the entries at this rank's position. `output` gets its values too."""
    adjoint = _summing(lambda op: _gathering(None, op, group), op)
    return _filled(output, _Linear.apply(_scattering(None, op, group), adjoint, *input_list)[0])


def all_to_all(
    output_tensor_list: Sequence[Tensor], input_tensor_list: Sequence[Tensor], group: _Group = None
) -> tuple[Tensor, ...]:
    """The entry at this rank's position in each rank's list. The outputs get their values too."""

    def into(like: Sequence[Tensor]) -> _Map:
        shapes = [x.shape for x in like]

        def run(*parts: Tensor) -> Sequence[Tensor]:
            dist.all_to_all(found := [parts[0].new_empty(x) for x in shapes], parts, group)
            return found

        return run

    results = _Linear.apply(into(output_tensor_list), into(input_tensor_list), *input_tensor_list)
    return tuple(map(_filled, output_tensor_list, results))


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: _Group = None,
) -> Tensor:
    """`all_to_all`, with each list joined along dimension 0: evenly, unless sizes are given."""

    def into(shape: Sequence[int], *sizes: Any) -> _Map:
        def run(x: Tensor) -> Sequence[Tensor]:
            dist.all_to_all_single(found := x.new_empty(shape), x, sizes[0], sizes[1], group)
            return [found]

        return run

    there = into(output.shape, output_split_sizes, input_split_sizes)
    back = into(input.shape, input_split_sizes, output_split_sizes)
    return _filled(output, _Linear.apply(there, back, input)[0])
