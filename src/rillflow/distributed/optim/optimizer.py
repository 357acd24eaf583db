"""`DistributedOptimizer`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

from rillflow._core.checks import describe
from rillflow._core.tensor import Tensor
from rillflow.distributed import autograd
from rillflow.distributed.rpc import RRef, _agent, _contexts, rpc_async
from rillflow.futures import collect_all, wait_all
from rillflow.optim import Optimizer

__all__ = ["DistributedOptimizer"]

_stepping = threading.Lock()  # Several trainers' optimizers may share parameters.


class DistributedOptimizer:
    """One `optimizer_class(parameters, *args, **kwargs)` on each worker that owns some of them.

    A worker runs one step at a time. Steps are not ordered across workers.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., Optimizer],
        params_rref: Iterable[RRef[Tensor]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        by_owner: dict[int, list[RRef[Tensor]]] = {}
        for rref in params_rref:
            if not isinstance(rref, RRef):
                raise TypeError(
                    f"DistributedOptimizer: params_rref must hold RRefs, not {describe(rref)}"
                )
            by_owner.setdefault(rref.owner().id, []).append(rref)
        self.remote_optimizers: list[RRef[Optimizer]] = wait_all(
            [
                rpc_async(owner, _make, (optimizer_class, rrefs, args, kwargs))
                for owner, rrefs in by_owner.items()
            ]
        )

    def step(self, context_id: int) -> None:
        """Update the parameters by a context's gradients. One that has none there is left alone."""
        with _contexts.inside(_agent.current().contexts[context_id]):
            steps = [rpc_async(x.owner(), _step, (x, context_id)) for x in self.remote_optimizers]
        collect_all(steps).wait()


def _make(
    cls: Callable[..., Optimizer], rrefs: list[RRef[Tensor]], args: Any, kwargs: Any
) -> RRef[Optimizer]:
    return RRef(cls([rref.local_value() for rref in rrefs], *args, **kwargs))


def _step(rref: RRef[Optimizer], context_id: int) -> None:
    optimizer, grads = rref.local_value(), autograd.get_gradients(context_id)
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
    with _stepping:
        before = [x.grad for x in parameters]
        try:
            for parameter in parameters:
                parameter.grad = grads.get(parameter)
            optimizer.step()
        finally:
            for parameter, grad in zip(parameters, before, strict=True):
                parameter.grad = grad
