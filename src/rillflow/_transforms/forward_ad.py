"""The handler of dual tensors: call the primitive on the primals, and then compute the tangents.

A primitive's rule is the first of these that it has:

1. the record's `jvp`, which takes a tuple of tangents and then names what it needs, as in `vjp`;
2. if it is pointwise and real or holomorphic, its gradient rules, since its Jacobian is diagonal;
3. the primitive itself, where its signatures say that it is linear;
4. the record's `decompose`;
5. the transpose of its gradient rules, by a backward pass through them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

from rillflow._core import duals
from rillflow._core.autograd import engine
from rillflow._core.autograd.graph import attach, edge_of
from rillflow._core.autograd.views import link_to
from rillflow._core.batching import sizes_of, with_axes, writable_with
from rillflow._core.dispatch import mutation
from rillflow._core.dispatch.call import Call, handler
from rillflow._core.dispatch.plans import Plans
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.duals import DualSpec, Level, depth_of, storage_of
from rillflow._core.modes import modes, switched
from rillflow._core.sbp import Split, Unsplit
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor, assemble
from rillflow._ops.creation.factories import zeros
from rillflow._ops.pointwise.definition import zero_gradient
from rillflow._ops.shape.conversion import assign_p
from rillflow._ops.shape.views import detached_view

Tangents: TypeAlias = Sequence[Tensor | None]
Values: TypeAlias = dict[int, Any]
"""Primals by number: the operands, and then the results."""
Rule: TypeAlias = Callable[[Tangents, Values], Tangents]


def _zeros(spec: Spec) -> Tensor:
    return zeros((), dtype=spec.dtype, device=spec.device).expand(spec.shape)


def _total(terms: Sequence[Tensor | None]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


@handler("dual")
class DualCall(Call):
    """Takes the innermost level among its operands. Those of outer levels are constants to it."""

    def __init__(
        self, primitive: Primitive[Any], operands: Sequence[Any], attrs: dict[str, Any]
    ) -> None:
        super().__init__(primitive, operands, attrs)
        depths = [x.depth if isinstance(x, DualSpec) else -1 for x in self.operands]
        self.varying = [i for i, depth in enumerate(depths) if depth == max(depths)]
        self.rule: Rule | None = None
        self.needed: Sequence[int] = ()
        """The numbers of the primals that the rule takes."""
        if self.redispatch is None and self.inexact and primitive.grad is not None:
            self._choose_rule()
            self._plans = Plans(f"{primitive.name}_jvp", self._apply_rule)

    def _placed(self, results: Sequence[Spec]) -> tuple[Spec, ...]:
        sizes = sizes_of(self.operands)
        return tuple(with_axes(x, sizes) for x in results)

    def _bind(self) -> None:
        return None

    # The rules.

    def _choose_rule(self) -> None:
        primitive, derivative = self.primitive, self.derivative
        if primitive.jvp is not None:
            own = derivative.bind(primitive.jvp)
            self.needed = own.saves
            self.rule = lambda t, values: self._listed(own.apply(t, values))
        elif self.window is not None:
            self.rule = lambda t, values: [primitive(t[0], **self.attrs)]
        elif primitive.formula is not None and (self.out.dtype.is_complex or self._is_real()):
            rules = (derivative.rules[i] for i in self.varying)
            self.needed = sorted({slot for rule in rules if rule for slot in rule.saves})
            self.rule = self._pointwise
        elif (groups := self._linear_groups()) is not None:
            count = len(self.operands)
            self.needed = [i for i in range(count) if any(i not in group for group in groups)]
            self.rule = functools.partial(self._linear, groups)
        elif primitive.decompose is None:
            self._product = derivative.product(
                tuple(i in self.varying and bool(rule) for i, rule in enumerate(derivative.rules))
            )
            self.needed = range(len(self.operands) + len(self.results))
            self.rule = self._transposed

    def _is_real(self) -> bool:
        return not any(self.operands[i].dtype.is_complex for i in self.varying)

    def _listed(self, results: Any) -> Sequence[Any]:
        return [results] if self.single else results

    def _pointwise(self, tangents: Tangents, values: Values) -> Tangents:
        shape, terms = self.out.shape, []
        for tangent, rule in zip(tangents, self.derivative.rules, strict=True):
            if tangent is not None and rule is not None and rule.rule is not zero_gradient:
                wide = tangent if tangent._spec.shape == shape else tangent.expand(shape)
                terms.append(rule.apply(wide, values))
        return [_total(terms)]

    def _linear_groups(self) -> list[set[int]] | None:
        """Sets of operands that cover the varying ones, and in each of which the call is linear."""
        groups, left = [], set(self.varying)
        found = [
            {i for i, sbp in enumerate(signature.operands) if sbp is Unsplit.PARTIAL_SUM}
            for signature in self.primitive.sbp(*self.operands, **self.attrs)
            if not any(isinstance(x, Split) for x in (*signature.operands, *signature.results))
        ]
        while left:
            best = max(found, key=lambda group: len(group & left), default=set())
            if not best & left:
                return None
            groups.append(best)
            left -= best
        return groups

    def _linear(self, groups: Sequence[set[int]], tangents: Tangents, values: Values) -> Tangents:
        unused, terms = dict(enumerate(tangents)), []
        for group in groups:
            operands = [values.get(i) for i in range(len(tangents))]
            for i in group:
                tangent = unused.pop(i, None)
                operands[i] = _zeros(self.operands[i]) if tangent is None else tangent
            terms.append(self._listed(self.primitive(*operands, **self.attrs)))
        return list(map(_total, zip(*terms, strict=True)))

    def _transposed(self, tangents: Tangents, values: Values) -> Tangents:
        given = [x for x in (*tangents, *values.values()) if isinstance(x, Tensor)]
        is_recorded = modes.grad and any(
            part.requires_grad for x in given for part in duals.with_all_tangents(x)
        )
        outputs = [values[len(tangents) + i] for i in range(len(self.results))]
        with switched(grad=True, saved_hooks=None):
            seeds = {i: outputs[i].new_zeros(outputs[i].shape) for i in self.inexact}
            edges: Any = [edge_of(seed.requires_grad_()) for seed in seeds.values()]
            saved = (values[slot] for slot in self._product.saves)
            grads = self._product.evaluate([*map(seeds.get, range(len(outputs))), *saved])
        roots: Any = [
            (engine.current_edge(grad), tangent)
            for grad, tangent in zip(grads, tangents, strict=True)
            if grad is not None and tangent is not None and grad.requires_grad
        ]
        found = engine.find_gradients(roots, edges, keep_graph=True, create_graph=is_recorded)
        for seed in seeds.values():
            seed.requires_grad = False
        return list(map(dict(zip(seeds, found, strict=True)).get, range(len(outputs))))

    def _apply_rule(self, given: Sequence[Any], keywords: object) -> list[Tensor]:
        """`given` are the tangents of the varying operands, and then the needed primals."""
        count = len(self.varying)
        known = dict(zip(self.varying, given, strict=False))
        tangents = tuple(map(known.get, range(len(self.operands))))
        values = dict(zip(self.needed, given[count:], strict=True))
        results = cast(Rule, self.rule)(tangents, values)
        if self.window is not None:
            return [cast(Tensor, results[0])]
        return [_own_tangent(results[i], self.results[i], given) for i in self.inexact]

    # A call.

    def apply(self, operands: Sequence[Any], out: Any) -> Any:
        if self.redispatch is not None:
            return self.redispatch(operands, out)
        for i in self.varying:
            if operands[i]._storage.tangent is None:  # Its level has ended.
                for x in operands:
                    depth_of(x)
                return self.primitive(*operands, out=out, **self.attrs)
        for i in self.varying[1:]:
            if operands[i]._storage.level is not operands[self.varying[0]]._storage.level:
                duals.refuse_threads()
        if out is not None or not self.inexact or not modes.forward_ad:
            return super().apply(operands, out)
        if self.rule is None:
            steps = self.primitive.decompose
            return self.run(operands) if steps is None else steps(*operands, **self.attrs)
        return self._run_forward(operands)

    def _primals(self, operands: Sequence[Any]) -> list[Any]:
        primals = [
            x._alias() if isinstance(x, Tensor) and x._requires_grad else x for x in operands
        ]
        for i in self.varying:
            primals[i] = operands[i]._storage.primal
        return primals

    def run(self, operands: Sequence[Any]) -> Any:
        """The results without tangents."""
        results = self.primitive(*self._primals(operands), **self.attrs)
        if self.window is not None and self.primitive.grad is not None:
            results._view = link_to(operands[0], ((self.primitive, self.attrs),), modes.grad)
        return results

    def _run_forward(self, operands: Sequence[Any]) -> Any:
        first, node = operands[self.varying[0]]._storage, None
        values = primals = self._primals(operands)
        if modes.grad and any(isinstance(x, Tensor) and x._requires_grad for x in operands):
            # The tangents depend on the primals' histories, and so do those of outer levels.
            node, values = self.derivative.record(operands), list(operands)
            for i in self.varying:
                values[i] = attach(primals[i]._alias(), edge_of(operands[i]))
        is_nested = node is not None and any(map(duals.has_tangent, primals))
        made = self.primitive(*(values if is_nested else primals), **self.attrs)
        results: list[Tensor] = [x._alias() if is_nested else x for x in self._listed(made)]
        values = [*values, *results]
        for slot in self.needed:
            if node is not None and (output := slot - len(operands)) in self.inexact:
                values[slot] = attach(results[output]._alias(), (node, output))
        given = [operands[i]._storage.tangent for i in self.varying]
        given += [values[slot] for slot in self.needed]
        for i, tangent in zip(self.inexact, self._plans.run(given), strict=True):
            results[i]._view = None
            results[i] = dual = duals.paired(results[i], tangent, first.level)
            if node is not None:
                dual._node, dual._output, dual._requires_grad = node, i, True
        if self.window is not None:
            results[0]._view = link_to(operands[0], ((self.primitive, self.attrs),), modes.grad)
            storage_of(results[0]).is_borrowed = first.is_borrowed
        if node is not None:
            node.save((*operands, *results))
        return results[0] if self.single else tuple(results)

    def write(self, targets: Sequence[Tensor], operands: Sequence[Any], recording: bool) -> None:
        """Any write is an assignment of results that were computed aside."""
        for target in targets:
            if modes.grad and depth_of(target) >= 0 and storage_of(target).is_borrowed:
                raise RuntimeError(
                    "this dual tensor shares the memory of a primal that requires gradients, so it"
                    " cannot be modified in place; clone it first"
                )
        if self.primitive is assign_p:
            super().write(targets, operands, recording)
            return
        for target, spec in zip(targets, self.results, strict=True):
            mutation.check_writable(target, spec, recording)
        if modes.grad:  # Autograd may save them, for the primals or for the tangents.
            operands = mutation.isolated(operands, targets, range(len(operands)))
        results = self.primitive(*operands, **self.attrs)
        for target, result in zip(targets, self._listed(results), strict=True):
            target.copy_(result)

    def run_into(self, targets: Sequence[Tensor], operands: Sequence[Any]) -> None:
        (target,), source = targets, operands[1]
        level = operands[self.varying[0]]._storage.level
        has_tangents = modes.forward_ad and bool(self.inexact)
        if has_tangents and isinstance(source, Tensor):
            _make_room(target, source)
        own, own_tangent = _split(target, level)
        values, tangent = _split(source, level)
        uncounted: Tensor = assemble(own._spec, own._storage, own._offset, [0])
        assign_p(uncounted, values, out=uncounted)
        if has_tangents and own_tangent is not None:
            own_tangent.copy_(0 if tangent is None else tangent)


def _own_tangent(tangent: Tensor | None, spec: Spec, given: Sequence[Any]) -> Tensor:
    """A rule's result in memory of its own, since a write to the dual will change it."""
    tangent = _zeros(spec) if tangent is None else tangent
    if tangent._spec.shape != spec.shape:
        tangent = tangent.expand(spec.shape)
    if tangent._spec.dtype is not spec.dtype:
        tangent = tangent.to(spec.dtype)
    memory = tangent._storage.memory
    if any(isinstance(x, Tensor) and x._storage.memory is memory for x in given):
        return tangent._copy_strided(spec.strides)
    return detached_view(duals.laid_like(tangent, spec))


def _split(x: Any, level: Level) -> tuple[Any, Tensor | None]:
    """The primal, without history, and the tangent of an operand that has no inner level."""
    if depth_of(x) == level.depth:
        return x._storage.primal, x._storage.tangent
    return x._alias() if isinstance(x, Tensor) else x, None


def _with_room(x: Tensor, source: Tensor) -> Tensor | None:
    """A dual over the same memory that can take the source's tangents, or None if `x` can."""
    if depth_of(source) < 0:
        return None
    level = storage_of(max(source, x, key=depth_of)).level
    (primal, tangent), (values, written) = _split(x, level), _split(source, level)
    inner, room = _with_room(primal, values), tangent
    if written is not None:
        room = writable_with(_zeros(x._spec) if room is None else room, written)
    if inner is None and room is tangent:
        return None
    room = cast(Tensor, room)
    room = (
        room._copy_strided(x._spec.strides) if room._spec.is_expanded or tangent is None else room
    )
    return duals.paired(primal if inner is None else inner, duals.laid_like(room, x._spec), level)


def _make_room(target: Tensor, source: Tensor) -> None:
    """Give the target's base the tangents that a write needs."""
    if _with_room(target, source) is None:
        return
    link = target._view
    base = target if link is None else link.base
    if (larger := _with_room(base, source)) is not None:
        duals.become(base, larger)
    if link is not None:
        link.take_again(target)
