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
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from rillflow._codegen.methods import allocator
from rillflow._core.autograd.graph import (
    Edge,
    Grads,
    Node,
    Packed,
    already_released,
    attach,
    edge_of,
    is_packable,
    overwritten,
)
from rillflow._core.dispatch.plans import Plans
from rillflow._core.modes import modes
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor, assemble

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

    def apply(self, first: Any, saved: Mapping[int, Any], needs: Sequence[bool] = ()) -> Any:
        arguments = self.known.copy()
        for position, place in self.gaps:
            if isinstance(place, int):
                arguments[position] = saved[place]
            else:
                arguments[position] = needs if place is None else tuple(map(saved.get, place))
        return self.rule(first, *arguments)


class Derivative:
    """A primitive's rules, bound to one call's metadata."""

    def __init__(self, call: Call, product_class: type[Product] | None = None) -> None:
        grad, count, bound = call.primitive.grad, len(call.operands), self.bind
        assert grad is not None
        self._product_class = product_class or Product
        self.call = call
        if isinstance(grad, tuple):
            chosen = (grad[min(i, len(grad) - 1)] for i in range(count))
            self.joint, self.rules = None, [x and bound(x, i) for i, x in enumerate(chosen)]
        else:
            self.joint = bound(grad)
            self.rules = [self.joint] * count
        self.differentiable = [
            position
            for position, (x, rule) in enumerate(zip(call.operands, self.rules, strict=True))
            if rule and x and not x.is_number
        ]
        self.conjugates = call.primitive.holomorphic and call.results[0].dtype.is_complex
        self._products: dict[tuple[bool, ...], Product] = {}

    def bind(self, rule: Rule, position: int = 0) -> _BoundRule:
        """Look up what a rule's parameters name. It is for the operand at `position`."""
        call = self.call
        names, count = call.primitive.operand_names, len(call.operands)
        fixed, everything = len(names) - call.primitive.is_variadic, count + len(call.results)
        places: dict[str, Any] = {name: i for i, name in enumerate(names)}
        values: dict[str, Any] = {
            f"{k}_spec": x for k, x in zip(names, call.operands, strict=False)
        }
        if call.primitive.is_variadic:
            places[names[-1]] = range(fixed, count)
            values[f"{names[-1]}_spec"] = call.operands[fixed:]
        places |= {"needs": None, "out": count if call.single else range(count, everything)}
        places |= {f"out_{i - count}": i for i in range(count, everything)}
        values |= call.attrs | {"position": position - fixed}
        requests = rule.__code__.co_varnames[1 : rule.__code__.co_argcount]
        gaps = [(i, places[name]) for i, name in enumerate(requests) if name in places]
        slots = [[at] if type(at) is int else at or [] for _, at in gaps]
        known = [None if name in places else values[name] for name in requests]
        return _BoundRule(rule, known, gaps, tuple(itertools.chain(*slots)))

    def saves_for(self, operands: Sequence[Any]) -> Sequence[int]:
        needs = [False] * len(operands)
        for position in self.differentiable:
            needs[position] = operands[position]._requires_grad
        return self.product(tuple(needs)).saves

    def product(self, needs: tuple[bool, ...]) -> Product:
        if (product := self._products.get(needs)) is None:
            product = self._products[needs] = self._product_class(self, needs)
        return product

    def record(self, operands: Sequence[Any]) -> PrimitiveNode:
        """A node for one call, which has yet to `save` what its rules take."""
        edges: list[Edge | None] = [None] * len(operands)
        for position in self.differentiable:
            if (x := operands[position])._requires_grad:
                edges[position] = edge_of(x)
        node: PrimitiveNode = allocator(PrimitiveNode)()
        node._product = self.product(tuple([edge is not None for edge in edges]))
        Node.__init__(node, edges, self.call.results)
        return node


class Product:
    """The vector-Jacobian product of one call, for some of its operands. It has plans too."""

    __slots__ = ("derivative", "evaluate", "needs", "plans", "saves", "saves_tensors")

    def __init__(self, derivative: Derivative, needs: tuple[bool, ...]) -> None:
        self.derivative, self.needs, call = derivative, needs, derivative.call
        rules = (rule for rule, needed in zip(derivative.rules, needs, strict=True) if needed)
        self.saves = sorted({slot for rule in rules if rule for slot in rule.saves})
        specs = (*call.operands, *call.results)
        self.saves_tensors = any(specs[i] and not specs[i].is_number for i in self.saves)
        self.plans = Plans(f"{call.primitive.name}_vjp", self._apply_rules)
        self.evaluate: Callable[[Sequence[Any]], Sequence[Tensor | None]] = self.plans.run

    def _apply_rules(self, values: Sequence[Any], keywords: object) -> Sequence[Tensor | None]:
        """`values` are the results' gradients, and then those in `saves`."""
        derivative, needs = self.derivative, self.needs
        count = len(derivative.call.results)
        grads, saved = list(values[:count]), dict(zip(self.saves, values[count:], strict=True))
        # As conj(conj(g) f') = g conj(f'), rules can ignore complex numbers.
        if derivative.conjugates:
            grads = _conjugated(grads)

        first = grads[0] if derivative.call.single else grads
        if derivative.joint:
            results = derivative.joint.apply(first, saved, needs)
        else:
            results = [
                rule.apply(first, saved, needs) if rule and needed else None
                for rule, needed in zip(derivative.rules, needs, strict=True)
            ]
        results = _conjugated(results) if derivative.conjugates else results
        return list(map(_unbroadcast, results, derivative.call.operands, needs))


class PrimitiveNode(Node):
    """A recorded call of a primitive. Saved values are numbered: operands, then results.

    A tensor is saved as its spec, storage, offset, version counter and version; or as `Packed`.
    """

    __slots__ = ("_product", "_saved")
    _product: Product
    _saved: dict[int, Any] | None

    @property
    def call(self) -> Call:
        return self._product.derivative.call

    def name(self) -> str:
        return self.call.primitive.name.title().replace("_", "") + "Backward"

    def save(self, values: Sequence[Any]) -> None:
        saved = self._saved = {}
        for slot in self._product.saves:
            x = values[slot]
            if isinstance(x, Tensor):
                parts = x._spec, x._storage, x._offset, x._versions, x._versions[0]
                x = Packed(x) if modes.saved_hooks and is_packable(x) else parts
            saved[slot] = x

    def release(self) -> None:
        if self._product.saves_tensors:
            self._saved = None

    def _with_history(self, tensor: Tensor, slot: int) -> Tensor:
        """A saved tensor gets its history back, for a pass that is itself recorded."""
        if (output := slot - len(self.edges)) < 0:
            return attach(tensor, self.edges[slot])
        return attach(tensor, (self, output)) if output in self.call.inexact else tensor

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        return self._evaluate(self._product.derivative.product(tuple(needs)), grads)

    def run(self, grads: Grads, keep_graph: bool) -> Sequence[Tensor | None]:
        results = self._evaluate(product := self._product, grads)
        if product.saves_tensors and not keep_graph:
            self._saved = None
        return results

    def _evaluate(self, product: Product, grads: Grads) -> Sequence[Tensor | None]:
        if not product.saves:
            return product.evaluate(grads)
        values: list[Any] = [*grads]
        saved, is_recorded = self._saved, modes.grad
        for slot in product.saves:
            if saved is None:
                raise already_released(self)
            if type(x := saved[slot]) is tuple:
                spec, storage, offset, versions, version = x
                if versions[0] != version:
                    raise overwritten(self, spec, version, versions[0])
                x = assemble(spec, storage, offset, versions)
            elif type(x) is Packed:
                x = x.unpack(self)
            else:
                values.append(x)
                continue
            values.append(self._with_history(x, slot) if is_recorded else x)
        return product.evaluate(values)


def _unbroadcast(grad: Any, operand: Spec, needed: bool) -> Any:
    """The engine would do this, but here it is part of the product's plan."""
    if not needed:
        return None
    is_wider = isinstance(grad, Tensor) and grad._spec.shape != operand.shape
    return grad.sum_to_size(operand.shape) if is_wider else grad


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

    def _evaluate(self, product: Product, grads: Grads) -> Sequence[Tensor | None]:
        if modes.grad:
            grads = [None if grad is None else self._tied(grad) for grad in grads]
        return super()._evaluate(product, grads)


def piecewise_linear(result: Tensor) -> Tensor:
    """Give an operator's result a second derivative of zeros, where it would have none at all."""
    if type(result._node) is PrimitiveNode:
        result._node.__class__ = _PiecewiseLinearNode
    return result
