"""The handler of sparse tensors. It works above autograd, and its rules compute on the values.

A pointwise primitive needs no rule if it turns zero into zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.annotations import Device, DType, Number, Operand, Tensor
from rillflow._core.autograd.engine import current_edge
from rillflow._core.autograd.graph import attach
from rillflow._core.batching import writable_with
from rillflow._core.checks import check_shape
from rillflow._core.dispatch import mutation
from rillflow._core.dispatch.call import Call, handler, spec_of
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import Kind, can_cast
from rillflow._core.duals import has_tangent
from rillflow._core.modes import modes
from rillflow._core.promotion import common_dtype
from rillflow._core.spec import broadcast_shapes
from rillflow._ops.creation.factories import zeros
from rillflow._ops.pointwise.complex_numbers import view_as_real_p
from rillflow._ops.shape.shaping import cat
from rillflow._ops.sparse import products, rearranging, reductions
from rillflow._ops.sparse.construction import sparse_zeros
from rillflow._ops.sparse.pattern import Pattern
from rillflow._ops.sparse.storage import (
    coalesced,
    entries,
    found_in,
    from_coordinates,
    from_values,
    is_recorded,
    is_sparse,
    pattern_of,
    recorded,
    refuse,
    storage_of,
    unchanged,
    values_at,
)


@handler("sparse")
class SparseCall(Call):
    """Checks the arguments as for dense tensors, and then runs a rule."""

    def __init__(
        self, primitive: Primitive[Any], operands: Sequence[Any], attrs: dict[str, Any]
    ) -> None:
        self.primitive, self.attrs = primitive, attrs
        if (rule := _RULES.get(primitive.name)) is None and primitive.formula is None:
            refuse()
        primitive.infer(*map(spec_of, operands), **attrs)
        self._rule: Callable[..., Tensor]
        self._rule = functools.partial(rule, **attrs) if rule else self._on_values
        self.redispatch = self._apply_rule

    def _apply_rule(self, operands: Sequence[Any], out: Any) -> Any:
        if out is None:
            return self._rule(*operands)
        if not isinstance(out, Tensor):
            refuse()
        if is_sparse(out):
            out._check_write(is_recorded(*operands))
            return _overwrite(out, self._rule(*operands))
        if self.primitive.name == "mul":
            return out.copy_(self._rule(*operands).to_dense())
        if self.primitive.name not in _SUMS:
            refuse()
        # An optimizer adds a few rows to a large table.
        is_direct = out is operands[0] and not is_recorded(*operands)
        return self._rule(*operands, out=out) if is_direct else out.copy_(self._rule(*operands))

    def _on_values(self, *operands: Any) -> Tensor:
        tensors = [x for x in operands if isinstance(x, Tensor)]

        def with_values(values: Tensor) -> Any:
            given = (values if x is tensors[0] else x for x in operands)
            return self.primitive(*given, **self.attrs)

        at_zero = len(tensors) == 1 and with_values(zeros(1, dtype=tensors[0].dtype, device="cpu"))
        if not isinstance(at_zero, Tensor) or at_zero.item() != 0:
            raise NotImplementedError(
                "a sparse tensor's zeros would not stay zeros; convert it with to_dense()"
            )
        pattern, values = entries(coalesced(tensors[0]))
        return from_values(pattern, with_values(values))


def _overwrite(target: Tensor, result: Tensor) -> Tensor:
    if not can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"a {result.dtype} result cannot be written into one of {target.dtype}")
    if not is_sparse(result) or result.shape != target.shape:
        raise RuntimeError(
            f"a {result.layout} result of shape {result._spec.shape} cannot be written into a"
            f" sparse tensor of shape {target._spec.shape}"
        )
    result = result.to(target.dtype).to_sparse(layout=target.layout)
    old, new = storage_of(target), storage_of(result)
    if set(result._spec.axes) - set(target._spec.axes):
        raise RuntimeError(
            "under vmap the values differ between examples, but the sparse target is one for all"
        )
    is_plain = not (result.requires_grad or has_tangent(new.values) or old.values._spec.is_expanded)
    if is_plain and old.values.shape == new.values.shape and old.pattern.lies_as(new.pattern):
        old.values.copy_(new.values)
    else:
        old.pattern, old.values = new.pattern, writable_with(new.values, old.values)
    target._versions[0] += 1
    return attach(target, current_edge(result)) if modes.grad else target


def _linear(x: Tensor, function: Callable[[Tensor], Tensor], undo: Callable[..., Tensor]) -> Tensor:
    return recorded(from_values(pattern_of(x), function(storage_of(x).values)), (x, undo))


def _scaled(x: Tensor, factor: Operand, how: Callable[[Tensor, Any], Tensor]) -> Tensor:
    if not isinstance(factor, Tensor):
        return _linear(x, lambda v: how(v, factor), lambda g: how(g, factor.conjugate()))
    pattern, values = entries(x)
    return from_values(pattern, how(values, factor))


def _as_real(x: Tensor) -> Tensor:
    pattern, values = entries(x)
    return from_values(pattern, view_as_real_p(values))


def _is_scalar(x: Operand) -> bool:
    return not isinstance(x, Tensor) or not (x.ndim or is_sparse(x))


def _mul(a: Any, b: Any) -> Tensor:
    x, other = (a, b) if is_sparse(a) else (b, a)
    if _is_scalar(other):
        return _scaled(x, other, Tensor.mul)
    if not is_sparse(other):
        pattern, values = entries(x := x.expand(broadcast_shapes(x._spec.shape, other._spec.shape)))
        return from_values(pattern, values * values_at(other.expand(x.shape), pattern))
    _check_alike(x, other)
    (pattern, values), (second, factors) = entries(coalesced(x)), entries(coalesced(other))
    if not second.count:
        nowhere = Pattern(x.layout, pattern.sizes, second.indices, coalesced=True)
        return from_values(nowhere, values[:0] * factors)
    slots, is_shared = found_in(second, pattern)
    shared = Pattern(x.layout, pattern.sizes, pattern.indices[:, is_shared], coalesced=True)
    return from_values(shared, values[is_shared] * factors[slots[is_shared]])


def _div(a: Any, b: Any) -> Tensor:
    return _scaled(a, b, Tensor.div) if _is_scalar(b) else refuse()


def _check_alike(a: Tensor, b: Tensor) -> None:
    check_shape("other", b, a.shape)
    if (ranks := [len(pattern_of(x).sizes) for x in (a, b)])[0] != ranks[1]:
        raise RuntimeError(f"both must be sparse in equally many dimensions, got {ranks}")


def _add_to_dense(a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    pattern, values = pattern_of(b), storage_of(b).values
    dtype = common_dtype([a._spec, b._spec])
    if out is None:
        total = writable_with(a.expand(b.shape).to(dtype, copy=True), values)
    else:
        mutation.check_writable(total := out, b._spec.new(dtype=dtype), False)
    if pattern.sizes:
        total.index_put_(pattern.indices.unbind(), values.to(total.dtype), accumulate=True)
    else:
        total.add_(values.sum(0, dtype=values.dtype))
    return recorded(total, (total, unchanged), (b, unchanged)) if is_recorded(b) else total


def _add(a: Any, b: Any, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        refuse()
    b = b if alpha == 1 else b * alpha
    if not (is_sparse(a) and is_sparse(b)):
        dense, sparse = (b, a) if is_sparse(a) else (a, b)
        shape = broadcast_shapes(a._spec.shape, b._spec.shape)
        return _add_to_dense(dense, sparse.expand(shape), out)
    _check_alike(a, b)
    first, second = storage_of(a), storage_of(b)
    pattern, both = first.pattern, (first, second)
    is_coalesced = pattern.is_coalesced and second.pattern.is_coalesced
    if is_coalesced and pattern.lies_as(second.pattern):
        total = from_values(pattern, first.values + second.values)
    else:
        indices, values = cat([x.pattern.indices for x in both], 1), cat([x.values for x in both])
        total = from_coordinates(pattern.sizes, indices, values)
        # However often gradients accumulate, they stay within twice the dense size.
        if is_coalesced or not a.is_sparse or len(values) > 2 * math.prod(pattern.sizes):
            total = coalesced(total, a.layout)
    return recorded(total, (a, unchanged), (b, unchanged))


def _copy(x: Tensor, *, dtype: DType, order: object = None, device: Device | None = None) -> Tensor:
    if dtype is not x.dtype and min(dtype._kind, x.dtype._kind) < Kind.FLOAT:
        x = coalesced(x)  # Rounding is not linear.
    source, place = x.device, device or x.device
    values = storage_of(x).values.to(place, dtype, copy=True)
    result = from_values(pattern_of(x).moved(place), values)
    return recorded(result, (x, lambda grad: grad.to(source)))


def _assign(target: Tensor, source: Any) -> Tensor:
    if is_sparse(source):
        check_shape("src", source, target.shape)
        return _copy(source, dtype=target.dtype)
    if isinstance(source, Tensor) or source != 0:
        refuse()
    return sparse_zeros(target.shape, target, target.layout, len(pattern_of(target).sizes))


_SUMS: dict[str, Callable[..., Tensor]] = {
    "add": _add,
    "add_scaled": _add,
    "sub": functools.partial(_add, alpha=-1),
}
_RULES: dict[str, Callable[..., Tensor]] = {
    **_SUMS,
    "neg": lambda x: _linear(x, Tensor.neg, Tensor.neg),
    "conj": lambda x: _linear(x, Tensor.conj, Tensor.conj),
    "view_as_real": _as_real,
    "mul": _mul,
    "div": _div,
    "copy": _copy,
    "transfer": lambda x, device: _copy(x, dtype=x.dtype, device=device),
    "assign": _assign,
    "matmul": products.product,
    "sum": reductions.summed,
    "permute": rearranging.permuted,
    "unsqueeze": rearranging.unsqueezed,
    "expand": rearranging.expanded,
    "index": rearranging.picked,
    "slice": rearranging.sliced,
    "select": rearranging.selected,
    "cat": rearranging.joined,
}
"""By a primitive's name: `rule(*operands, **attrs)`."""
