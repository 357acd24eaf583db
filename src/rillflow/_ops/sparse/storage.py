"""How a sparse tensor is held, and how gradients pass between it and its values.

Its storage has a pattern, and a dense tensor with a value for each entry. Those values have no
history, since the sparse tensor has it. A gradient for a sparse tensor is one for the matrix that
it stands for: dense, or sparse with zeros elsewhere.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from rillflow._core import duals
from rillflow._core.annotations import Layout, Shape, Spec, Tensor
from rillflow._core.autograd.engine import current_edge
from rillflow._core.autograd.graph import Grads, Node, attach
from rillflow._core.batching import gradient_for, sizes_of, with_axes
from rillflow._core.dtype import Kind
from rillflow._core.modes import modes
from rillflow._core.storage import Storage
from rillflow._core.tensor import assemble
from rillflow._ops.index.searching import searchsorted_p
from rillflow._ops.sparse.pattern import COO, Pattern, flat_positions


def refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError("this does not work on a sparse tensor; convert it with to_dense()")


class SparseSpec(Spec):
    """The spec of the dense tensor that it stands for, which is mapped as its values are."""

    __slots__ = ("axes", "layout", "physical")
    kind = "sparse"
    physical: Spec
    to_plain = stored = addressable = refuse

    def __init__(self, dense: Spec, layout: Layout) -> None:
        super().__init__(dense.shape, dense.dtype, dense.device, dense.strides)
        self.layout, self.axes = layout, dense.axes
        self.physical = dense.physical if dense.axes else self

    def primal(self, tensor: Tensor) -> Tensor:
        storage = storage_of(tensor)
        values = storage.values._spec.primal(storage.values)
        return tensor if values is storage.values else from_values(storage.pattern, values)

    def grad_for(self, tensor: Tensor, owner: Spec) -> Tensor:
        if self.axes or owner.axes:
            pattern, values = entries(tensor)
            tensor = from_values(pattern, gradient_for(values, owner))
        is_alike = owner.layout in (self.layout, Layout.strided)
        return tensor if is_alike else coalesced(tensor, owner.layout)


_sparse_spec = functools.lru_cache(maxsize=256)(SparseSpec)


class SparseStorage(Storage):
    """In-place operators may replace both parts, for all aliases."""

    __slots__ = ("pattern", "values")

    def __init__(self, spec: Spec, pattern: Pattern, values: Tensor) -> None:
        # It counts as exported since `_values()` hands the values out, to be written unnoticed.
        super().__init__(None, spec, exported=True)  # type: ignore[arg-type]
        self.pattern, self.values = pattern, values

    window = admit = export = refuse
    is_read_only = False

    def copy(self) -> SparseStorage:
        return SparseStorage(self.spec, self.pattern.moved(self.spec.device), self.values.clone())


def is_sparse(x: Any) -> bool:
    """Whether it is a sparse tensor, in any layout."""
    return isinstance(x, Tensor) and x._spec.kind == "sparse"


def storage_of(x: Tensor) -> SparseStorage:
    if not isinstance(storage := x._storage, SparseStorage):
        raise RuntimeError("input must be a sparse tensor, got a dense one")
    return storage


def pattern_of(x: Tensor) -> Pattern:
    return storage_of(x).pattern


def own_pattern(x: Tensor) -> Pattern:
    """The pattern, after making sure that a write to its indices will change no other tensor."""
    if not (pattern := pattern_of(x)).is_exposed:
        storage_of(x).pattern = pattern = pattern.moved(x.device)
        pattern.is_exposed = True
    return pattern


def stored_values(x: Any) -> Any:
    """A sparse tensor's values, without their history. Anything else is returned as it is."""
    return storage_of(x).values if is_sparse(x) else x


def is_recorded(*operands: Any) -> bool:
    return modes.grad and any(isinstance(x, Tensor) and x.requires_grad for x in operands)


class SparseBackward(Node):
    """A sparse operation, with a function for each input's gradient."""

    __slots__ = ("_rules", "is_masked")

    def __init__(self, result: Spec, rules: Sequence[Rule], is_masked: bool) -> None:
        super().__init__([current_edge(x) for x, _ in rules], [result])
        self._rules, self.is_masked = [rule for _, rule in rules], is_masked

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        pairs = zip(self._rules, needs, strict=True)
        return [rule(grads[0]) if needed else None for rule, needed in pairs]


Rule = tuple[Tensor, Callable[[Any], Tensor]]


def unchanged(grad: Tensor) -> Tensor:
    return grad


def recorded(result: Tensor, *rules: Rule, is_masked: bool = False) -> Tensor:
    """Give a result a history. `is_masked` says that only its entries' gradients are read."""
    if result.dtype._kind < Kind.FLOAT or not is_recorded(*(x for x, _ in rules)):
        return result
    node = SparseBackward(result._spec, rules, is_masked)
    return attach(result._alias(), (node, 0))


def needs_whole_gradient(x: Tensor) -> bool:
    """Whether the gradient of the elements that are not stored would reach a leaf."""
    pending = [edge] if modes.grad and (edge := current_edge(x)) else []
    seen = set()
    while pending:
        if not isinstance(node := pending.pop()[0], SparseBackward):
            return True
        if not (node.is_masked or node in seen):
            seen.add(node)
            pending += filter(None, node.edges)
    return False


def from_values(pattern: Pattern, values: Tensor) -> Tensor:
    """The sparse tensor that shares these values, and passes gradients to them."""
    if values.is_global or values.is_meta:
        raise NotImplementedError("a sparse tensor can be neither global nor on the meta device")
    dense = values._spec.new((*pattern.sizes, *values.shape[1:]))
    pattern = pattern.moved(dense.device) if pattern.is_exposed else pattern
    spec = _sparse_spec(with_axes(dense, sizes_of([values._spec])), pattern.layout)
    result: Tensor = assemble(spec, SparseStorage(dense, pattern, values._alias()), 0, [0])
    return recorded(result, (values, lambda grad: values_at(grad, pattern)), is_masked=True)


def from_coordinates(sizes: Shape, indices: Tensor, values: Tensor, **known: bool) -> Tensor:
    return from_values(Pattern(COO, sizes, indices, **known), values)


def values_of(x: Tensor) -> Tensor:
    """The values, with the tensor's history. If that is recorded, entries must be unique."""
    pattern = pattern_of(x)
    return recorded(storage_of(x).values._alias(), (x, functools.partial(from_values, pattern)))


def coalesced(x: Tensor, layout: Layout | None = None) -> Tensor:
    """The same tensor with one entry in each place, sorted, and perhaps in another layout."""
    pattern, values = pattern_of(x), storage_of(x).values
    layout = layout or pattern.layout
    if layout is pattern.layout and pattern.is_coalesced:
        return x
    target = Pattern(layout, pattern.sizes, pattern.indices, coalesced=True)
    target.is_exposed = pattern.is_exposed
    if pattern.is_coalesced and target.order == pattern.order:
        return recorded(from_values(target, values.clone()), (x, unchanged))
    target, slots = pattern.sorted_into(layout)
    totals = values.new_zeros(target.count, *values.shape[1:]).index_add_(0, slots, values)
    return recorded(from_values(target, totals), (x, unchanged))


def entries(x: Tensor, unique: bool = False) -> tuple[Pattern, Tensor]:
    """What to compute with. Unless `unique`, the computation must be linear in the values."""
    if (unique or is_recorded(x)) and not pattern_of(x).is_unique:
        x = coalesced(x)
    return pattern_of(x), values_of(x)


def dual_parts(x: Tensor, level: duals.Level) -> tuple[Tensor, Tensor | None]:
    """`duals.parts`, in any layout."""
    if not is_sparse(x):
        return duals.parts(x, level)
    if not duals.has_tangent(storage_of(x).values):
        return x, None
    pattern, values = entries(x)
    primal, tangent = duals.parts(values, level)
    return from_values(pattern, primal), None if tangent is None else from_values(pattern, tangent)


def densified(pattern: Pattern, values: Tensor) -> Tensor:
    if not pattern.sizes:
        return values.sum(0, dtype=values.dtype)
    dense = values.new_zeros((*pattern.sizes, *values.shape[1:]))
    return dense.index_put_(pattern.indices.unbind(), values, accumulate=True)


def found_in(pattern: Pattern, wanted: Pattern) -> tuple[Tensor, Tensor]:
    """Where a coalesced pattern, which is not empty, has another's entries, and whether it does."""
    keys, sought = pattern.keys(), flat_positions(wanted.indices, pattern.sizes, pattern.order)
    slots = searchsorted_p(keys, sought, right=False).clamp_max(pattern.count - 1)
    return slots, keys[slots] == sought


def values_at(x: Tensor, wanted: Pattern) -> Tensor:
    """The elements of a dense or sparse tensor in the places of some entries."""
    if is_sparse(x) and pattern_of(x).sizes != wanted.sizes:
        x = densified(*entries(x))
    if not is_sparse(x):
        return x[wanted.indices.unbind()] if wanted.sizes else x.repeat(wanted.count, *[1] * x.ndim)
    if pattern_of(x).is_unique and pattern_of(x).lies_as(wanted):
        return values_of(x)
    pattern, values = entries(coalesced(x))
    if not pattern.count:
        return values.new_zeros(wanted.count, *values.shape[1:])
    slots, is_found = found_in(pattern, wanted)
    return values[slots].where(is_found.view(-1, *[1] * (values.ndim - 1)), values.new_zeros(()))
