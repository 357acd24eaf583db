"""A primitive with an array kernel and a tuned one: each row's sum of squares.

These imports are private. In the package, the three parts go in `_ops`, `_backends/array` and
`_backends/cpu`.
"""

from __future__ import annotations

import numpy as np

import rillflow as flow
from rillflow._backends.array.registry import array_kernel
from rillflow._backends.cpu.registry import tuned
from rillflow._backends.cpu.runtime.kernel import Floats, Int, Kernel, Task
from rillflow._codegen.language import F32, Variable, constant, fold_lanes, target, vectors
from rillflow._core.checks import FLOATING, check_kind, check_rank
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.sbp import signatures
from rillflow._core.spec import Spec


@primitive(
    grad=(lambda g, x: 2 * g.unsqueeze(1) * x,),
    sbp=lambda x: signatures([("row", "column")], ("row",)),
)
def energy_p(x: Spec) -> Spec:
    check_rank("x", x, 2)
    check_kind("x", x.dtype, FLOATING)
    return x.new(x.shape[:1])


@array_kernel(energy_p)
def energy_of_any_array(xp, out: Spec, x):
    return xp.sum(x * x, axis=1)


@Kernel
def sum_squares(task: Task, length: Int, result: Floats, x: Floats) -> None:
    """One task for each row, with a running sum in each lane of one register."""
    row = x + task.index * length
    sums = Variable(constant(0.0, F32 * target().lanes))
    for i, count in vectors(0, length):
        value = row.load(i, count)  # Past the row's end, lanes are zero and nothing is read.
        sums.value = sums.value + value * value
    result[task.index] = fold_lanes(lambda a, b: a + b, sums.value)


@tuned(energy_p)
def energy_of_large_float32(out: Spec, x: np.ndarray) -> np.ndarray:
    rows, length = x.shape
    result = np.empty(rows, np.float32)
    sum_squares(rows, length, result, np.ascontiguousarray(x))  # `x` may have any strides.
    return result


for x in flow.randn(3, 5), flow.randn(64, 1001), flow.randn(1001, 64).t():
    flow.testing.assert_close(energy_p(x), x.square().sum(1))
assert flow.autograd.gradgradcheck(energy_p, (flow.randn(2, 3).double().requires_grad_(),))
print("both kernels agree with x.square().sum(1)")
