"""Gradient rules, and the node that applies them.

A rule is a function of the incoming gradient. The names of its other parameters say what it
needs, and so what the forward pass saves:

- an operand's name: that operand (a tuple, for `*operands`);
- `out`: the result (a tuple, if there are several);
- `out_0`, `out_1` and on: one of several results;
- an attribute's name: that attribute;
- an operand's name and `_spec`: its metadata alone;
- `position`: which of the `*operands` the gradient is for;
- `needs`: for each operand, whether its gradient is wanted.

A primitive has a tuple with one rule, or None, for each operand; or else a single joint rule that
returns every operand's gradient.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from rillflow._core.autograd.graph import (
    Edge,
    Grads,
    Node,
    Packed,
    Saved,
    already_released,
    attach,
    edge_of,
    kept,
    now,
)
from rillflow._core.modes import modes
from rillflow._core.tensor import Tensor

if TYPE_CHECKING:
    from rillflow._core.dispatch.call import Call

Rule: TypeAlias = Callable[..., Any]
GradRules: TypeAlias = tuple[Rule | None, ...] | Rule


class _BoundRule(NamedTuple):
    """A rule with its arguments after the gradient: those that are known, and gaps for the rest."""

    rule: Rule
    known: list[Any]
    gaps: list[tuple[int, int | range | None]]
    """A position, and the saved value or values that go there. None stands for `needs`."""
    saves: tuple[int, ...]


class Derivative:
    """A primitive's rules, bound to one call's metadata."""

    def __init__(self, call: Call, grad: GradRules) -> None:
        names, count = call.primitive.operand_names, len(call.operands)
        fixed, everything = len(names) - call.primitive.is_variadic, count + len(call.results)
        places: dict[str, Any] = {name: i for i, name in enumerate(names)}
        constants = {f"{name}_spec": x for name, x in zip(names, call.operands, strict=False)}
        if call.primitive.is_variadic:
            places[names[-1]] = range(fixed, count)
            constants[f"{names[-1]}_spec"] = call.operands[fixed:]
        places |= {"needs": None, "out": count if call.single else range(count, everything)}
        places |= {f"out_{i - count}": i for i in range(count, everything)}

        def bound(rule: Rule, position: int) -> _BoundRule:
            requests = rule.__code__.co_varnames[1 : rule.__code__.co_argcount]
            values = constants | call.attrs | {"position": position - fixed}
            gaps = [(i, places[name]) for i, name in enumerate(requests) if name in places]
            slots = [[at] if type(at) is int else at or [] for _, at in gaps]
            known = [None if name in places else values[name] for name in requests]
            return _BoundRule(rule, known, gaps, tuple(itertools.chain(*slots)))

        self.call, self.rules = call, []
        if isinstance(grad, tuple):
            chosen = (grad[min(i, len(grad) - 1)] for i in range(count))
            self.joint, self.rules = (
                None,
                [rule and bound(rule, i) for i, rule in enumerate(chosen)],
            )
        else:
            self.joint = bound(grad, 0)
            self.rules = [self.joint] * count
        self.differentiable = [
            (position, rule.saves)
            for position, (x, rule) in enumerate(zip(call.operands, self.rules, strict=True))
            if rule and x and not x.is_number
        ]
        self.conjugates = call.primitive.holomorphic and call.results[0].dtype.is_complex

    def record(self, operands: Sequence[Any]) -> PrimitiveNode:
        """A node for one call, which has yet to `save` what it wants."""
        edges: list[Edge | None] = [None] * len(operands)
        wanted: tuple[int, ...] = ()
        for position, saves in self.differentiable:
            x = operands[position]
            if x._requires_grad:
                edges[position] = edge_of(x) if x._node is None else (x._node, x._output)
                wanted += saves
        node = object.__new__(PrimitiveNode)  # Calling the class would take twice as long.
        node.edges, node.specs = edges, self.call.results
        node.sequence, node.watch = now(), None
        node._derivative, node._saved, node.wanted = self, None, wanted
        if modes.notes_origins:
            node.note_origin()
        return node


class PrimitiveNode(Node):
    """A recorded call of a primitive. Saved values are numbered: operands, then results."""

    __slots__ = ("_derivative", "_saved", "wanted")
    _derivative: Derivative
    _saved: dict[int, Any] | None
    wanted: tuple[int, ...]

    def name(self) -> str:
        return self._derivative.call.primitive.name.title().replace("_", "") + "Backward"

    def save(self, values: Sequence[Any]) -> None:
        """Keep those that are `wanted`."""
        keep: Callable[[Tensor], Saved] = kept
        slots: Sequence[int] = self.wanted
        if modes.saved_hooks:  # They see each tensor once, and in order.
            keep, slots = Packed, sorted(set(slots))
        saved = {}
        for slot in slots:
            value = values[slot]
            saved[slot] = keep(value) if isinstance(value, Tensor) else value
        self._saved = saved

    def release(self) -> None:
        for value in self._saved.values() if self._saved else ():
            if isinstance(value, Saved):
                self._saved = None
                return

    def _unpack(self, slot: int) -> Any:
        if self._saved is None:
            raise already_released(self)
        value = self._saved[slot]
        if not isinstance(value, Saved):
            return value
        tensor = value.unpack(self)
        if not modes.grad:
            return tensor
        # This pass is itself recorded, so the tensor needs its history back.
        output = slot - len(self.edges)
        if output < 0:
            return attach(tensor, self.edges[slot])
        return attach(tensor, (self, output)) if output in self._derivative.call.inexact else tensor

    def _apply(self, bound: _BoundRule, grad: Any, needs: Sequence[bool]) -> Any:
        rule, arguments, gaps, _ = bound
        if gaps:
            arguments = arguments.copy()
            for position, place in gaps:
                if isinstance(place, int):
                    arguments[position] = self._unpack(place)
                else:
                    arguments[position] = needs if place is None else (*map(self._unpack, place),)
        return rule(grad, *arguments)

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        derivative = self._derivative
        # As conj(conj(g) f') = g conj(f'), rules can ignore complex numbers.
        if derivative.conjugates:
            grads = _conjugated(grads)
        grad = grads[0] if derivative.call.single else grads
        if derivative.joint:
            results = self._apply(derivative.joint, grad, needs)
        else:
            results = []
            for i, rule in enumerate(derivative.rules):
                results.append(self._apply(rule, grad, needs) if rule and needs[i] else None)
        return _conjugated(results) if derivative.conjugates else results


def _conjugated(grads: Sequence[Tensor | None]) -> Grads:
    return [None if grad is None else grad.conj() for grad in grads]


class _ZeroSlope(Node):
    """Passes a gradient on to its first input, and zeros to the others."""

    __slots__ = ()

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        (grad,) = grads
        assert grad is not None
        specs = [edge and edge[0].specs[edge[1]] for edge in self.edges[1:]]
        return grad, *(
            grad.new_zeros((), dtype=spec.dtype).expand(spec.shape) if spec and needed else None
            for spec, needed in zip(specs, needs[1:], strict=True)
        )


class _PiecewiseLinearNode(PrimitiveNode):
    __slots__ = ()

    def _tied(self, grad: Tensor) -> Tensor:
        grad._refresh()
        return attach(grad._alias(), (_ZeroSlope((edge_of(grad), *self.edges), (grad._spec,)), 0))

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        if modes.grad:
            grads = [None if grad is None else self._tied(grad) for grad in grads]
        return super().backward(grads, needs)


def piecewise_linear(result: Tensor) -> Tensor:
    """Give an operator's result a second derivative of zeros, where it would have none at all."""
    if type(result._node) is PrimitiveNode:
        result._node.__class__ = _PiecewiseLinearNode
    return result
