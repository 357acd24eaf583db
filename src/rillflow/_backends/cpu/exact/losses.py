"""The negative log-likelihood of class indices. A class out of range declines the call."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rillflow._backends.array.losses import MOST_ROWS_IN_ORDER
from rillflow._backends.cpu.elementwise import copy, in_order
from rillflow._backends.cpu.exact.registry import exact
from rillflow._backends.cpu.movement import empty_for
from rillflow._backends.cpu.runtime.kernel import Floats, Int, Ints, Kernel, Task, decline_if
from rillflow._codegen.language import F32, F64, I64, Value, Variable, constant, loop, when, where
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import float32
from rillflow._core.spec import Spec
from rillflow._ops.loss.classes import nll_backward_p, nll_p


def _counted(target: Ints, rows: Int, classes: Int, ignored: Int) -> Iterator[Value]:
    """The offset of each row's target, but for the ignored ones."""
    for row in loop(0, rows):
        with when((label := target[row]) != ignored):
            decline_if((label < 0) | (label >= classes))
            yield row * classes + label


def _divisor(target: Ints, rows: Int, classes: Int, ignored: Int, mean: Int) -> Value:
    count = Variable(constant(0, I64))
    for _ in _counted(target, rows, classes, ignored):
        count.value += 1
    decline_if(count.value == 0)
    return where(mean != 0, count.value, 1).to(F64)


@Kernel
def _forward(
    task: Task, loss: Floats, x: Floats, target: Ints, rows: Int, classes: Int, ignored: Int,
    mean: Int,
) -> None:  # fmt: skip
    total = Variable(constant(0.0, F64))
    for offset in _counted(target, rows, classes, ignored):
        total.value += x[offset].to(F64)
    loss[0] = ((0.0 - total.value) / _divisor(target, rows, classes, ignored, mean)).to(F32)


@Kernel
def _backward(
    task: Task, grad: Floats, g: Floats, target: Ints, rows: Int, classes: Int, ignored: Int,
    mean: Int,
) -> None:  # fmt: skip
    decline_if(g[0] != g[0])  # The compiler may move the sign below, which would show in a NaN.
    share = (g[0].to(F64) / -_divisor(target, rows, classes, ignored, mean)).to(F32)
    for offset in _counted(target, rows, classes, ignored):
        grad[offset] = share


def _work(call: Call) -> int:
    source, target = call.operands
    fits = target.numel <= MOST_ROWS_IN_ORDER and abs(call.attrs["ignored"]) < 2**63
    return max(source.numel, call.out.numel) * (fits and source.dtype is call.out.dtype is float32)


@exact(nll_p, _work)
def _nll(out: Spec, x: np.ndarray, target: np.ndarray, *, ignored: int, mean: bool) -> np.ndarray:
    operands = in_order(x, (0, 1)), in_order(target, (0,))
    _forward(1, loss := empty_for(out), *operands, *x.shape, ignored, mean)
    return loss


@exact(nll_backward_p, _work)
def _nll_backward(
    out: Spec, g: np.ndarray, target: np.ndarray, *, classes: int, ignored: int, mean: bool
) -> np.ndarray:
    copy(grad := empty_for(out), 0.0)
    _backward(1, grad, g, in_order(target, (0,)), *out.shape, ignored, mean)
    return grad
