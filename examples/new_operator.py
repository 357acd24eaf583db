"""Two new operators, written as those in `rillflow/_ops` are. These imports are private."""

from __future__ import annotations

import rillflow as flow
from rillflow import Tensor
from rillflow._backends.array.elementwise import bind_formula
from rillflow._core.checks import FLOATING, check_kind
from rillflow._core.dispatch.operator import INPLACE, METHOD, operator
from rillflow._ops.pointwise.definition import pointwise


@operator(METHOD | INPLACE)
def snake(input: Tensor, frequency: float = 1.0) -> Tensor:
    """A composite: `x + sin(frequency * x)² / frequency`."""
    check_kind("input", input.dtype, FLOATING)
    if frequency <= 0:
        raise ValueError(f"frequency must be positive, got {frequency}")
    return input + (frequency * input).sin().square() / frequency


bell_p = pointwise(
    "bell",
    lambda m, x: m.exp(-x * x),  # On single elements. Every kernel is made from this.
    (lambda g, x, out: -2 * g * x * out,),  # On tensors. Only what it names is saved.
    kinds=FLOATING,
)
bell_p.register("cpu", bind_formula)  # Under `_ops`, the back ends do this as they load.


@operator(METHOD | INPLACE)
def bell(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A primitive: `exp(-x²)`, in one pass over memory."""
    return bell_p(input, out=out)


x = flow.linspace(-2, 2, 5, dtype=flow.float64, requires_grad=True)
assert flow.autograd.gradgradcheck(lambda x: x.snake(2.0).bell(), (x,))

large = flow.randn(100_000)
flow.testing.assert_close(large.clone().bell_(), (-large.square()).exp())

try:
    x.snake(0)
except ValueError as error:
    print(error)
