"""The negative log-likelihood of class indices."""

import numpy as np

from rillflow._backends.array.elementwise import ArrayMath
from rillflow._backends.array.registry import Array, Namespace, array_kernel
from rillflow._core.spec import Spec
from rillflow._core.storage import empty_array
from rillflow._ops.loss.classes import nll_backward_p, nll_p
from rillflow._ops.loss.common import class_indices

MOST_ROWS_IN_ORDER = 4096
"""So many rows are summed one by one, which the CPU's exact kernel can match bit for bit."""


def _counted(xp: Namespace, target: Array, classes: int, ignored: int) -> tuple[Array, Array]:
    """The rows that are not ignored, and their checked classes."""

    def in_range(labels: Array) -> bool:
        return not len(labels) or int(labels.view("uint64").max()) < classes

    if not 0 <= ignored < classes and in_range(target):
        return xp.arange(len(target)), target
    rows = (target != ignored).nonzero()[0]
    if not in_range(labels := target[rows]):
        class_indices(ArrayMath(xp), target, classes=classes, ignored=ignored)  # It raises.
    return rows, labels


@array_kernel(nll_p)
def _nll(
    xp: Namespace, out: Spec, log_probs: Array, target: Array, *, ignored: int, mean: bool
) -> Array:
    rows, labels = _counted(xp, target, log_probs.shape[1], ignored)
    terms = log_probs[rows, labels]
    if xp is np and len(target) <= MOST_ROWS_IN_ORDER and terms.dtype == np.float32:
        terms = terms.cumsum(dtype="float64")[-1:]
    total = 0.0 - terms.sum(dtype="float64")
    return total / len(rows) if mean else total


@array_kernel(nll_backward_p)
def _nll_backward(
    xp: Namespace, out: Spec, g: Array, target: Array, *, classes: int, ignored: int, mean: bool
) -> Array:
    rows, labels = _counted(xp, target, classes, ignored)
    grad = xp.asarray(empty_array(out))
    grad.fill(0)
    grad[rows, labels] = g.astype("float64") / (-len(rows) if mean else -1)
    return grad
