"""The optimizers' steps on the rows of a table, in place.

A rule is a formula on vectors. It takes the weights, their gradient, the state and its settings,
and gives the new weights and state. A row is the weights and then each state.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rillflow._backends.cpu.runtime.kernel import Floats, Int, Ints, Kernel, Task
from rillflow._codegen import vector_math as m
from rillflow._codegen.language import F32, F64, I64, Value, call, loop, vectors, where
from rillflow.one_embedding._hashing import own_range, tasks_for
from rillflow.one_embedding._rows import prefetch_row, rows_per_task

Vectors = tuple[Value, ...]


def _sgd(w: Value, g: Value, *, lr: Value, shrink: Value) -> Vectors:
    return (shrink * w - lr * g,)


def _momentum(
    w: Value,
    g: Value,
    velocity: Value,
    *,
    lr: Value,
    shrink: Value,
    momentum: Value,
    share: Value,
    nesterov: Value,
) -> Vectors:
    velocity = momentum * velocity + share * g
    direction = where(nesterov != 0.0, g + momentum * velocity, velocity)
    return shrink * w - lr * direction, velocity


def _adam(
    w: Value,
    g: Value,
    mean: Value,
    square: Value,
    *,
    lr: Value,
    shrink: Value,
    share1: Value,
    share2: Value,
    correction: Value,
    eps: Value,
) -> Vectors:
    """Each share is `1 - beta`, which float32 could not compute precisely."""
    mean, square = mean + share1 * (g - mean), (1.0 - share2) * square + share2 * g * g
    return shrink * w - lr * (mean / (m.sqrt(square) * correction + eps)), mean, square


def _smart_decay_adam(
    w: Value,
    g: Value,
    mean: Value,
    square: Value,
    *,
    lr: Value,
    shrink: Value,
    beta1: Value,
    beta2: Value,
    eps: Value,
    elapsed: Value,
) -> Vectors:
    """Its settings are float64 scalars, and `elapsed` is the steps since the row's last."""
    decay1, decay2 = (call(F64, "llvm.pow.f64", beta, elapsed) for beta in (beta1, beta2))
    settings = decay1, decay2, 1.0 - beta1, 1.0 - beta2, (beta1 - decay1) / (1.0 - beta1)
    decay1, decay2, share1, share2, missed = (x.to(F32) for x in settings)
    new_mean, square = decay1 * mean + share1 * g, decay2 * square + share2 * g * g
    step = (new_mean + missed * mean) / (m.sqrt(square) + eps.to(F32))
    return shrink.to(F32) * w - lr.to(F32) * step, new_mean, square


def _started(total: Value, initial: Value) -> Value:
    """A row is made before its optimizer is known, so a sum of zero stands for its first value."""
    return where(total == 0.0, initial, total)


def _adagrad(
    w: Value, g: Value, total: Value, *, lr: Value, shrink: Value, initial: Value, eps: Value
) -> Vectors:
    total = _started(total, initial) + g * g
    return shrink * w - lr * (g / (m.sqrt(total) + eps)), total


def _ftrl(
    w: Value,
    g: Value,
    total: Value,
    z: Value,
    *,
    lr: Value,
    decay: Value,
    initial: Value,
    power: Value,
    lambda1: Value,
    lambda2: Value,
    beta: Value,
) -> Vectors:
    before = _started(total, initial)
    total = before + g * g
    old, new = (where(power == 0.0, 1.0, m.exp2(power * m.log2(x))) for x in (before, total))
    z = z + g - (new - old) / lr * w
    solved = (m.copysign(lambda1.splat(z.type.lanes), z) - z) / ((beta + new) / lr + lambda2)
    return where(m.abs(z) <= lambda1, 0.0, solved - lr * decay * w), total, z


class Rule(NamedTuple):
    formula: Callable[..., Vectors]
    states: int
    counts_steps: bool = False
    """Whether a row ends with the number of its last step, as an aligned int64."""

    @property
    def settings(self) -> list[str]:
        """The names of its numbers. A rule that counts steps is given this step's as `elapsed`."""
        return inspect.getfullargspec(self.formula).kwonlyargs

    def storage_dim(self, width: int) -> int:
        values = (1 + self.states) * width
        return values + values % 2 + 2 if self.counts_steps else values


RULES = {
    "sgd": Rule(_sgd, 0),
    "momentum": Rule(_momentum, 1),
    "adam": Rule(_adam, 2),
    "smart_decay_adam": Rule(_smart_decay_adam, 2, counts_steps=True),
    "adagrad": Rule(_adagrad, 1),
    "ftrl": Rule(_ftrl, 2),
}


@functools.cache
def _kernel(rule: Rule) -> Kernel:
    def body(
        task: Task,
        matrix: Floats,
        lines: Ints,
        grads: Floats,
        count: Int,
        width: Int,
        stride: Int,
        needed: Int,
        each: Int,
        *numbers: Value,
    ) -> None:
        scale, (start, stop) = numbers[0].to(F32), own_range(task, count, each)
        for i in loop(start, stop):
            prefetch_row(matrix, stride, needed, lines, i, stop)
            row, grad = matrix + lines[i] * stride, grads + i * width
            settings = dict(zip(rule.settings, numbers[1:], strict=True))
            if rule.counts_steps:
                last, now = (row + (needed - 2)).cast(I64), settings["elapsed"]
                # A snapshot may be ahead of an optimizer that starts anew.
                settings["elapsed"] = where(now > last[0].to(F64), now - last[0].to(F64), 1.0)
                last[0] = now.to(I64)
            for column, lanes in vectors(0, width):
                places = [k * width + column for k in range(1 + rule.states)]
                w, *state = (row.load(at, lanes) for at in places)
                results = rule.formula(w, grad.load(column, lanes) * scale, *state, **settings)
                for at, result in zip(places, results, strict=True):
                    row.store(at, result, lanes)

    kind = "Double" if rule.counts_steps else "Float"
    return Kernel(body, more=[kind] * (1 + len(rule.settings)))


def update_rows(
    rule: Rule, numbers: Sequence[float], matrix: np.ndarray, lines: np.ndarray, grads: np.ndarray
) -> None:
    """`numbers` are a factor for the gradients, and then the rule's settings."""
    (count, width), stride = grads.shape, matrix.shape[1]
    needed = rule.storage_dim(width)
    assert needed <= stride
    each = rows_per_task(needed)
    sizes = count, width, stride, needed, each
    _kernel(rule)(tasks_for(count, each), matrix, lines, grads, *sizes, *numbers)
