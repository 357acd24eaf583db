"""Softmax and its logarithm. A row that does not fit in registers is read twice."""

from __future__ import annotations

from typing import Any

from rillflow._backends.cuda import row_math
from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList
from rillflow._backends.cuda.kernels.elementwise import results_for
from rillflow._backends.cuda.registry import builder
from rillflow._backends.cuda.row_math import exp, peak_and_total
from rillflow._backends.cuda.row_tiling import Rows
from rillflow._backends.cuda.rows import SUM, Array, Row
from rillflow._core.spec import Spec
from rillflow._ops.nn.softmax import softmax_as, softmax_backward_as, softmax_backward_p, softmax_p


def _softmax(row: Row, x: Array, result: Array, *, log: bool) -> None:
    peak, total = peak_and_total(row, x)
    if log:
        level = row_math.log(total)
        row.fill(result, lambda x: x - peak - level, x)
    else:
        share = 1.0 / total
        row.fill(result, lambda x: exp(x - peak) * share, x)


def _softmax_backward(row: Row, y: Array, g: Array, result: Array, *, log: bool) -> None:
    if log:
        (total,) = row.reduce(SUM, lambda g: (g,), g)
        row.fill(result, lambda g, y: g - exp(y) * total, g, y)
    else:
        (total,) = row.reduce(SUM, lambda g, y: (g * y,), g, y)
        row.fill(result, lambda g, y: y * (g - total), g, y)


@builder(softmax_p, softmax_as.primitive)
def _build(commands: CommandList, out: Spec, x: Buffer, *, dim: int, log: bool, **_: Any) -> Buffer:
    (result,) = results_for(commands, [out], [x])
    Rows(commands, [dim], [x, result]).launch(_softmax, log=log)
    return result


@builder(softmax_backward_p, softmax_backward_as.primitive)
def _build_backward(
    commands: CommandList, out: Spec, g: Buffer, y: Buffer, *, dim: int, log: bool, **_: Any
) -> Buffer:
    (result,) = results_for(commands, [out], [y])
    Rows(commands, [dim], [y, g, result], most_elements=16).launch(_softmax_backward, log=log)
    return result
