"""A table's lookup and update as primitives on local tensors, so that graphs can hold them.

They name a table by a number, since the caches of calls would keep the table itself open.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow import _operators as flow
from rillflow._backends.array.registry import Array, Namespace, array_kernel
from rillflow._comm import world
from rillflow._core.autograd import engine
from rillflow._core.autograd.graph import Grads, Node, attach
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import float32
from rillflow._core.hooks import add_hook
from rillflow._core.modes import modes, no_grad
from rillflow._core.spec import Spec, make_spec
from rillflow._core.tensor import Tensor
from rillflow._distributed.conversion import from_shards
from rillflow._distributed.shards import GlobalSpec, spec_of, wrap_shard
from rillflow.one_embedding._table import Table
from rillflow.one_embedding._updates import RULES

_tables: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(table: Table) -> int:
    _tables[number := next(_numbers)] = table
    return number


def _table(number: int) -> Table:
    if (table := _tables.get(number)) is None:
        raise RuntimeError("the embedding that this was traced with no longer exists")
    return table


@primitive(sbp=lambda *operands, **attrs: [], communicates=True)
def table_lookup_p(ids: Spec, table_ids: Spec | None, *, table: int) -> Spec:
    return make_spec((*ids.shape, _table(table).width), float32)


@primitive(sbp=lambda *operands, **attrs: [], communicates=True)
def table_gradient_p(
    ids: Spec, table_ids: Spec | None, grad: Spec, norm: Spec | None, *, table: int, factor: float
) -> Spec:
    """Adds to the rows' gradient, whose norm was `norm`, and gives its new norm."""
    return make_spec((1,), float32)


@primitive(sbp=lambda *operands, **attrs: [], communicates=True)
def table_step_p(norm: Spec, *settings: Spec, table: int, rule: str, sign: float) -> Spec:
    """Its result is `norm`, and means nothing."""
    return make_spec((1,), float32)


@array_kernel(table_lookup_p)
def _look_up(xp: Namespace, out: Spec, ids: Array, table_ids: Array, *, table: int) -> Array:
    return _table(table).look_up(ids, table_ids).reshape(out.shape)


@array_kernel(table_gradient_p)
def _add_gradient(xp: Namespace, out: Spec, *operands: Array, table: int, factor: float) -> Array:
    ids, table_ids, grad, norm = operands
    before = 0.0 if norm is None else norm.item()
    return np.array([_table(table).add_gradient(ids, table_ids, grad, factor, before)], np.float32)


@array_kernel(table_step_p)
def _step(
    xp: Namespace, out: Spec, norm: Array, *settings: Any, table: int, rule: str, sign: float
) -> Array:
    _table(table).step(RULES[rule], norm.item(), sign, [np.asarray(x).item() for x in settings])
    return norm.copy()


def whole(x: Tensor) -> Tensor:
    """A local tensor with a tensor's global value."""
    return x._spec.to_plain(x)


class _LookupBackward(Node):
    """Adds to the rows' gradient, and sets the shadow's to its norm."""

    __slots__ = ("_ids", "_shadow", "_table", "_table_ids")

    def __init__(
        self, shadow: Tensor, table: int, ids: Tensor, table_ids: Tensor | None, result: Tensor
    ) -> None:
        super().__init__([engine.current_edge(shadow)], [result._spec])
        self._shadow, self._table = shadow, (table, _table(table))
        self._ids, self._table_ids = ids.clone(), None if table_ids is None else table_ids.clone()

    def name(self) -> str:
        return "OneEmbeddingLookupBackward"

    @no_grad()
    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        (grad,), shadow, (result,) = grads, self._shadow, self.specs
        if grad is None:
            return [None]
        if modes.backward is None or modes.backward.captures:
            raise RuntimeError(
                "one_embedding: the gradient of a table's rows is no tensor, so only backward()"
                " can compute it; leave `shadow` out of the inputs"
            )
        factor = 1 / world.size()
        if isinstance(result, GlobalSpec):
            grad, factor = grad.to_global(sbp=result.sharding.sbp).to_local(), 1.0
        number, table = self._table
        with table.accumulating:
            before = None if shadow.grad is None else whole(shadow.grad)
            norm = table_gradient_p(
                self._ids, self._table_ids, grad, before, table=number, factor=factor
            )
            if shadow.is_global:
                norm = wrap_shard(norm, norm._spec, shadow.placement._replicated)
                norm = norm.to_global(sbp=spec_of(shadow).sharding.summed.sbp)
            shadow.grad = norm
        return [flow.zeros_like(shadow)]  # So that its hooks run.


def _no_gradient(grad: Tensor) -> Tensor:
    return flow.zeros_like(grad)


def _reserve_gradient(shadow: Tensor) -> None:
    """Drop the gradient from the shadow's other uses, such as a penalty on all parameters.

    Added to the norm, it would scale the rows' gradient.
    """
    vars(shadow)["_is_gradient_norm"] = True  # For `nn.utils.clip_grad`.
    if _no_gradient not in (hooks := shadow._leaf_state().hooks).values():
        add_hook(hooks, _no_gradient)


def look_up(shadow: Tensor, table: int, ids: Tensor, table_ids: Tensor | None) -> Tensor:
    """`ids` and `table_ids` are local, or are global and split alike along dimension 0."""
    own = ids.to_local() if ids.is_global else ids
    if table_ids is not None and table_ids.is_global:
        table_ids = table_ids.to_local()
    result = table_lookup_p(own, table_ids, table=table)
    if ids.is_global:
        spec = make_spec((*ids.shape, result.shape[-1]), float32)
        result = from_shards(result, result, spec, spec_of(ids).sharding, grad=False)
    if modes.grad and shadow.requires_grad:
        _reserve_gradient(shadow)
        attach(result, (_LookupBackward(shadow, table, own, table_ids, result), 0))
    return result
