"""Calls on NumPy's values that are made at once or, under `nn.Graph`, before each of its runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from rillflow._comm import world
from rillflow._core.annotations import DType, Shape, Tensor
from rillflow._core.dispatch.errors import reporting
from rillflow._core.spec import make_spec
from rillflow._core.tensor import adopt
from rillflow._distributed.placement import Sharding
from rillflow._distributed.shards import wrap_shard
from rillflow._graph.feed import Computed, Feed, Pending
from rillflow._graph.passes.dead_code import needed_for
from rillflow._tensor.threads import get_num_threads
from rillflow._transforms.tracing import GraphTracer, current_tracer, graph_break

T = TypeVar("T")

_ELSEWHERE = "records or a tensor buffer from a graph have values only inside that graph"


def concrete(x: Any) -> Any:
    if type(x) is Pending:
        raise RuntimeError(_ELSEWHERE)
    return x.detach().clone().numpy() if isinstance(x, Tensor) else x


def _traced(tracer: GraphTracer, feed: Feed, x: Any) -> Any:
    if type(x) is Pending and x.feed is not feed:
        graph_break(_ELSEWHERE)
    if not isinstance(x, Tensor):
        return x
    tracer.meet([x])
    value = tracer.read(x)
    nodes = needed_for(tracer.program.nodes, [value])
    if any(node.primitive.communicates for node in nodes):
        graph_break("in a graph, a tensor buffer cannot depend on a tensor that moves among ranks")
    # The passes change nodes in place.
    return Computed([n.derive(n.primitive, n.operands, n.results, **n.attrs) for n in nodes], value)


def call(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    """The function's result, or `Pending`. It gets a copy of this rank's part of each tensor."""
    function = reporting(name=name)(function)
    local = [
        (x.to_local() if x.is_global else x).cpu() if isinstance(x, Tensor) else x for x in operands
    ]
    if (tracer := current_tracer()) is None:
        return function(*map(concrete, local))
    if (feed := tracer.feed) is None:
        graph_break(f"{name} can be traced only in an nn.Graph")
    return feed.call(function, [_traced(tracer, feed, x) for x in local])


def is_outside(sharding: Sharding | None) -> bool:
    return sharding is not None and world.rank() not in sharding.placement._coordinates


def tensor(
    name: str,
    fill: Callable[..., object],
    operands: Sequence[Any],
    shape: Shape,
    dtype: DType,
    sharding: Sharding | None,
) -> Tensor:
    """The tensor whose part on this rank `fill(zeros, *operands)` writes."""
    spec = make_spec(shape, dtype)
    shard = spec if sharding is None else make_spec(sharding.shard_shape(shape), dtype)

    def filled(*values: Any) -> np.ndarray:
        array = np.zeros(shard.shape, dtype._numpy)
        if not is_outside(sharding):
            fill(array, *values)
        return array

    result = call(name, filled, *operands)
    if (tracer := current_tracer()) is None:
        local = adopt(result, shard)
    else:
        value = result.feed.inputs[result] = tracer.input(shard)
        local = tracer.tensor_for(value)
    return local if sharding is None else wrap_shard(local.to(sharding._local), spec, sharding)


def in_parallel(function: Callable[..., T], *columns: Sequence[Any]) -> list[T]:
    """`map`, on threads that end before it returns, so that neither `fork` nor exit meets one."""
    if (count := min(get_num_threads(), *map(len, columns))) > 1:
        with ThreadPoolExecutor(count) as pool:
            try:
                results = pool.map(function, *columns)
            except RuntimeError:  # No thread can start, as when the interpreter is ending.
                pass
            else:
                return list(results)
    return list(map(function, *columns))
