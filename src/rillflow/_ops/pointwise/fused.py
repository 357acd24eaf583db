"""Pointwise functions that take one pass forward and one backward.

A derivative is written once, as a formula. A plain backward pass runs it as one kernel. When the
backward pass is itself recorded, the same formula runs on tensors, which gives every higher order.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from rillflow._core.annotations import Tensor
from rillflow._core.checks import FLOATING
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import Kind
from rillflow._ops.pointwise.definition import pointwise
from rillflow._ops.pointwise.selection import where_p


class _TensorMath:
    """The `m` of a formula whose operands are tensors."""

    where = where_p

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        return getattr(Tensor, name)


TENSOR_MATH = _TensorMath()


def fused_backward(name: str, formula: Callable[..., Any]) -> Primitive[Tensor]:
    """The primitive `<name>_backward`, of a formula that is linear in its first operand."""

    def on_tensors(grad: Tensor, *operands: Any) -> Tensor:
        wide = [x._upcast() if isinstance(x, Tensor) else x for x in (grad, *operands)]
        return formula(TENSOR_MATH, *wide).to(grad.dtype)

    return pointwise(f"{name}_backward", formula, decompose=on_tensors, linear=[(0,)])


def fused(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    kinds: Collection[Kind] = FLOATING,
) -> Primitive[Tensor]:
    """A primitive of a tensor and up to two numbers.

    The formulas are `forward(m, x, *numbers)` and `backward(m, grad, x, *numbers)`.
    """
    backward_p = fused_backward(name, backward)
    numbers = forward.__code__.co_argcount - 2
    rule = (
        lambda g, x: backward_p(g, x),
        lambda g, x, a: backward_p(g, x, a),
        lambda g, x, a, b: backward_p(g, x, a, b),
    )[numbers]
    names = ("x", "a", "b")[: 1 + numbers]
    return pointwise(name, forward, (rule, *[None] * numbers), kinds=kinds, names=names)
